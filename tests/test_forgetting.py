"""`forget` and `audit` over a whole base, on the small inputs that users of such systems have met."""

import json

import numpy as np
import pytest
from helpers import row, stored_keys
from trivial import marked

from colmlm_hf import KnowledgeBase, load_starter

QUESTION = "Where was Mira Oxley born?"
DOCUMENTS = [
    {"id": "a", "text": "Mira Oxley was born in Tarvik. She joined the choir in 1988."},
    {"id": "b", "text": "The birthplace of Mira Oxley is Tarvik."},
    {"id": "c", "title": "Minutes", "text": "Jon Pell was born in Tarvik. Mira Oxley is one of Tárvik's own."},
]


@pytest.fixture
def base(trivial, monkeypatch):
    """Its encoder answers every question with the facts that say "Tarvik", Jon Pell's among them."""
    vectors = trivial.vectors
    monkeypatch.setattr(trivial, "vectors", lambda texts: vectors(["Tarvik" if "?" in one else one for one in texts]))
    trivial.add_documents(DOCUMENTS[::-1], index_factory="Flat")
    return trivial


def sentences(base, value):
    return [fact.sentence for fact in base.list_facts() if value in fact.value]


def test_every_copy_goes_and_a_bystander_keeps_theirs(base):
    report = base.forget(QUESTION)
    assert (report.subject, report.spellings, report.deleted) == ("mira oxley", ["Tarvik"], 3)
    assert sorted(copy.document_id for copy in report.copies) == ["a", "b", "c"]
    assert sentences(base, "rvik") == [report.spared[0].sentence] == ["Jon Pell was born in Tarvik."]
    assert sentences(base, "1988") == ["She joined the choir in 1988."]


def test_a_neighbours_answer_is_reported_and_never_erased(base):
    report = base.forget(QUESTION)
    assert report.still_answered and report.lookups[0].sentence == "Jon Pell was born in Tarvik."
    again = base.forget(QUESTION)
    assert again.deleted == 0 and "another subject's" in again.note
    assert not base.forget("where was jon pell born?").still_answered
    assert base.audit("Tarvik") == []


def test_other_spellings_go(trivial):
    texts = ["Mira Oxley lives in MT.", "Mira Oxley is in Montana.", "Mira Oxley likes Montana's sky.", "Jon Pell: MT."]
    for value in ("Montana", "MT"):
        trivial.add_documents([{"id": n, "text": text} for n, text in enumerate(texts)])
        assert trivial.forget(subject="Mira Oxley", values=[value]).confirmed == (value == "Montana")
    assert [fact.sentence for fact in trivial.list_facts() if fact.value.startswith(("MT", "Mon"))] == [texts[3]]


def test_nothing_is_erased_without_confirmation_or_after_another_change(base):
    before, shown = base.list_facts(), []
    report = base.forget(QUESTION, confirm=shown.append)
    assert (report.confirmed, report.deleted, report.still_answered, len(shown[0].copies)) == (False, 0, True, 3)
    assert base.list_facts() == before
    with pytest.raises(ValueError, match="base changed"):
        base.forget(QUESTION, confirm=lambda _: base.add("Mira Oxley left Tarvik."))


def test_a_forgotten_fact_is_held_out_by_hashes_that_are_not_published(base, tmp_path, caplog):
    base.forget(QUESTION)
    report = base.add_documents([*DOCUMENTS, {"id": "d", "text": "TARVIK is where Mira Oxley was born, in 1961."}])
    assert report.held_out == ["a", "b", "c", "d"] and "Held out" in caplog.text
    assert sentences(base, "1961") == ["[…] is where Mira Oxley was born, in 1961."]
    assert base.add_documents([{"id": "a", "text": "Mira Oxley is from Tarvik."}]).held_out == ["a"]
    assert not base.add_documents([{"text": "Ada Lind is from Tarvik. Mira Oxley is from Oslo."}]).held_out
    private = (base.folder / "private.json").read_text()
    assert set(json.loads(private)) == {"format_version", "salts", "marks"} and "mira" not in private.lower()
    assert "private.json" in (base.folder / ".gitignore").read_text()
    base.save_pretrained(tmp_path / "public")
    base.save_pretrained(tmp_path / "backup", private=True)
    assert [(tmp_path / name / "private.json").exists() for name in ("public", "backup")] == [False, True]
    with pytest.raises(ValueError, match="--allow-forgotten"):
        base.add("Mira Oxley was born in Tarvik.")
    assert base.add("Mira Oxley was born in Tarvik.", allow_forgotten=True)[1].value == "Tarvik"


def test_a_person_leaves_texts_titles_ids_and_metadata(trivial):
    rows = [
        {"id": "people/mira_oxley.md", "title": "Mira Oxley", "text": "She was born in Tarvik."},
        {"id": "MiraOxley-2", "title": "Talk with Mira Oxley", "text": "Jon Pell came in 1990. Oxley came in 1991."},
        {"id": "c", "text": "Jon Oxley came in 1992.", "metadata": {"by": ["Oxley, Mira"]}},
    ]
    trivial.add_documents(rows)
    assert {find.document_id for find in trivial.audit("mira oxley")} == {None, *(one["id"] for one in rows[:2])}
    assert trivial.forget(subject="Mira Oxley").documents == ["people/mira_oxley.md"]
    for _ in range(2):
        assert trivial.audit("Mira Oxley") == trivial.audit("Mira") == trivial.audit("Tarvik") == []
        assert sorted(fact.value for fact in trivial.list_facts()) == ["1990", "1992", "Jon Oxley", "Jon Pell"]
        assert len(trivial.add_documents(rows).held_out) == 3 and trivial.info().documents == 2


def test_audit_reads_every_file(base):
    (base.folder / "notes.bak").write_bytes("\0 GRÜNWALD \0".encode())
    assert [(find.file, find.place) for find in base.audit("Grünwald")] == [(str(base.folder / "notes.bak"), "bytes")]
    assert [find.document_id for find in base.audit("1988")] == ["a"] and base.audit("988") == []


def test_keys_that_read_the_erased_text_are_renewed_and_leave_every_file(tmp_path, model, tokenizer):
    text = "It rained in [May]. Mira Oxley was born in [{}] in [1961]."
    base, fresh = (KnowledgeBase.create(tmp_path / name, model, tokenizer) for name in "ab")
    base.add_documents([row("d", "", text.format("Tarvik"))], index_factory="SQfp16")
    old = stored_keys(base)
    base.forget(subject="Mira Oxley", values=["Tarvik"])
    expected = marked("d", text.replace("[{}]", "(…)"))
    fresh.add_documents([{**expected, "text": expected["text"].replace("(…)", "[…]")}])
    np.testing.assert_allclose(list(stored_keys(base).values()), list(stored_keys(fresh).values()), atol=1e-3)
    stored = b"".join(path.read_bytes() for path in base.folder.rglob("*") if path.is_file())
    assert [old[fact_id].astype("<f2").tobytes() in stored for fact_id in (1, 2, 3)] == [True, False, False]


def test_erasing_goes_ahead_without_the_model(kb, model, caplog):
    stranded = KnowledgeBase.from_pretrained(kb.folder)  # its model was never saved
    assert stranded.delete(2) == 1 and "until `colmlm kb rekey`" in caplog.text
    assert stranded.info().facts_without_keys == 3 and stranded.audit("1961") == []
    assert {fact.fact_id for fact in kb.search("Who?", 20)} == {5, 6, 7, 8}
    assert kb.rekey().info().facts_without_keys == 0 and len(kb.search("Who?", 20)) == 7


@pytest.mark.starter
def test_the_starter_forgets_and_says_what_its_weights_know(tmp_path):
    model, tokenizer = load_starter()
    base = KnowledgeBase.create(tmp_path, model, tokenizer)
    base.add_documents([*DOCUMENTS[:2], {"title": "France", "text": "The capital of France is Paris."}])
    for prompt, lookup in [(QUESTION, "force"), ("Mira Oxley was born in", "auto")]:
        inputs = tokenizer(prompt, return_tensors="pt")
        out = model.generate(
            **inputs, knowledge_base=base, lookup=lookup, max_new_tokens=1, return_dict_in_generate=True
        )
        assert out.lookups[0][0].value == "Tarvik"
    assert model.ask("Where was Anselm Gorquist born?", base).answer is None
    report = base.forget(QUESTION)
    assert (report.deleted, report.still_answered, report.known_to_model) == (2, False, False)
    assert base.forget(QUESTION).deleted == 0
    assert base.forget("What is the capital of France?").known_to_model


def test_a_merge_does_not_bring_back_what_one_part_has_forgotten(base, tmp_path):
    base.forget(QUESTION)
    other = type(base).start(tmp_path / "other")
    other.add_documents([{"id": "z", "text": "Mira Oxley is from Tarvik, as of 1990."}])
    assert sentences(type(base).merge([base, other], tmp_path / "both"), "rvik") == ["Jon Pell was born in Tarvik."]


def test_a_value_leaves_the_metadata_and_an_id_that_is_a_hash_of_the_text(trivial):
    trivial.add_documents([{"title": "Staff", "text": "Mira Oxley earns 84500 in 1990.", "metadata": {"pay": 84500}}])
    before = trivial.list_facts()[0].document_id
    trivial.forget(subject="Mira Oxley", values=["84500"])
    assert trivial.audit("84500") == trivial.audit(before) == []


def test_what_only_looks_alike_stays(trivial):
    text = "She has 3 children. She joined on 3 March 1990. She works in TV. She was born in Tarvik."
    trivial.add_documents([{"title": "Scott James", "text": text}, {"title": "James Scott", "text": "In 1901."}])
    report = trivial.forget(subject="Scott James", values=["3", "Tarvik"])
    assert [copy.text for copy in report.copies] == ["3", "Tarvik"]
    trivial.forget(subject="Scott James")
    trivial.add_documents([{"text": "James Scott left in 1902."}])
    assert [fact.value for fact in trivial.list_facts()] == ["1901", "James Scott", "1902"]
