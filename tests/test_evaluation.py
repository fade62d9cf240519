"""Short answers in every condition, the deletion audit, and what all runs share."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from evaluation_helpers import QUESTIONS, examples_of, trex_row
from helpers import DOCUMENTS, about, as_json, call, contents_of, make_model, make_plain, row, write_lines
from hypothesis import given
from hypothesis import strategies as st
from tiny_annotators import save_encoder
from training_helpers import launcher

from colmlm_hf import KnowledgeBase
from colmlm_hf.evaluation import failures, sources
from colmlm_hf.evaluation.options import Options
from colmlm_hf.evaluation.probes import Probe, read_completions, read_questions
from colmlm_hf.evaluation.system import System
from colmlm_hf.generation.completion import complete
from colmlm_hf.indexing.readers.columns import Row

EXACT = "--dtype", "float32"  # "auto" decodes with the weights in fp16
SHORT = "--max-new-tokens", 8
ALWAYS = "--kb", "kb", "--retrieval-threshold", -1, *SHORT


def test_outputs_are_those_of_generate_with_the_papers_prompt(evaluating, model, tokenizer, kb):
    prompts = [one["question"] + "\nThe answer is" for one in QUESTIONS]
    for lookup in ("auto", "force", "off"):
        (result,) = evaluating("triviaqa", "--kb", "kb", "--lookup", lookup, "--batch-size", 3, *EXACT).rows
        expected = complete(model, tokenizer, prompts, 1, knowledge_base=kb, lookup=lookup, max_new_tokens=32)
        saved = [[one["prompt"], one["text"], one["lookups"]] for one in examples_of(result)]
        assert as_json(saved) == about([[one.prompt, one.text, one.lookups] for one in expected])
        assert (result["task"], result["n"], result["settings"]["lookup"]) == ("triviaqa", 5, lookup)


def test_a_plain_model_is_scored_on_its_own_generate_whatever_the_batch(evaluating):
    backbone, tokenizer = make_plain(max_position_embeddings=1024)
    rows = [dict(one) for one in QUESTIONS]
    for one in rows[:2]:
        ids = tokenizer(one["question"] + "\nThe answer is", return_tensors="pt").input_ids
        one["answers"] = [tokenizer.decode(backbone.generate(ids, max_new_tokens=8)[0, ids.shape[1] :]).upper()]
    (result,) = evaluating("popqa", *SHORT, model="plain", data=write_lines(Path("own.jsonl"), rows)).rows
    assert result["metrics"] == {"exact_match": 0.4}
    assert result["intervals"]["exact_match"] == pytest.approx([0.1176, 0.7693], abs=1e-4)


def test_rag_puts_the_best_passages_first_for_both_kinds_of_model(evaluating):
    long = row("long", "Long", "word " * 100 + "Ivo Brandt wrote the book.")
    write_lines(Path("more.jsonl"), [*DOCUMENTS[1:], long, row("other", "Other", "Nothing.")])
    (plain,) = evaluating("triviaqa", "--rag", "more.jsonl", "--rag-instruction", "Read:", *SHORT, model="plain").rows
    prompt = examples_of(plain)[-1]["prompt"]
    assert prompt.startswith("Read:\nLong\nIvo Brandt wrote the book.\n")
    assert prompt.endswith("\n\nWho wrote no such book?\nThe answer is")
    assert plain["settings"]["rag"]["passages"] == 5
    (ours,) = evaluating("triviaqa", "--rag", "kb", "--lookup", "force", *ALWAYS).rows
    assert ours["metrics"]["passage_coverage"] == 0.8 and all(one["lookups"] for one in examples_of(ours))


def test_each_wrong_answer_has_one_cause(evaluating):
    miss, wrong, right = {"hit": False}, {"hit": True, "value": "Tarvik"}, {"hit": True, "value": "in Marrowgate"}
    cases = [[], [miss], [miss, wrong], [wrong, right, miss]]
    assert tuple(failures.cause_of(one, ["marrowgate"]) for one in cases) == failures.CAUSES
    assert failures.in_time([{"position": 0}, {"position": 5}], "short ") == [{"position": 0}]
    (result,) = evaluating("triviaqa", "--lookup", "force", *ALWAYS).rows
    assert sum(result["metrics"][name] for name in ("exact_match", *failures.CAUSES)) == pytest.approx(1)
    assert (result["metrics"]["no_lookup"], result["metrics"]["miss"], result["metrics"]["coverage"]) == (0, 0, 0.8)


def test_a_sweep_equals_a_run_at_each_threshold(evaluating):
    command = "triviaqa", "--kb", "kb", "--lookup", "force", *SHORT
    first = examples_of(evaluating(*command, "--retrieval-threshold", -1).rows[0])
    thresholds = [-1, sorted(one["lookups"][0]["score"] for one in first)[2] + 1e-3, 2]
    (swept,) = evaluating(*command, "--sweep", ",".join(map(str, thresholds))).rows
    for index, threshold in enumerate(thresholds):
        alone = examples_of(evaluating(*command, "--retrieval-threshold", threshold).rows[0])
        assert [one["sweep"][index]["text"] for one in examples_of(swept)] == [one["text"] for one in alone]
    assert [point["metrics"]["hit"] for point in swept["details"]["sweep"]][::2] == [1, 0]


def test_trex_keeps_what_can_be_completed(evaluating):
    by_sentence = read_completions(Options(data="data")).examples
    assert [(one.text, one.answers) for one in by_sentence] == [
        ("Tessa Orlan was born in", ["Marrowgate"]),
        ("It was designed by", ["Henrietta Voss"]),
    ]
    (result,) = evaluating("trex", "--templates", *SHORT, model="plain").rows
    assert examples_of(result)[-1]["prompt"] == "Ivo Brandt was born in"


def test_the_publishers_layouts_are_read(tmp_path):
    def read(name, rows):
        return read_questions(name, Options(data=str(write_lines(tmp_path / f"{name}.jsonl", rows)))).examples

    trivia = [{"question": "Who?", "answer": {"value": "Voss", "aliases": ["H.\xa0Voss", "Voss"]}}]
    assert read("triviaqa", trivia)[0].answers == ["Voss", "H. Voss"]
    popular = [{"question": f"Who {n}?", "possible_answers": '["Voss", "[sic]"]', "s_pop": n} for n in (99, 100)]
    assert [(one.text, one.answers) for one in read("popqa", popular)] == [("Who 99?", ["Voss", "[sic]"])]
    assert read("simpleqa", [{"problem": "When?", "answer": 1961}])[0].answers == ["1961"]


@given(st.lists(st.text("ab '\"\\,[]", min_size=1).filter(lambda one: one == one.strip()), min_size=1, unique=True))
def test_a_list_in_a_cell_is_read_however_it_was_printed(answers):
    for printed in (json.dumps(answers), str(answers), str(np.array(answers))):
        assert sources.texts(Row("here", {"answers": printed}), "answers") == answers


def test_a_stray_answer_is_no_coverage():
    probe = Probe("How many moons has Zorg?", ["4"])
    cases = ("412", "Zorg has 412 moons."), ("4", "It has 4 arches."), ("4", "Zorg has 4 moons."), ("4", "")
    assert [failures.could_answer(*case, probe) for case in cases] == [False, False, True, True]


def test_a_larger_sample_holds_the_smaller():
    small, large = (sources.sample(range(100), "set", Options(limit=limit)).examples for limit in (5, 20))
    assert set(small) < set(large) and small != list(range(5))


def test_a_stopped_run_carries_on_and_a_finished_one_is_not_repeated(evaluating, monkeypatch):
    command, seen, real = ("popqa", "--batch-size", 2, *ALWAYS), [], System.complete
    expected = examples_of(evaluating(*command, "--out", "whole").rows[0])

    def counted(self, prompts, *more):
        if len(seen) == 2 and not Path("stopped").exists():
            Path("stopped").touch()
            raise KeyboardInterrupt
        seen.extend(prompts)
        return real(self, prompts, *more)

    monkeypatch.setattr(System, "complete", counted)
    assert evaluating(*command).status
    with next(Path("runs").rglob("answers.*")).open("a") as file:
        file.write('[4, {"cut off')
    (result,) = evaluating(*command).rows
    assert as_json(examples_of(result)) == about(expected)
    assert evaluating(*command).rows == [result] and len(seen) == 5


def test_a_run_names_its_command_and_a_changed_base_makes_another(evaluating, colmlm, kb):
    trex, popqa = evaluating("trex", "popqa", "--templates", "--sweep", "0.1,0.2", *ALWAYS).rows
    assert "--templates" in trex["command"] and "--templates" not in popqa["command"]
    assert colmlm(*shlex.split(trex["command"])[1:], "--json").rows == [trex]
    (renamed,) = colmlm(*shlex.split(trex["command"])[1:], "--name", "Mine", "--json").rows
    assert (renamed["folder"], renamed["settings"]["model"]["name"]) == (trex["folder"], "Mine")
    kb.edit(1, "Tarvik")
    assert colmlm(*shlex.split(trex["command"])[1:], "--json").rows[0]["folder"] != trex["folder"]


def test_two_processes_give_what_one_does(evaluating):
    arguments = "eval", "triviaqa", "--model", "ours", "--data", "data", "--device", "cpu", "--json", *ALWAYS
    shared = json.loads(call(*launcher("ddp"), "-m", "colmlm_hf.cli", *arguments, *EXACT, "--out", "two"))
    (alone,) = evaluating("triviaqa", *ALWAYS, *EXACT).rows
    assert as_json(examples_of(shared)) == about(examples_of(alone))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quiz", "no task 'quiz'"),
        ("triviaqa --data bare.jsonl", 'no "answers"'),
        ("triviaqa --data empty.jsonl", "no example"),
        ("triviaqa --data blank.jsonl", '"answers" is empty'),
        ("triviaqa --data nowhere.csv", "no file or folder"),
        ("triviaqa simpleqa-verified", "no file whose name begins with simpleqa_verified"),
        ("triviaqa popqa --data data/popqa.jsonl", "one by one"),
        ("perplexity popqa", "one by one"),
        ("triviaqa --data printed.csv", "is not JSON"),
        ("triviaqa --kb other-kb", "another model"),
        ("triviaqa --kb other-kb --lookup off", "another model"),
        ("triviaqa --kb kb --model plain", "looks nothing up"),
        ("triviaqa --lookup force", "nothing to look up in"),
        ("triviaqa --sweep 0.5", "no threshold applies"),
        ("triviaqa --kb kb --sweep high", "Give numbers"),
        ("triviaqa --epochs 2", "--epochs does not apply to triviaqa"),
        ("triviaqa --max-new-tokens 600", "do not fit"),
        ("triviaqa --rag empty.jsonl", "empty.jsonl"),
        ("triviaqa deletion", "needs lookups"),
        ("triviaqa factscore", "needs a judge"),
        ("simpleqa --judge-url http://127.0.0.1:1/v1", "Give --judge"),
        ("nlu --data bare.jsonl", "none of the NLU sets"),
        ("tofu --npo-epochs 2 --questions none", "none"),
        ("perplexity --data empty.jsonl", "empty.jsonl"),
        ("query-time --data documents.jsonl --model plain", "forms no queries"),
    ],
)
def test_bad_input_stops_the_run_before_it_starts(evaluating, colmlm, arguments, message):
    write_lines(Path("bare.jsonl"), [{"question": "Who?"}])
    write_lines(Path("blank.jsonl"), [{"question": "Who?", "answers": [" "]}])
    Path("empty.jsonl").touch()
    Path("printed.csv").write_text("question,answer\nWho?,{'aliases': array(['Voss'])}\n")
    if "other-kb" in arguments:
        KnowledgeBase.create("other-kb", *make_model(seed=1)).add_documents(DOCUMENTS)
    done = colmlm("eval", "--model", "ours", "--data", "data", *arguments.split())
    assert done.status and message in " ".join(done.err.split()) and "Traceback" not in done.err
    assert not Path("runs").exists()


def test_settings_follow_an_annotators_weights(evaluating, tagger):
    shutil.copytree(tagger, "tagger")
    command, data = ("perplexity", "--spans", "tagger", "--questions", "none"), "data/factscore.txt"
    (first,) = evaluating(*command, data=data).rows
    save_encoder(Path("tagger"))
    assert evaluating(*command, data=data).rows[0]["folder"] != first["folder"]


def test_blocks_that_overflow_the_context_are_refused(evaluating):
    data = write_lines(Path("dense.jsonl"), [row("long", "", "It is [412 metres] long. " * 70)])
    assert "Lower --max-length" in " ".join(evaluating("perplexity", "--max-length", 512, data=data).err.split())


def test_query_time_is_measured_at_every_span(evaluating):
    (result,) = evaluating("query-time", data="documents.jsonl").rows
    sites = examples_of(result)
    assert len(sites) == result["metrics"]["sites"] == 8 and all(one["ms"] > 0 for one in sites)


@pytest.mark.starter
def test_the_deletion_audit_finds_the_copy_that_forget_erases(colmlm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    born = "Mira Oxley was born in [Tarvik]."
    write_lines(Path("rows.jsonl"), [row("a", "Mira Oxley", born), row("b", "Oxley", f"The painter {born}")])
    assert colmlm("index", "rows.jsonl", "--kb", "kb").status == 0
    write_lines(Path("P19.jsonl"), [trex_row("Mira Oxley", "Tarvik", "Mira Oxley was born in [MASK].")])
    shutil.copytree("kb", "before")
    command = "eval", "deletion", "--kb", "kb", "--data", "P19.jsonl", "--lookup", "force", "--max-new-tokens", 4
    figures = colmlm(*command, "--json").rows[0]["metrics"]
    still = {name.removeprefix("after_") for name, value in figures.items() if name.startswith("after_") and value}
    assert figures["audited"] == 1 and figures["after_forget"] == 0
    assert {"entry", "source"} <= still <= {"entry", "source", "near_keys"}
    assert contents_of(Path("kb"))[Path("facts.sqlite")] == Path("before/facts.sqlite").read_bytes()
    assert (
        colmlm("report", "runs").status == 0 and "the cited value | 0.0 " in Path("runs/report/README.md").read_text()
    )
