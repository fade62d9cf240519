import numpy as np
import pytest
import torch
from helpers import DOCUMENTS, make_model, row, stored_keys

from colmlm_hf import KnowledgeBase
from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.indexing.adding import to_store
from colmlm_hf.indexing.keys import document_keys, passages_of
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.states import read_states

PARSED = [parse_document(document, "row") for document in DOCUMENTS]


def test_the_papers_key_is_the_query_when_decoding_the_same_prefix(model, tokenizer, kb, monkeypatch):
    queries, search = [], kb._search
    monkeypatch.setattr(kb, "_search", lambda vectors, k: queries.append(vectors[0]) or search(vectors, k))
    prefixes = [
        "Tessa Orlan\n\nShe was born in",
        "Tessa Orlan\n\nShe was born in<FACT> Marrowgate</FACT> Marrowgate in",
    ]
    for fact_id, prefix in enumerate(prefixes, 1):
        options = {"knowledge_base": kb, "lookup": "force", "max_new_tokens": 1, "return_dict_in_generate": True}
        (lookup,) = model.generate(**tokenizer(prefix, return_tensors="pt"), **options).lookups[0]
        np.testing.assert_allclose(queries[-1], stored_keys(kb)[fact_id], atol=5e-4)
        assert (lookup.fact_id, lookup.score) == (fact_id, pytest.approx(1, abs=1e-3))


@torch.no_grad()
@pytest.mark.parametrize("recipe", ["late", "starter"])
def test_packed_keys_and_late_keys_equal_separate_sequences(model, tokenizer, recipe):
    passages = [one for row in PARSED for one in passages_of(model, tokenizer, KeyRecipe.named(recipe), to_store(row))]
    keys, late_keys = read_states(model, passages)

    def last_state(ids):
        return model(torch.tensor([ids])).last_hidden_state[0, -1]

    fact = model.config.fact_token_id
    assert all((fact in passage.ids) == (recipe == "late") for passage in passages)
    expected = [last_state([*passage.ids[:key], fact]) for passage in passages for key in passage.keys]
    torch.testing.assert_close(keys, torch.stack(expected), atol=1e-4, rtol=0)
    expected = [last_state(passage.ids[:after] + ids) for passage in passages for after, ids in passage.branches]
    torch.testing.assert_close(late_keys, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("recipe", "sees_the_rest"), [("paper", False), ("starter", True)])
def test_only_the_starters_key_sees_the_rest_of_the_sentence(recipe, sees_the_rest):
    model, tokenizer = make_model(recipe=recipe)
    texts = ["So [Orlan] founded it. Yes.", "So [Orlan] sold it. Yes.", "So [Orlan] founded it. No."]
    documents = [parse_document(row("a", "", text), "row") for text in texts]
    first, other_verb, other_sentence = document_keys(model, tokenizer, KeyRecipe.named(recipe), documents)
    assert np.allclose(first, other_verb, atol=1e-5) != sees_the_rest
    np.testing.assert_allclose(first, other_sentence, atol=1e-5)
    assert np.linalg.norm(first) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("recipe", "alone"), [("late", False), ("starter", True)])
def test_a_key_that_is_read_from_plain_text_ignores_the_other_spans(recipe, alone):
    model, tokenizer = make_model(recipe=recipe)
    documents = [parse_document(row("a", "", text), "row") for text in ("So [Orlan] left [it].", "So Orlan left [it].")]
    among_others, single = document_keys(model, tokenizer, KeyRecipe.named(recipe), documents)
    assert np.allclose(among_others[1], single[0], atol=1e-5) == alone


def test_a_starter_model_also_makes_the_papers_keys(tmp_path):
    model, tokenizer = make_model(recipe="starter")
    model.config.retrieval_threshold = -1
    own = KnowledgeBase.create(tmp_path / "own", model, tokenizer)
    paper = KnowledgeBase.create(tmp_path / "paper", model, tokenizer, key_recipe="paper")
    for base in (own, paper):
        base.add_documents(DOCUMENTS)
    assert (own.info().dimension, paper.info().dimension) == (64, 32)
    assert model.ask("Who?", own).answer is not None
    (lookup,) = model.ask("Who?", paper).lookups
    assert lookup.score < 0.7 and not lookup.hit
    with pytest.raises(ValueError, match="no 'starter' keys"):
        KnowledgeBase.create(tmp_path / "no", *make_model(), key_recipe="starter")


def test_a_document_longer_than_the_context_is_indexed_whole(kb):
    report = kb.add_documents([row("long", "Log", " ".join(f"It was [{number}] then." for number in range(300)))])
    assert report.added_facts == 300
    assert [fact.value for fact in kb.list_facts("long")] == [str(number) for number in range(300)]


def test_another_models_base_is_refused(kb):
    for other, _ in (make_model(seed=1), make_model(hidden_size=16)):
        with pytest.raises(ValueError, match=r"made by another model.*load_model"):
            other.ask(["Who?"], kb)
        with pytest.raises(ValueError, match="made by another model"):
            KnowledgeBase.from_pretrained(kb.folder, model=other).edit(1, "Elsewhere")


def test_probes_catch_a_model_that_was_trained_some_other_way(model, kb, warnings_logged):
    model.ask(["Who?"], kb)
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight.mul_(-1)
    with pytest.raises(ValueError, match=r"trained or changed.*allow_stale_keys"):
        model.ask(["Who?"], kb)
    assert model.ask(["Who?"], KnowledgeBase.from_pretrained(kb.folder, allow_stale_keys=True))
    assert "agree to a cosine of" in warnings_logged[0]


def test_casting_keeps_the_key_space(model, kb):
    score = model.ask("Who?", kb).lookups[0].score
    assert model.bfloat16().ask("Who?", kb.folder).lookups[0].score == pytest.approx(score, abs=0.05)


def test_non_finite_keys_are_refused(tmp_path, model, tokenizer, kb):
    model.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids("~")] = torch.nan
    before = kb.list_facts()
    with pytest.raises(ValueError, match="not finite"):
        kb.add_documents([row("good", "", "Fine [1]."), row("bad", "", "~ then [2].")])
    with pytest.raises(ValueError, match="not finite"):
        kb.edit(1, "~")
    with pytest.raises(ValueError, match="not finite"):
        model.ask("~", kb)
    assert kb.list_facts() == before
