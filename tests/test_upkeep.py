"""Rekeying for another model, and layers over bases that cannot be written to."""

import numpy as np
import pytest
from helpers import DOCUMENTS, about, as_json, make_model, row, stored_keys

from colmlm_hf import KnowledgeBase
from colmlm_hf.hub.checksums import checksum
from colmlm_hf.knowledge import rows


@pytest.fixture
def newer():
    return make_model(seed=1, recipe="starter")


def test_rekeying_equals_indexing_with_the_new_model_and_keeps_ids_and_edits(tmp_path, kb, model, newer):
    kb.edit(1, "Port Ellery")
    kb.delete(5)
    facts, elsewhere = kb.list_facts(), KnowledgeBase.from_pretrained(kb.folder, model=model)
    elsewhere.search("Who?")
    assert kb.rekey(*newer) is kb and kb.list_facts() == facts and kb.verify().ok
    fresh = KnowledgeBase.create(tmp_path / "fresh", *newer, key_recipe="paper")
    fresh.add_documents(DOCUMENTS)
    fresh.edit(1, "Port Ellery")
    fresh.delete(5)
    np.testing.assert_allclose(list(stored_keys(kb).values()), list(stored_keys(fresh).values()), atol=1e-3)
    assert newer[0].ask("Who?", elsewhere, -1).answer == newer[0].ask("Who?", fresh, -1).answer
    with pytest.raises(ValueError, match="made by another model"):
        model.ask("Who?", elsewhere)
    assert len(list(kb.folder.glob("model-*"))) == 1 and not (kb.folder / "staging").exists()
    assert kb.add_documents(DOCUMENTS).unchanged_documents == 3
    assert kb.add("It shut in 1950.")[0].fact_id == 9


def interrupt(done, total):
    raise KeyboardInterrupt


@pytest.mark.parametrize("out", [None, "new"])
def test_an_interrupted_rekey_carries_on(tmp_path, kb, model, newer, monkeypatch, out):
    monkeypatch.setattr(rows, "_DOCUMENTS_AT_ONCE", 1)
    out, before, steps = out and tmp_path / out, about(kb.search("Who?")), []
    with pytest.raises(KeyboardInterrupt):
        kb.rekey(*newer, out=out, progress=interrupt)
    assert as_json(kb.search("Who?")) == before
    result = kb.rekey(*newer, out=out, progress=lambda done, total: steps.append(done))
    assert steps == [2, 3] and len(result.search("Who?", 20)) == 8
    assert (kb.manifest.key_space == model.config.key_space) == bool(out)


def test_an_erasure_also_removes_an_unfinished_rekey(kb, newer):
    with pytest.raises(KeyboardInterrupt):
        kb.rekey(*newer, progress=interrupt)
    kb.delete(1)
    assert kb.audit("Marrowgate") == []


def test_a_crash_just_after_the_switch_leaves_the_new_base(kb, newer, monkeypatch):
    from colmlm_hf.knowledge.writer import Writer

    sweep = Writer.sweep

    def crash(self, strict=False):
        if self.store.folder == kb.folder and self.manifest.key_space == newer[0].config.key_space:
            raise KeyboardInterrupt
        sweep(self, strict)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writer, "sweep", crash)
        kb.rekey(*newer)
    base = KnowledgeBase.from_pretrained(kb.folder, model=newer[0])
    assert len(base.search("Who?")) == 5 and base.verify().ok and not (kb.folder / "manifest.next.json").exists()


def test_respan_finds_spans_anew_around_the_edits(kb):
    kb.add_documents([row("new", "", "It [opened] in [1907], [near] Vellmouth.")])
    kb.edit(11, "far from")
    facts = sorted(kb.rekey(respan=True).list_facts("new"), key=lambda fact: fact.start)
    assert [(fact.value, fact.fact_id < 12) for fact in facts] == [
        ("1907", True),
        ("far from", True),
        ("Vellmouth", False),
    ]


def test_changes_to_a_read_only_base_go_to_a_layer(tmp_path, kb, model, caplog):
    kb.compact()
    kb.folder.chmod(0o555)
    sums = {path: checksum(path) for path in kb.folder.rglob("*") if path.is_file()}
    base, other = (KnowledgeBase.from_pretrained(kb.folder, model=model) for _ in range(2))
    other.search("Who?")
    base.edit(1, "Port Ellery")
    base.delete(document_id="kettle")
    assert "hidden, not erased" in caplog.text
    assert base.forget(subject="Brennick Viaduct", values=["412 metres"]).hidden_only
    for handle in (other, KnowledgeBase.from_pretrained(base.layer, model=model)):
        found = {fact.fact_id: fact.value for fact in handle.search("Who?", 20)}
        assert sorted(found) == [1, 2, 3, 4, 5] and found[1] == "Port Ellery"
    assert [find.file for find in base.audit("Marrowgate")] == [str(kb.folder / "facts.sqlite")]
    with pytest.raises(ValueError, match="--out"):
        base.rekey(model)
    base.save_pretrained(tmp_path / "flat")
    flat = KnowledgeBase.from_pretrained(tmp_path / "flat")
    assert flat.list_facts() == base.list_facts() and flat.audit("Marrowgate") == []
    assert sums == {path: checksum(path) for path in kb.folder.rglob("*") if path.is_file()}


def test_a_layer_refuses_a_base_that_has_changed_under_it(tmp_path, kb, model):
    KnowledgeBase.from_pretrained(kb.folder, model=model, layer=tmp_path / "layer").delete(1)
    assert len(kb) == 8
    kb.compact()
    assert len(KnowledgeBase.from_pretrained(tmp_path / "layer", model=model).search("Who?", 20)) == 7
    kb.delete(8)
    with pytest.raises(ValueError, match="another state of this one"):
        KnowledgeBase.from_pretrained(tmp_path / "layer")
    with pytest.raises(ValueError, match="not an empty folder"):
        KnowledgeBase.from_pretrained(kb.folder, layer=tmp_path).delete(document_id="orlan")


def test_a_manifest_cannot_lead_out_of_its_folder(kb):
    path = kb.folder / "manifest.json"
    path.write_text(path.read_text().replace(kb.manifest.model_folder, "../elsewhere"))
    with pytest.raises(ValueError, match="which is not in"):
        KnowledgeBase.from_pretrained(kb.folder)
