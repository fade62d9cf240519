import json
from pathlib import Path

import pytest
from evaluation_helpers import marking
from markdown_it import MarkdownIt
from scripted_server import ScriptedServer

SHORT = "--max-new-tokens", 4


def sections(path="runs/report/README.md"):
    head, *parts = Path(path).read_text().split("\n## ")
    return {"": head, **{part.partition("\n")[0].partition(":")[0]: part for part in parts}}


def test_every_run_lands_in_its_table(evaluating, colmlm):
    evaluating("triviaqa", "simpleqa", *SHORT, model="plain")
    evaluating("triviaqa", "--rag", "kb", *SHORT, model="plain")
    (usual,) = evaluating("triviaqa", "--kb", "kb", "--sweep", "0.25", *SHORT).rows
    evaluating("triviaqa", "--kb", "kb", "--lookup", "off", *SHORT)
    evaluating("triviaqa", "--kb", "kb", "--lookup", "force", "--retrieval-threshold", -1, *SHORT)
    evaluating("perplexity", "query-time", "--kb", "kb", data="documents.jsonl")
    evaluating("nlu", "--limit", 2, "--seeds", 0)
    with ScriptedServer(marking) as server:
        evaluating("factscore", "--kb", "kb", "--evidence", "kb", "--judge", "j", "--judge-url", server.url, *SHORT)
    usual["metrics"] |= {"exact_match": 0.4, "coverage": 0.2}
    usual["intervals"]["exact_match"] = [0.118, 0.769]
    Path(usual["folder"], "results.json").write_text(json.dumps(usual))

    assert colmlm("report", "runs", "runs/eval").status == 0
    page = sections()
    number = next(line for line in page["The runs"].splitlines() if "--sweep" in line).partition(".")[0]
    assert f"| ours | 40.0 (11.8–76.9) **+40.0** † [{number}] |" in page["Table 1"]
    assert "does not seem to cover" in page["Table 1"] and "By string match" in page["Table 1"]
    labels = {
        name: [line.split(" | ")[0][2:] for line in text.splitlines() if line[:2] == "| "][1:]
        for name, text in page.items()
    }
    assert [labels[f"Table {n}"] for n in (1, 2, 3, 4, 5)] == [
        ["plain", "ours"],
        ["plain", "plain + RAG"],
        ["plain", "ours", "ours, no base"],
        ["ours"],
        ["ours", "ours, forced lookup"],
    ]
    assert "**-40.0**" in page["Table 3"] and "| 0.25 |" in page["Thresholds"] and len(labels["Table 12"]) == 1
    assert "**-" not in page["Table 5"]  # none for the run at another threshold
    assert "Do not trust" in page["Table 1"]
    assert "no reproduction" in page[""] and "Figure 7" in page[""] and "*paper" not in "".join(page.values())
    assert sorted(path.name for path in Path("runs/report").glob("*.png")) == [f"figure-{n}.png" for n in (4, 5, 6)]

    assert colmlm("report", "runs", "--paper").status == 0
    page = sections()
    assert "| *paper: Co-LMLM-360M-FW* | *36.9* | *50.6* | *21.7* | *54.5* | *33.3* |" in page["Table 1"]
    assert "not measured here" in page[""]


def test_names_stay_text_and_namesakes_stay_apart(evaluating, colmlm):
    name = "<b>a|$\\b$ [x](y)`"
    for model in ("plain", "ours"):
        assert evaluating("triviaqa", "--name", name, *SHORT, model=model).rows
        assert evaluating("perplexity", "--name", name, model=model, data="documents.jsonl").rows
    evaluating("triviaqa", "--name", name, "--limit", 2, *SHORT, model="plain")
    assert colmlm("report", "runs").status == 0
    page = MarkdownIt().enable("table").render(Path("runs/report/README.md").read_text())
    assert "<b>" not in page and "<a " not in page and "&lt;b&gt;a|$\\b$ [x](y)` (" in page
    assert sections()["Table 1"].count("<br>") == 1 and "TriviaQA ¶" in sections()["Table 1"]


def test_text_around_a_report_is_kept_and_another_readme_is_refused(evaluating, colmlm):
    evaluating("triviaqa", *SHORT, model="plain")
    assert colmlm("report", "runs", "--out", "notes").status == 0
    page = Path("notes/README.md")
    page.write_text(mine := f"Mine.\n{page.read_text()}Also mine.\n")
    assert colmlm("report", "runs", "--out", "notes").status == 0 and page.read_text() == mine
    page.write_text("Only mine.")
    assert "would be lost" in colmlm("report", "runs", "--out", "notes").err and page.read_text() == "Only mine."


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no finished run"),
        ("[]", "not the result"),
        ("{", "not the result"),
        ('{"format_version": 9}', "Upgrade"),
    ],
)
def test_what_is_no_run_is_refused(colmlm, tmp_path, content, message):
    if content:
        (tmp_path / "results.json").write_text(content)
    done = colmlm("report", tmp_path, "--out", tmp_path / "out")
    assert done.status and message in " ".join(done.err.split()) and not (tmp_path / "out").exists()
