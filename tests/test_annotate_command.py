import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from datasets import load_dataset
from helpers import DOCUMENTS, make_model, write_lines
from hypothesis import given
from hypothesis import strategies as st
from scripted_server import ScriptedServer, completion, error
from tiny_annotators import CORPUS, PLAIN

from colmlm_hf import KnowledgeBase, SpanAnnotator
from colmlm_hf.annotation.rules import RuleAnnotator
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import Found, ReadOptions, find_sources, read_documents
from colmlm_hf.pipeline.job import Inputs
from colmlm_hf.pipeline.ledger import open_ledger
from colmlm_hf.training.annotators import load_corpus

RULES = "--spans", "rules", "--spans-only"
YEARS = [{"id": str(year), "text": f"It opened in {year}."} for year in range(1900, 1920)]
ODD = [
    "",
    " \n",
    "東京は1868年に首都になった。",
    "Cafe\u0301\xa0in 1907\r\nx\u2028y\x85",
    "<|endoftext|> <FACT> \x1b[2J 1907",
]
ODD += ['In <FACT q="When?" a="1907">1907</FACT> &lt;FACT', "It opened in 1907. " * 300, "x" * 3000]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(Path("plain.jsonl"), PLAIN)
    write_lines(Path("years.jsonl"), YEARS)


@pytest.fixture
def tiny(tagger, asker):
    return "--spans", tagger, "--questions", asker


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def contents(documents):
    return [(one.id, one.title, one.text, one.facts) for one in documents]


@pytest.mark.parametrize("markup", [[], ["--markup"]])
@pytest.mark.parametrize("out", [["c.jsonl"], ["c.parquet"], ["c"], ["c", "--out-format", "parquet"]])
def test_every_output_reads_back_as_the_corpus(colmlm, tiny, out, markup):
    (result,) = colmlm("annotate", "plain.jsonl", *tiny, "--json", *markup, "--out", *out).rows
    spans = sum(fact["end"] - fact["start"] for row in CORPUS for fact in row["facts"])
    assert (result["documents"], result["facts"], result["facts_per_document"]) == (3, 8, 8 / 3)
    assert result["share_in_spans"] == spans / sum(len(row["text"]) for row in CORPUS)
    corpus = load_corpus(out[0], "train")
    assert contents(corpus) == contents(parse_document(row, "") for row in CORPUS)
    assert corpus[0].metadata == {"source": "plain.jsonl"}


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_datasets_loads_a_folder_of_shards(colmlm, tiny, kind, tmp_path):
    for shard in ("1/2", "2/2"):
        colmlm(
            "annotate", "plain.jsonl", *tiny, "--out", "c", "--out-format", kind, "--shard", shard, "--batch-size", 2
        )
    assert load_dataset("c", split="train", cache_dir=tmp_path / "cache")["facts"] == [row["facts"] for row in CORPUS]


@pytest.mark.parametrize("out", [["c.jsonl"], ["c.parquet"], ["c.jsonl", "--markup"]])
def test_odd_documents_pass_through_unchanged(colmlm, tiny, out):
    write_lines(Path("odd.jsonl"), [{"text": text, "url": number} for number, text in enumerate(ODD)])
    run = colmlm("annotate", "odd.jsonl", *tiny, "--preview", "--out", *out)
    assert run.status == 0 and "\x1b" not in run.out and "tags in 1 document were kept as text" in run.err
    assert [(one.text, one.metadata["url"]) for one in read_documents(out[0])] == [*zip(ODD, range(8), strict=True)]


def test_given_facts_are_kept_and_completed_unless_found_anew(colmlm, tiny):
    first, second = CORPUS[1]["facts"]
    given = [{**first, "question": "Whose is it?"}, {**second, "question": None}]
    write_lines(Path("given.jsonl"), [{**CORPUS[1], "facts": given}, {**CORPUS[2], "facts": []}])
    colmlm("annotate", "given.jsonl", *tiny, "--out", "kept.jsonl")
    assert [row["facts"] for row in rows_of("kept.jsonl")] == [[given[0], second], []]
    colmlm("annotate", "given.jsonl", *tiny, "--out", "new.jsonl", "--respan")
    assert [row["facts"] for row in rows_of("new.jsonl")] == [row["facts"] for row in CORPUS[1:]]


def test_columns_that_only_share_a_name_with_ours_are_kept(colmlm):
    Path("a.csv").write_text("text,facts,metadata,markup\nIt opened in 1907.,few,none,40%\n")
    colmlm("annotate", "a.csv", *RULES, "--out", "c.jsonl")
    assert rows_of("c.jsonl")[0]["metadata"] == {"source": "a.csv", "facts": "few", "metadata": "none", "markup": "40%"}


def test_the_papers_markup_is_read(colmlm):
    marked = 'By <FACT q="Who built it?" a="Ms Voss">Voss</FACT> in 1907.'
    Path("a.txt").write_text(marked)
    Path("a.md").write_text(marked)
    write_lines(Path("a.jsonl"), [{"text": marked}])
    for path in ("a.txt", "a.jsonl"):
        (document,) = load_corpus(path, "train")
        assert (document.text, document.facts[0].answer) == ("By Voss in 1907.", "Ms Voss")
        assert read_documents(path, ReadOptions(read_markup=False))[0].text == marked
    assert read_documents("a.md")[0].facts is None
    colmlm("annotate", "a.jsonl", "--read-markup", *RULES, "--out", "c.jsonl")
    assert rows_of("c.jsonl")[0]["facts"] == [{"start": 3, "end": 7, "question": "Who built it?", "answer": "Ms Voss"}]
    with pytest.raises(CoLMLMError, match=r"line 1: the tag at character 0.*--no-read-markup"):
        read_documents(write_lines(Path("b.jsonl"), [{"text": marked[3:].replace("</FACT>", "")}]))
    with pytest.raises(CoLMLMError, match="has format 2"):
        read_documents(write_lines(Path("b.jsonl"), [{"text": "a", "format_version": 2}]))


def test_an_interrupted_run_carries_on_and_follows_its_input(colmlm, monkeypatch):
    seen, annotate = [], RuleAnnotator.annotate

    def stop_once(self, documents):
        seen.extend(documents)
        if len(seen) == 12:
            raise KeyboardInterrupt
        return annotate(self, documents)

    command = "annotate", "years.jsonl", *RULES, "--batch-size", 4, "--json", "--out"
    colmlm(*command, "whole.jsonl")
    monkeypatch.setattr(RuleAnnotator, "annotate", stop_once)
    assert colmlm(*command, "c.jsonl").status and not Path("c.jsonl").exists()
    assert colmlm(*command, "c.jsonl").rows[0]["reused_documents"] == 8
    assert len(seen) == 24 and Path("c.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    write_lines(Path("years.jsonl"), [{"id": "1900", "text": "It shut in 1950."}, *YEARS[1:]])
    assert colmlm(*command, "c.jsonl").rows[0]["reused_documents"] == 19
    assert rows_of("c.jsonl")[0]["facts"][0]["start"] == 11


@given(st.integers(1, 20), st.integers(1, 7), st.integers(1, 5))
def test_shards_hold_every_document_once(count, size, parts):
    inputs = Inputs.survey(Found(find_sources(YEARS[:count]).sources))
    shards = [[one.id for batch in inputs.batches(size, (index, parts)) for one in batch] for index in range(parts)]
    assert sorted(one for shard in shards for one in shard) == [row["id"] for row in YEARS[:count]]
    assert [len(shard) for shard in shards] == [inputs.share(size, (index, parts)) for index in range(parts)]


def test_nothing_stored_is_replaced_unasked(colmlm):
    def refused(*arguments):
        before = {path: path.read_bytes() for path in Path().rglob("*.jsonl")}
        run = colmlm("annotate", *RULES, *arguments)
        assert run.status == 1 and before == {path: path.read_bytes() for path in Path().rglob("*.jsonl")}
        return run.err

    assert "there already" in refused("plain.jsonl", "--out", "years.jsonl")
    assert "both an input" in refused("plain.jsonl", "--out", "./plain.jsonl", "--overwrite")
    colmlm("annotate", *RULES, "plain.jsonl", "--out", "c.jsonl")
    assert "other settings (inputs)" in refused("years.jsonl", "--out", "c.jsonl")
    assert "(--shard" in refused("plain.jsonl", "--out", "c.jsonl", "--shard", "1/2")
    assert "no such file" in refused("absent.jsonl", "--out", "c.jsonl", "--overwrite")
    with open_ledger(Path(".c.jsonl.progress/c.sqlite"), None):
        assert "Another run" in refused("plain.jsonl", "--out", "c.jsonl")
    Path("c.jsonl").write_text(Path("c.jsonl").read_text().replace("Tessa", "Tess"))
    assert "has been changed" in refused("plain.jsonl", "--out", "c.jsonl")
    assert colmlm("annotate", *RULES, "years.jsonl", "--out", "c.jsonl", "--overwrite").status == 0
    assert len(rows_of("c.jsonl")) == 20

    colmlm("annotate", *RULES, "years.jsonl", "--out", "c", "--shard", "1/2")
    assert "other settings" in refused("years.jsonl", "--out", "c", "--shard", "1/3")
    assert "both an input" in refused("c/shard-00001-of-00002.jsonl", "--out", "c", "--overwrite")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RuleAnnotator, "annotate", Mock(side_effect=CoLMLMError("Broken.")))
        assert "Broken" in refused("plain.jsonl", "--out", "c", "--overwrite")
    colmlm("annotate", *RULES, "years.jsonl", "--out", "c", "--overwrite")
    assert [path.name for path in Path("c").glob("shard*")] == ["shard-00000-of-00001.jsonl"]


@pytest.mark.parametrize("out", ["docs/c.jsonl", "docs/c"])
def test_a_faulty_file_is_left_out_and_the_output_is_never_an_input(colmlm, out):
    Path("docs").mkdir()
    Path("docs/a.txt").write_text("It opened in 1907.")
    Path("docs/empty.txt").touch()
    Path("docs/b.jsonl").write_text('{"text": "Fine."}\n{"text": ')
    for _ in range(2):
        run = colmlm("annotate", "docs", *RULES, "--out", out)
        assert run.status == 1 and "b.jsonl, line 2" in run.err and "1 fact in 2 documents" in run.out


def test_a_preview_shows_spans_and_questions_and_writes_nothing(colmlm, tiny):
    before = set(Path().iterdir())
    shown = colmlm("annotate", "plain.jsonl", *tiny, "--preview").out
    assert "designed by [Henrietta Voss](1). It is [412 metres](2) long.\n  (1) Who designed it?" in shown
    assert "10 facts in 10 documents" in colmlm("annotate", "years.jsonl", *RULES, "--preview").out
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give --out"),
        (["--out", "c.csv"], "Give a .jsonl or .parquet"),
        (["--out", "c.jsonl", "--out-format", "parquet"], "--out-format is parquet"),
        (["--out", "c", "--dry-run"], "--dry-run does not apply without --seed-model"),
        (["--out", "c", "--token-budget", 0], "--token-budget does not apply"),
        (["--out", "c", "--seed-model", "m"], "--spans does not apply with --seed-model"),
        (["--out", "c", "--questions", "q"], "--questions does not apply with --spans-only"),
        (["--out", "c", "--workers", 2], "without --engine ray"),
        (["--out", "c", "--engine", "ray", "--shard", "1/2"], "--shard does not apply with --engine ray"),
        (["--out", "c", "--engine", "ray", "-"], "cannot read a pipe"),
        (["--out", "c", "--shard", "3/2"], "no shard 3/2"),
        (["--preview", "--markup"], "--markup does not apply without --out"),
    ],
)
def test_no_option_is_ignored(colmlm, flags, message):
    run = colmlm("annotate", "plain.jsonl", *RULES, *flags)
    assert run.status == 1 and message in run.err and not Path("c").exists()


def test_the_seed_model_is_paid_once_and_a_failed_chunk_is_tried_again(colmlm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-made-up-0123456789")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ScriptedServer(lambda request: error(401, "No.")) as server:
        command = "annotate", "years.jsonl", "--out", "c.jsonl", "--seed-model", "m", "--seed-url", server.url, "--json"
        assert colmlm(*command, "--dry-run").rows[0]["requests"] == 20 and not server.requests
        assert "rejects the key" in colmlm(*command).err and not Path("c.jsonl").exists()
        server.script = lambda request: completion("It", "length") if "1905" in request.chunk else None
        run = colmlm(*command)
        assert (
            run.status == 1 and "Run again" in run.err and json.loads(run.out)["drops"] == {"chunk: reply cut off": 1}
        )
        assert [len(row["facts"] or ()) for row in rows_of("c.jsonl")] == [1] * 5 + [0] + [1] * 14
        assert rows_of("c.jsonl")[5]["facts"] is None and len(load_corpus("c.jsonl", "train")) == 19
        server.script = None
        (result,) = colmlm(*command).rows
    assert (result["facts"], result["drops"], result["usage"]["requests"]) == (20, {}, 1)
    assert not any(key.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_a_base_keeps_its_choice_of_spans(colmlm, tagger, caplog):
    def values(document_id):
        return [fact.value for fact in KnowledgeBase.from_pretrained("kb").list_facts(document_id)]

    make_model()[0].save_pretrained("model")
    write_lines(Path("first.jsonl"), PLAIN[1:2])
    assert colmlm("index", "first.jsonl", "--kb", "kb", "--model", "model", "--spans", tagger).status == 0
    colmlm("kb", "merge", "kb", "--kb", "copy")
    for base in ("kb", "copy"):
        colmlm("index", "plain.jsonl", "--kb", base)
        assert "the Lantern Quartet" in [fact.value for fact in KnowledgeBase.from_pretrained(base).list_facts()]
    tagged = values("orlan")
    colmlm("index", "plain.jsonl", "--kb", "kb", "--spans", "rules")
    assert "keep the spans" in caplog.text and values("orlan") == tagged
    colmlm("kb", "rekey", "--kb", "kb", "--respan")
    assert "Lantern Quartet" in values("orlan")
    colmlm("kb", "rekey", "--kb", "kb", "--respan", "--spans", tagger)
    assert sorted(values("orlan")) == sorted(tagged)
    assert "--respan too" in colmlm("kb", "rekey", "--kb", "kb", "--spans", "rules").err
    assert "no span annotator" in colmlm("index", "plain.jsonl", "--kb", "new", "--model", "model", "--spans", "x").err
    assert not Path("new").exists()
    assert colmlm("index", "years.jsonl", "--kb", "kb", "--spans", "model").status == 1
    assert colmlm("index", "years.jsonl", "--kb", "kb").status == 0


def test_given_spans_and_unchanged_documents_need_no_annotator(kb, tagger, monkeypatch):
    kb.add_documents(YEARS, spans=tagger)
    monkeypatch.setattr(SpanAnnotator, "annotate", None)
    report = kb.add_documents([*YEARS, {**DOCUMENTS[0], "id": "again"}])
    assert (report.unchanged_documents, report.added_facts) == (20, 4)
