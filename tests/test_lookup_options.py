"""Co-LMLM's two options that are off by default: a projection, and each lookup's candidates."""

import pytest
import torch
from helpers import DOCUMENTS, make_model, stored_keys
from torch.nn.functional import normalize
from training_helpers import make_trainer

from colmlm_hf import KnowledgeBase
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.loading import load_model


@pytest.mark.parametrize(("recipe", "dimension"), [("paper", 8), ("starter", 16)])
def test_a_projection_is_trained_and_makes_smaller_keys(tmp_path, recipe, dimension):
    model, tokenizer = make_model(recipe=recipe)
    settings = {"key_dimension": 8, "max_steps": 2, "late_key_weight": 0.5 * (recipe == "starter")}
    trainer = make_trainer(tmp_path / "model", model, tokenizer, DOCUMENTS, **settings)
    before = model.projection.weight.clone()
    trainer.train()
    trainer.save_model()
    model, _ = load_model(tmp_path / "model")
    assert 0 < (before - model.projection.weight).abs().max() < 0.01
    kb = KnowledgeBase.create(tmp_path / "kb", model, tokenizer)
    kb.add_documents(DOCUMENTS)
    assert kb.info().dimension == dimension
    inputs = tokenizer("Tessa Orlan\n\nShe was born in<FACT>", return_tensors="pt")
    ((lookup, _),) = model.lookup(inputs.input_ids, kb, retrieval_threshold=-1)
    assert lookup.hit
    if recipe == "paper":
        key = normalize(model.projection(model(**inputs).last_hidden_state[:, -1]))[0]
        torch.testing.assert_close(torch.tensor(stored_keys(kb)[lookup.fact_id]), key, atol=1e-3, rtol=0)
    with pytest.raises(CoLMLMError, match="makes no 'paper' keys"):
        KnowledgeBase.create(tmp_path / "other", model, tokenizer, key_recipe="paper")


def test_candidates_are_listed_on_request_and_change_nothing_else(model, tokenizer, kb, colmlm, tmp_path):
    options = {"knowledge_base": kb, "lookup": "force", "retrieval_threshold": -1, "return_dict_in_generate": True}
    inputs = tokenizer("It costs", return_tensors="pt")
    usual, listed = (model.generate(**inputs, **options, max_new_tokens=6, retrieval_top_k=k) for k in (None, 3))
    assert torch.equal(usual.sequences_with_facts, listed.sequences_with_facts)
    for lookup in listed.lookups[0]:
        candidates = lookup.pop("candidates")
        assert (len({one.fact_id for one in candidates}), candidates[0].fact_id) == (3, lookup.fact_id)
    assert usual.lookups == listed.lookups
    assert model.ask("Who?", kb, 2, retrieval_top_k=4).lookups[0].candidates == kb.search("Who?", 4)
    with pytest.raises(CoLMLMError, match="retrieval_top_k is 0"):
        model.ask("Who?", kb, retrieval_top_k=0)
    model.save_pretrained(tmp_path / "model")
    asked = colmlm("ask", "Who?", "--kb", kb.folder, "--model", tmp_path / "model", "--retrieval-top-k", 2, "--json")
    assert len(asked.rows[0]["lookups"][0]["candidates"]) == 2
