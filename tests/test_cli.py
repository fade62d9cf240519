import io
import json
import sys
from pathlib import Path

import pytest
from helpers import DOCUMENTS, PROMPTS, about, as_json, make_model, run_python, write_lines

from colmlm_hf import KnowledgeBase
from colmlm_hf.cli.output import describe_completion
from colmlm_hf.knowledge.records import Record


@pytest.fixture
def workspace(tmp_path, monkeypatch, colmlm):
    monkeypatch.chdir(tmp_path)
    model, _ = make_model(recipe="starter")
    model.config.retrieval_threshold = -1.0
    model.save_pretrained("model")
    write_lines(Path("documents.jsonl"), DOCUMENTS)
    (report,) = colmlm("index", "documents.jsonl", "--kb", "kb", "--model", "model", "--json").rows
    assert (report["documents"], report["facts"]) == (3, 8)
    return model


def test_ask_prints_what_the_api_returns_in_order(workspace, colmlm):
    Path("questions").write_text('Who?\n\n{"question": "Is <FACT> text?"}\nWhen?\n')
    printed = colmlm("ask", "--kb", "kb", "--input", "questions", "--json").rows
    assert as_json(printed) == about(workspace.ask(["Who?", "Is <FACT> text?", "When?"], "kb"))
    assert printed[0]["lookups"][0]["metadata"] == {"source": "documents.jsonl"}
    assert printed[0]["lookups"][0]["sentence"] in colmlm("ask", "--kb", "kb", "Who?").out
    assert colmlm("ask", "--kb", "kb", "Who?", "--retrieval-threshold", 2).out.startswith("No answer")


def test_ask_with_no_question_answers_each_line_with_one_model(workspace, colmlm, monkeypatch):
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO(b"Who?\n\ncaf\xe9?\n" + b"7" * 600 + b"\nWhen?\n"), "utf-8")
    )
    run = colmlm("ask", "--kb", "kb", "--json")
    assert as_json(run._replace(status=0).rows) == about(workspace.ask(["Who?", "When?"], "kb"))
    assert (run.err.count("error: "), run.status) == (2, 1)


def test_commands_that_need_no_model_import_no_torch(workspace):
    code = """
import contextlib, sys
from colmlm_hf.cli.main import main
for command in "--help", "ask --help", "kb info", "kb list", "kb delete 1 --no-rekey", "kb compact", "kb info":
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--kb", "kb"])
print({"torch", "transformers"} & set(sys.modules))"""
    printed = run_python(code).splitlines()
    assert printed[-1] == "set()" and "Deleted 1 fact." in printed


def test_llama_cpp_without_its_extra_names_it(workspace, colmlm, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert "colmlm-hf[llama]" in colmlm("ask", "Who?", "--kb", "kb", "--engine", "llama.cpp").err


def test_generate(workspace, colmlm):
    Path("prompts").write_text("\n".join([*PROMPTS, "Typed <FACT>"]))

    def generate(*flags):
        rows = colmlm("generate", "--input", "prompts", "--json", "--max-new-tokens", 6, *flags).rows
        return [(row["prompt"], row["text"], [lookup["position"] for lookup in row["lookups"]]) for row in rows]

    forced = generate("--kb", "kb", "--lookup", "force")
    assert [prompt for prompt, _, _ in forced] == [*PROMPTS, "Typed <FACT>"]
    assert all(positions[0] == 0 for _, _, positions in forced)
    assert generate("--kb", "kb", "--decoding", "forced-lookup", "--batch-size", 2) == forced
    off = generate("--model", "model", "--lookup", "off")
    assert off == generate("--kb", "kb", "--decoding", "no-knowledge-base") != forced
    assert not any(positions for _, _, positions in off)


def test_kb_commands(workspace, colmlm):
    Path("notes.txt").write_text("Harbour notes\n\nThe ferry \x1b[2J leaves at 7:45 am.\n")
    assert colmlm("index", "notes.txt", "documents.jsonl", "--kb", "kb", "--json").rows[0]["unchanged_documents"] == 3
    fact = colmlm("kb", "list", "--kb", "kb", "--document", "notes.txt", "--json").rows[-1]
    assert (fact["value"], fact["title"]) == ("7:45 am", "Harbour notes")
    (edited,) = colmlm("kb", "edit", fact["fact_id"], "-5 °C\x1b[2J", "--kb", "kb", "--json").rows
    assert edited["edited"] and edited["value"] == "-5 °C\x1b[2J"
    assert "-5 °C\ufffd[2J" in colmlm("kb", "list", "--kb", "kb").out
    assert len(colmlm("kb", "search", "When?", "-k", 3, "--kb", "kb", "--json").rows) == 3
    assert colmlm("kb", "delete", 1, 2, "--kb", "kb", "--json").rows == [{"deleted": 2}]
    assert colmlm("kb", "delete", "--document", "kettle", "--kb", "kb", "--json").rows == [{"deleted": 2}]
    (info,) = colmlm("kb", "info", "--kb", "kb", "--json").rows
    assert (info["documents"], info["edited_facts"], info["key_recipe"]) == (3, 1, "starter")


def test_a_file_of_the_same_name_from_another_folder_replaces_nothing(workspace, colmlm, tmp_path, monkeypatch):
    for name, year in [("a", 1901), ("b", 1902), ("a", 1903)]:
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        Path("notes.txt").write_text(f"It opened in {year}.")
        result = colmlm("index", "notes.txt", "--kb", tmp_path / "kb", "--json")
        assert ("another source" in result.err) == (name == "b")
    assert result.rows[0]["replaced_documents"] == 1


def test_a_text_with_no_span_is_reported_and_leaves_the_base_empty(workspace, colmlm, caplog):
    Path("plain.txt").write_text("nothing to see here")
    assert colmlm("index", "plain.txt", "--kb", "bare", "--model", "model", "--json").rows[0]["facts"] == 0
    assert "no span: ['plain.txt']" in caplog.text
    for command in ("ask", "generate"):
        assert "is empty. Add documents" in colmlm(command, "--kb", "bare", "Who?").err


def test_good_files_are_indexed_beside_a_bad_one_and_the_status_says_so(workspace, colmlm):
    Path("docs").mkdir()
    Path("docs/bad.json").write_text("{")
    Path("docs/people.csv").write_text("Name;Born\r\nMira Oxley;1961\r\n", encoding="utf-16")
    assert "Would index" in colmlm("index", "docs/*.csv", "--kb", "new", "--model", "model", "--dry-run").out
    result = colmlm("index", "docs", "--kb", "kb", "--json")
    assert result.status == 1 and "error: docs/bad.json" in result.err
    assert json.loads(result.out)["added_documents"] == 1 and not Path("new").exists()


def test_forget_asks_first_and_audit_fails_on_a_find(workspace, colmlm, monkeypatch):
    command = "forget", "--kb", "kb", "--subject", "Tessa Orlan", "--value", "Marrowgate"
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    result = colmlm(*command)
    assert result.status == 1 and "She was born in Marrowgate in 1961." in result.out and "--yes" in result.err
    assert colmlm("kb", "audit", "marrowgate", "--kb", "kb").status == 1
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    (report,) = colmlm(*command, "--json").rows
    assert (report["deleted"], report["still_answered"]) == (1, False)
    assert colmlm("kb", "audit", "marrowgate", "--kb", "kb", "--json").rows == [{"found": False, "finds": []}]


def test_shards_are_merged_rekeyed_and_cared_for(workspace, colmlm):
    for part in "12":
        assert colmlm("index", "documents.jsonl", "--kb", part, "--model", "model", "--shard", f"{part}/2").status == 0
    assert colmlm("kb", "merge", "1", "2", "--kb", "all", "--json").rows[0]["facts"] == 8
    assert colmlm("kb", "add", "It shut in 1950.", "--kb", "all", "--json").rows[0]["value"] == "1950"
    make_model(seed=1)[0].save_pretrained("other")
    assert colmlm("kb", "rekey", "--kb", "all", "--model", "other", "--json").rows[0]["model"].endswith("other")
    assert colmlm("kb", "compact", "--kb", "all", "--quantize", "--json").rows[0]["quantized"]
    assert "~" in colmlm("kb", "search", "When?", "--kb", "all").out
    assert colmlm("kb", "verify", "--kb", "all").out == "The base is sound.\n"
    next(Path("all").glob("quantizer*")).unlink()
    assert colmlm("kb", "verify", "--kb", "all").status == 1


def test_the_paper_preset(workspace, colmlm):
    colmlm("index", "documents.jsonl", "--kb", "paper", "--model", "model", "--preset", "paper")
    assert KnowledgeBase.from_pretrained("paper").info().key_recipe == "paper"
    assert colmlm("ask", "--kb", "paper", "--preset", "paper", "Who?", "--json").rows[0]["answer"] is None


def test_export_writes_fp32_whatever_it_was_given(workspace, colmlm):
    workspace.bfloat16().save_pretrained("half")
    assert colmlm("export", "out", "--model", "half").status == 0
    assert Path("out/model.safetensors").stat().st_mode == Path("out/config.json").stat().st_mode
    config = json.loads(Path("out/config.json").read_text())
    assert config["dtype"] == config["text_config"]["dtype"] == "float32"
    assert colmlm("ask", "--kb", "kb", "--model", "out", "Who?", "--json").rows[0]["answer"]


def test_env_names_the_active_faiss(colmlm):
    assert colmlm("env", "--json").rows[0]["faiss"].startswith(("faiss-cpu 1.", "faiss-gpu 1."))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("index absent.txt --kb new", "Cannot read absent.txt"),
        ("index broken.jsonl --kb new --model model", "broken.jsonl, line 3: not valid JSON"),
        ("index textless.jsonl --kb new --model model", 'textless.jsonl, line 1: no "text"'),
        ("index documents.jsonl --kb new --sync", "Name the folder"),
        ("index documents.jsonl --kb new --shard 5/4", "no shard 5/4"),
        ("index documents.jsonl --kb new --model model --index-factory nonsense", "cannot make the index"),
        ("index documents.jsonl --kb new --model model --quantizer kb", "not a quantized base"),
        ("forget --kb kb", "Give a question, or a person"),
        ("kb add nothing --kb kb", "--value"),
        ("kb compact --kb kb --index-factory IVF256,PQ16", "at least 256 keys"),
        ("kb merge kb kb --kb new", "named twice"),
        ("kb delete 1 --kb kb --model other", "made by another model"),
        ("index model/model.safetensors --kb new", "Save it as text"),
        ("index binary.txt --kb new --model model", "is not text"),
        ("index empty.txt --kb new --model model", "has no text"),
        ("index documents.jsonl --kb model", "not an empty folder"),
        ("index documents.jsonl --kb new --model ./absent", "There is no model at"),
        ("index documents.jsonl --kb kb --preset paper", "not the paper's"),
        ("index clash.jsonl --kb kb", "already belongs to a document from another source (documents.jsonl)"),
        ("ask --kb absent Who?", "There is no knowledge base at absent"),
        ("ask --kb kb Who? --input documents.jsonl", "either a question or --input"),
        ("ask --kb kb --input textless.jsonl", 'line 1: no "question"'),
        ("ask --kb kb --model other Who?", "made by another model"),
        ("generate Hi", "--kb"),
        ("generate --kb kb " + "7" * 600, "context of 512"),
        ("generate --kb kb --decoding typo.json Hi", "max_tokens"),
        ("generate --kb kb --decoding cold.json Hi", "temperature"),
        ("kb edit 99 x --kb kb", "no fact 99"),
        ("kb edit 1 --jsn --kb kb", "no option --jsn"),
        ("kb delete --kb kb", "either fact ids or --document"),
        ("export model", "not an empty folder"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_gets_one_short_line(workspace, colmlm, command, message):
    Path("broken.jsonl").write_text('{"text": "Fine."}\n\n{"text": "cut\n')
    Path("textless.jsonl").write_text('{"id": "A"}\n')
    Path("clash.jsonl").write_text('{"id": "orlan", "text": "Somebody else."}\n')
    Path("typo.json").write_text('{"max_tokens": 3}')
    Path("cold.json").write_text('{"do_sample": true, "temperature": 0.0}')
    Path("binary.txt").write_bytes(bytes(range(256)))
    Path("empty.txt").touch()
    make_model(seed=1)[0].save_pretrained("other")
    result = colmlm(*command.split())
    last = result.err.strip().splitlines()[-1]
    assert (result.status, result.out) == (1, "")
    assert last.startswith("error: ") and message in last and len(last) < 400
    assert not Path("new").exists() and len(KnowledgeBase.from_pretrained("kb")) == 8


def test_only_used_hits_are_shown_as_support_and_edits_as_corrections():
    common = {"hit": True, "score": 0.9, "title": "T", "document_id": "d", "fact_id": 1, "sentence_edited": True}
    used = Record(common, used=True, edited=True, value="Oslo", position=0, sentence="Born in Oslo.")
    unused = Record(common, used=False, edited=False, value="1961", position=8, sentence="Unrelated.")
    shown = describe_completion(Record(prompt="Born in", text=" Oslo in May.", lookups=[used, unused]))
    assert shown.startswith("Born in Oslo [1] in May.\n[1] a correction")
    assert "Unrelated" not in shown
