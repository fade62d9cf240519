import copy
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import DOCUMENTS, about, as_json, row, run_python, stored_keys

from colmlm_hf import KnowledgeBase
from colmlm_hf.knowledge import backend
from colmlm_hf.knowledge.reader import as_base
from colmlm_hf.knowledge.rows import all_documents
from colmlm_hf.knowledge.writer import writing


def test_a_citation_points_into_its_document(model, kb):
    texts = {document["id"]: document["text"] for document in DOCUMENTS}
    assert all(texts[fact.document_id][fact.start : fact.end] == fact.value for fact in kb.list_facts())
    assert kb.list_facts("orlan")[3].sentence == "She founded the Lantern Quartet in 1988."
    (result,) = model.ask(["Who?"], kb, retrieval_threshold=-1)
    best = kb.search("Who?", k=1)[0]
    assert result == {
        "question": "Who?",
        "answer": best.value,
        "lookups": [{**best, "hit": True, "used": True, "position": 0}],
    }
    assert json.loads(json.dumps(result)) == result
    assert model.ask("Who?", kb, retrieval_threshold=2).answer is None


def test_search_is_exact_and_never_returns_fillers(kb):
    keys = stored_keys(kb)
    query = keys[3] - keys[5]
    (found,) = kb._search(query[None], k=50)
    assert [fact.fact_id for fact in found] == sorted(keys, key=lambda fact_id: -keys[fact_id] @ query)


def test_search_returns_distinct_facts_when_one_has_several_keys(kb):
    with writing(kb) as writer:
        document = next(all_documents(writer.store, with_keys=True))[0]
        document.facts[0].keys *= 6
        writer.change([document])
    (found,) = kb._search(stored_keys(kb)[1][None], k=3)
    assert found[0].fact_id == 1 and len({fact.fact_id for fact in found}) == 3


def test_an_edit_equals_indexing_the_corrected_text(tmp_path, model, tokenizer, kb):
    edited = kb.edit(1, "Port <FACT> Ellery")
    fresh = KnowledgeBase.create(tmp_path / "fresh", model, tokenizer)
    marked = "She was born in [Port <FACT> Ellery] in [1961]. She founded [the Lantern Quartet] in [1988]."
    fresh.add_documents([row("orlan", "Tessa Orlan", marked), *DOCUMENTS[1:]])
    for fact_id, key in stored_keys(fresh).items():
        np.testing.assert_allclose(stored_keys(kb)[fact_id], key, atol=1e-3)
    assert (edited.fact_id, edited.sentence) == (1, "She was born in Port <FACT> Ellery in 1961.")
    marks = [(fact.edited, fact.sentence_edited) for fact in kb.list_facts("orlan")]
    assert marks == [(True, True), (False, True), (False, False), (False, False)]


def test_old_text_leaves_the_files(kb):
    kb.edit(1, "Port Ellery")
    assert kb.delete([5, 5]) == 1
    assert kb.delete(document_id="kettle") == 2
    stored = b"".join(path.read_bytes() for path in kb.folder.iterdir() if path.is_file())
    assert b"Lantern Quartet" in stored
    assert not any(text in stored for text in (b"Marrowgate", b"Henrietta", b"warranty"))


def test_adding_again_skips_replaces_or_keeps(kb, caplog):
    kb.edit(1, "Port Ellery")
    assert kb.add_documents(DOCUMENTS).unchanged_documents == 3
    report = kb.add_documents([row("orlan", "", "Now [this]."), row("viaduct", "", "Now [that].")])
    assert (report.added_documents, report.kept_documents) == (1, ["orlan"])
    assert "edited in the base" in caplog.text
    assert kb.list_facts("orlan")[0].value == "Port Ellery"
    assert [fact.value for fact in kb.list_facts("viaduct")] == ["that"]


def test_rows_without_facts_get_spans_by_rule(kb):
    kb.add_documents([{"id": 7, "text": "It opened in 1907.", "metadata": {"page": 2}}, {"text": "nothing"}])
    assert [(fact.value, fact.metadata) for fact in kb.list_facts("7")] == [("1907", {"page": 2})]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda kb: kb.edit(99, "x"), "no fact 99"),
        (lambda kb: kb.edit(10**30, "x"), "no fact 1000"),
        (lambda kb: kb.edit(1, " "), "cannot be blank"),
        (lambda kb: kb.edit(1, "word " * 300), "limit of 1000"),
        (lambda kb: kb.edit(1, "7" * 600), "does not fit the model's context"),
        (lambda kb: kb.delete([1, 99]), "no fact 99"),
        (lambda kb: kb.delete("first"), "not a fact id"),
        (lambda kb: kb.delete(document_id="nobody"), "no document 'nobody'"),
        (lambda kb: kb.add_documents([row("new", "", "[A]"), {"text": None}]), "Document 2"),
        (lambda kb: kb.add_documents([row("new", "", "[A]"), row("new", "", "[B]")]), "have the id 'new'"),
        (lambda kb: kb.add_documents({"text": "A"}), "list of documents"),
        (lambda kb: KnowledgeBase.from_pretrained(kb.folder, allow_stale_key=True), "allow_stale_key"),
        (lambda kb: kb.search(" "), "question is empty"),
        (lambda kb: kb.search("7" * 600), "question of 600 tokens"),
        (lambda kb: KnowledgeBase.create(kb.folder, kb._model, kb.tokenizer), "already exists"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(kb, change, message):
    before = kb.list_facts()
    with pytest.raises(ValueError, match=message):
        change(kb)
    assert kb.list_facts() == before


def test_odd_but_valid_rows_are_stored(kb):
    long_title = {**row("long", "7" * 600, "It is [here]."), "metadata": {"half": "\ud83d"}}
    kb.add_documents([long_title, {**DOCUMENTS[0], "metadata": {"page": 7}}])
    assert kb.list_facts("long")[0].metadata == {"half": "\ud83d"}
    assert (kb.list_facts("orlan")[0].fact_id, kb.list_facts("orlan")[0].metadata) == (1, {"page": 7})


def test_an_open_base_notices_that_it_was_restored_from_a_copy(kb):
    backup = (kb.folder / "facts.sqlite").read_bytes()
    for text in ("First [this].", "Quite another [thing]."):
        (kb.folder / "facts.sqlite").write_bytes(backup)
        kb.add_documents([row("new", "", text)])
        assert kb._search(stored_keys(kb)[9][None], 1)[0][0].score == pytest.approx(1, abs=1e-3)


def test_a_change_gives_the_base_a_new_fingerprint_for_datasets(kb):
    from datasets.fingerprint import Hasher

    before = Hasher.hash(kb)
    assert Hasher.hash(kb) == before
    kb.edit(1, "Port Ellery")
    assert Hasher.hash(kb) != before
    assert copy.deepcopy(kb).list_facts() == kb.list_facts()


def test_facts_past_the_context_are_indexed_and_each_mention_has_its_own_place(kb):
    kb.add_documents([{"id": "long", "text": "and so on " * 4096 + "She met Paris Hilton in Paris."}])
    assert [(fact.value, fact.start - 40960) for fact in kb.list_facts("long")] == [("Paris Hilton", 8), ("Paris", 24)]
    assert len(kb.search("Where?", 20)) == 10


def test_a_value_of_four_paragraphs_is_spliced_whole(model, tokenizer, kb):
    value = "\n\n".join(["She was born in Marrowgate."] * 4)
    kb.delete(document_id="orlan"), kb.delete(document_id="kettle"), kb.delete(6), kb.edit(5, value)
    options = {"lookup": "force", "retrieval_threshold": -1, "max_new_tokens": 1, "return_dict_in_generate": True}
    out = model.generate(**tokenizer("Hi", return_tensors="pt"), knowledge_base=kb, **options)
    assert f"<FACT> {value}</FACT>" in tokenizer.decode(out.sequences_with_facts[0])


def test_a_base_whose_facts_are_all_erased_gives_no_answer(model, kb):
    kb.delete(range(1, 9))
    assert kb.search("Who?") == [] and model.ask("Who?", kb, retrieval_threshold=-1).answer is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_ask_runs_inside_a_map_over_processes_after_searches_on_threads(model, kb):
    from datasets import Dataset

    kb.compact()
    with ThreadPoolExecutor(2) as pool:
        expected = [found[0].value for found in pool.map(kb.search, ["Who?", "When?"] * 2)]
    questions = Dataset.from_dict({"question": ["Who?", "When?"] * 2})
    answered = questions.map(lambda one: {"answer": model.ask(one["question"], kb, -1).answer}, num_proc=2)
    assert list(answered["answer"]) == expected


def test_an_empty_base_is_named(tmp_path, model, tokenizer):
    empty = KnowledgeBase.create(tmp_path, model, tokenizer)
    with pytest.raises(ValueError, match=r"is empty\. Add documents"):
        model.generate(**tokenizer("Hi", return_tensors="pt"), knowledge_base=empty)
    with pytest.raises(ValueError, match="is empty"):
        empty.search("Who?")


def test_damage_and_newer_formats_are_named(kb):
    (kb.folder / "facts.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(ValueError, match="Restore the base"):
        kb.list_facts()
    (kb.folder / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match=r"format 2.*Install the newest"):
        KnowledgeBase.from_pretrained(kb.folder)


def test_a_copy_in_an_odd_folder_opens_whole(tmp_path, model, kb):
    facts, answers, folder = kb.list_facts(), model.ask(["Who?"], kb), tmp_path / "Zoë/知識 #1?"
    kb.save_pretrained(folder)
    shutil.rmtree(kb.folder)
    assert KnowledgeBase.from_pretrained(folder).list_facts() == facts
    assert model.ask(["Who?"], str(folder)) == answers


def test_a_base_finds_its_saved_model(tmp_path, model, tokenizer, kb):
    with pytest.raises(ValueError, match="had not been saved"):
        KnowledgeBase.from_pretrained(kb.folder).search("Who?")
    model.save_pretrained(tmp_path / "model")
    model.save_pretrained(tmp_path / "temporary")
    KnowledgeBase.create(tmp_path / "second", model, tokenizer).add_documents(DOCUMENTS)
    assert as_json(KnowledgeBase.from_pretrained(tmp_path / "second").search("Who?")) == about(kb.search("Who?"))
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(ValueError, match="is no longer at"):
        KnowledgeBase.from_pretrained(tmp_path / "second").load_model()


def test_a_folder_is_opened_once_until_another_base_takes_its_place(model, tokenizer, kb):
    first = as_base(kb.folder)
    assert as_base(str(kb.folder)) is first
    shutil.rmtree(kb.folder)
    KnowledgeBase.create(kb.folder, model, tokenizer)
    assert as_base(kb.folder) is not first


def test_reading_a_base_imports_no_torch(kb):
    code = "import sys, colmlm_hf, colmlm_hf.cli.main\n"
    code += "print(len(colmlm_hf.KnowledgeBase(sys.argv[1])), 'torch' in sys.modules)"
    assert run_python(code, kb.folder).split() == ["8", "False"]


def test_faiss_is_kept_to_one_thread_on_macos(monkeypatch):
    threads = []
    monkeypatch.setitem(sys.modules, "faiss", SimpleNamespace(omp_set_num_threads=threads.append))
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "platform", "linux")
    backend.load_faiss()
    assert not threads and not os.environ
    monkeypatch.setattr(sys, "platform", "darwin")
    backend.load_faiss()
    assert (threads, os.environ) == ([1], {"KMP_DUPLICATE_LIB_OK": "TRUE"})
