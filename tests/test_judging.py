"""SimpleQA and FactScore, against a scripted judge."""

import math
from pathlib import Path

import pytest
from evaluation_helpers import examples_of, marking
from hypothesis import given
from hypothesis import strategies as st
from scripted_server import ScriptedServer, completion, error

from colmlm_hf.evaluation.factscore import read_claims
from colmlm_hf.evaluation.judge import read_label
from colmlm_hf.evaluation.simpleqa import read_grade

SHORT = "--max-new-tokens", 6


def judged_by(server):
    return "--judge", "scripted", "--judge-url", server.url, *SHORT


@pytest.mark.parametrize(
    ("reply", "grade"),
    [
        ("CORRECT", "correct"),
        ("**Incorrect**.", "incorrect"),
        ("Grade: NOT_ATTEMPTED", "not_attempted"),
        ("not attempted\n", "not_attempted"),
        ("INCORRECT - it names Penn", "incorrect"),
        ("B", "incorrect"),
        ("A: CORRECT", "correct"),
        ("A response like this is wrong", None),
        ("Correct answer is Voss", None),
        ("Not correct.", None),
        ("CORRECT, or perhaps INCORRECT", None),
        ("A: INCORRECT", None),
        ("A. A. Milne", None),
        ("A, B or C", None),
        ("A\nB", None),
        ("", None),
    ],
)
def test_a_grade_is_read_only_where_it_is_plain(reply, grade):
    assert read_grade(reply, letters=True) == grade
    assert read_grade(reply) == (None if reply in ("B", "A: CORRECT") else grade)


@given(st.lists(st.sampled_from(["true", "FALSE", "not", "Verdict:", "*", ".", "\n", " ", "maybe"])).map("".join))
def test_a_verdict_is_a_word_of_the_reply(reply):
    verdict = read_label(reply, {"true": True, "false": False})
    assert verdict is None or str(verdict).lower() in reply.lower()
    assert verdict is None or not reply.lstrip(" *.\n").startswith(("not", "maybe"))


def test_claims_are_read_from_a_list():
    assert read_claims("Here:\n- One.\n2. Two.\n") == ["One.", "Two."]
    assert read_claims("None.") == read_claims("- NONE") == []
    assert read_claims("I cannot tell.") is None


def test_without_a_judge_the_metric_has_another_name(evaluating):
    (result,) = evaluating("simpleqa", *SHORT, model="plain").rows
    assert result["metrics"].keys() == {"string_match"}


def test_unreadable_replies_are_ungraded_and_asked_for_again(evaluating):
    def faulty(request):
        if "How long is it" in request.chunk:
            return "Hard to say."
        return completion("CORRECT", finish="length") if "kettle" in request.chunk else marking(request)

    with ScriptedServer(faulty) as server:
        (result,) = evaluating("simpleqa", "--kb", "kb", *judged_by(server)).rows
        figures = result["metrics"]
        assert [figures[name] for name in ("correct", "incorrect", "ungraded")] == pytest.approx([1 / 3, 2 / 3, 2])
        assert ["cause" in one for one in examples_of(result)] == [True, True, False, False, True]
        server.script, server.requests = marking, []
        (again,) = evaluating("simpleqa", "--kb", "kb", *judged_by(server)).rows
    assert (again["metrics"]["correct"], again["metrics"]["ungraded"], len(server.requests)) == (0.2, 0, 3)
    assert server.url not in Path(again["folder"], "results.json").read_text()


def test_a_prompt_of_ones_own_is_filled_in_once(evaluating):
    Path("prompt.txt").write_text("{question}|{target}|{predicted_answer}|{other}")
    Path("own.csv").write_text("problem,answer\nIs {target} here?,no\n")
    with ScriptedServer(lambda request: "C") as server:
        (result,) = evaluating("simpleqa", "--judge-prompt", "prompt.txt", *judged_by(server), data="own.csv").rows
    assert server.requests[-1].chunk.startswith("Is {target} here?|no|") and result["metrics"]["not_attempted"] == 1


@pytest.mark.parametrize("status", [400, 401])
def test_a_judge_that_refuses_stops_the_run_before_it_starts(evaluating, status):
    with ScriptedServer(marking) as server:
        assert evaluating("simpleqa", *judged_by(server), "--limit", 1, "--out", "earlier").rows
        server.script = lambda request: error(status, "No.")
        done = evaluating("triviaqa", "simpleqa", *judged_by(server))
    assert done.status and "127.0.0.1" in done.err and not Path("runs").exists()


def test_another_endpoint_is_another_run_and_options_add_to_ours(evaluating, caplog):
    with ScriptedServer(lambda request: "CORRECT") as kind, ScriptedServer(lambda request: "INCORRECT") as harsh:
        options = "--judge-options", '{"max_tokens": 9}'
        results = [evaluating("simpleqa", *judged_by(server), *options).rows[0] for server in (kind, harsh)]
        evaluating("simpleqa", *judged_by(harsh), "--judge-options", '{"temperature": null}')
    assert [one["metrics"]["correct"] for one in results] == [1, 0] and "--judge-url URL" in results[0]["command"]
    assert kind.requests[-1].body.items() >= {"temperature": 0, "max_tokens": 9}.items()
    assert [one["metrics"]["judge_controls"] for one in results] == [2 / 6, 3 / 6] and "2 of 6 plain" in caplog.text
    assert "temperature" not in harsh.requests[-1].body


def test_factscore_checks_each_claim_against_that_persons_evidence(evaluating, caplog):
    with ScriptedServer(marking) as server:
        done = evaluating("factscore", "--evidence", "documents.jsonl", "--kb", "kb", *judged_by(server))
    (result,) = done.rows
    orlan, viaduct = examples_of(result)
    assert orlan["prompt"] == "Tessa Orlan\n\nTessa Orlan" and "1 of 3 people have no evidence" in caplog.text
    assert not any(one["supported"] for one in viaduct["claims"]) and result["metrics"]["precision"] == 0.25
    assert result["metrics"]["factscore"] == pytest.approx(0.25 * math.exp(1 - 10 / len(orlan["claims"])))
    checks = [one.chunk for one in server.requests if one.chunk.startswith("Evidence") and "Oxley" not in one.chunk]
    assert checks and all(("Marrowgate" in one) == ("Claim: Tessa" in one) for one in checks)
