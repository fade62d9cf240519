import copy
import json

import pytest
import torch
from helpers import DOCUMENTS, PROMPTS, about, as_json, make_model, make_plain, make_tokenizer, naive_generate
from transformers import LlamaForCausalLM

from colmlm_hf import CoLMLMForCausalLM, KnowledgeBase
from colmlm_hf.modeling.config import BACKBONES
from colmlm_hf.modeling.devices import choose_device, choose_dtype
from colmlm_hf.modeling.loading import load_model

EXTRA = {"mistral": {"sliding_window": None}, "gemma": {"head_dim": 8}, "qwen3": {"head_dim": 8}}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_type", BACKBONES)
def test_lookups_off_equal_the_plain_backbone(tmp_path, model_type, tied):
    plain, tokenizer = make_plain(model_type, tie_word_embeddings=tied, **EXTRA.get(model_type, {}))
    model, tokenizer = CoLMLMForCausalLM.from_backbone(copy.deepcopy(plain), tokenizer)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="left")
    expected = plain.generate(**inputs, max_new_tokens=8)
    assert torch.equal(model.generate(**inputs, max_new_tokens=8), expected)
    torch.testing.assert_close(model(**inputs).logits[..., :-3], plain(**inputs).logits)
    assert set(plain.state_dict()) == set(model.state_dict())

    kb = KnowledgeBase.create(tmp_path / "kb", model, tokenizer)
    kb.add_documents(DOCUMENTS)
    options = {"knowledge_base": kb, "lookup": "force", "max_new_tokens": 8}
    assert torch.equal(model.generate(**inputs, **options, retrieval_threshold=2), expected)
    spliced = model.generate(**tokenizer("Hi", return_tensors="pt"), **options, retrieval_threshold=-1)
    assert spliced[0].tolist() == naive_generate(model, tokenizer, kb, "Hi", 8, -1, force=True)[0]

    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(
        CoLMLMForCausalLM.from_pretrained(tmp_path / "saved")(**inputs).logits, model(**inputs).logits
    )


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [("gemma2", {}, "'gemma2'"), ("granite", {}, "'granite'"), ("mistral", {"sliding_window": 8}, "sliding-window")],
)
def test_a_backbone_that_cannot_be_reproduced_is_refused_by_name(model_type, overrides, message):
    with pytest.raises(ValueError, match=message):
        CoLMLMForCausalLM.from_backbone(*make_plain(model_type, **overrides))


def test_spare_embedding_rows_are_used_and_not_cut():
    model, tokenizer = CoLMLMForCausalLM.from_backbone(*make_plain("qwen2", vocab_size=1000))
    assert model.lm_head.weight.shape[0] == 1000
    assert model.config.control_ids == tuple(range(len(tokenizer) - 3, len(tokenizer)))
    assert len(model.get_input_embeddings().weight[list(model.config.control_ids)].unique(dim=0)) == 3


@pytest.mark.parametrize(("name", "parameters"), [("SmolLM2-135M", 134_515_008), ("smollm2-360m", 361_821_120)])
def test_presets_have_the_published_sizes(name, parameters):
    with torch.device("meta"):
        model, _ = CoLMLMForCausalLM.from_architecture(name, make_tokenizer(), vocab_size=49152)
    assert model.num_parameters() == parameters


def test_the_tiny_preset_needs_no_download_and_an_unknown_one_lists_the_others():
    model, tokenizer = CoLMLMForCausalLM.from_architecture("tiny")
    assert model.generate(**tokenizer("Zoë", return_tensors="pt"), max_new_tokens=2, min_new_tokens=2).shape == (1, 6)
    with pytest.raises(ValueError, match="smollm2-135m, smollm2-360m, tiny"):
        CoLMLMForCausalLM.from_architecture("huge")


@pytest.mark.parametrize("recipe", ["paper", "starter"])
def test_loaded_equals_saved(tmp_path, recipe):
    model, tokenizer = make_model(recipe=recipe)
    model.config.retrieval_threshold = 0.3
    model.save_pretrained(tmp_path / "model")
    loaded, loaded_tokenizer = load_model(tmp_path / "model")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded_tokenizer("a<FACT> b</FACT> b").input_ids == tokenizer("a<FACT> b</FACT> b").input_ids
    assert {path.suffix for path in (tmp_path / "model").iterdir()} == {".json", ".py", ".safetensors"}

    kb = KnowledgeBase.create(tmp_path / "kb", model, tokenizer)
    kb.add_documents(DOCUMENTS)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    options = {"knowledge_base": kb, "max_new_tokens": 12, "return_dict_in_generate": True}
    one, other = model.generate(**inputs, **options), loaded.generate(**inputs, **options)
    assert torch.equal(one.sequences_with_facts, other.sequences_with_facts)
    assert as_json(one.lookups) == about(other.lookups) and any(one.lookups)


def test_a_checkpoint_opens_as_the_plain_backbone_and_back(tmp_path, model, tokenizer):
    ids = torch.tensor([[5, 6, model.config.fact_token_id]])
    model.save_pretrained(tmp_path / "ours")
    plain = LlamaForCausalLM.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(plain(ids).logits, model(ids).logits)

    plain.save_pretrained(tmp_path / "plain")
    tokenizer.save_pretrained(tmp_path / "plain")
    first, second = (CoLMLMForCausalLM.from_pretrained(tmp_path / "plain") for _ in range(2))
    torch.testing.assert_close(first(ids).logits, model(ids).logits)
    assert first.config.key_space == second.config.key_space
    assert first.config.control_ids == model.config.control_ids


def test_what_is_not_a_colmlm_is_named(tmp_path, model):
    for part in make_plain():
        part.save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match="plain language model"):
        load_model(tmp_path / "plain")
    with pytest.raises(ValueError, match="There is no model at"):
        load_model(tmp_path / "absent")
    model.save_pretrained(tmp_path / "newer")
    path = tmp_path / "newer/config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        load_model(tmp_path / "newer")


def test_a_resized_model_saves_and_loads(tmp_path):
    model, _ = make_model(recipe="starter")
    model.resize_token_embeddings(900, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert len(CoLMLMForCausalLM.from_pretrained(pretrained_model_name_or_path=tmp_path).pooling.idf) == 900


def test_labels_give_the_backbones_loss():
    plain, tokenizer = make_plain(vocab_size=1000)
    model, _ = CoLMLMForCausalLM.from_backbone(plain, tokenizer)
    ids = torch.tensor([[5, 6, 7, 8]])
    torch.testing.assert_close(model(ids, labels=ids).loss, plain(ids, labels=ids).loss)


@pytest.mark.parametrize(
    ("capabilities", "dtype"),
    [
        ({"avx2": True}, torch.float32),
        ({"avx512_f": True}, torch.float32),
        ({"avx512_bf16": True, "cpu_name": "AMD EPYC"}, torch.bfloat16),
        ({"avx512_bf16": True, "cpu_name": "Intel Xeon"}, torch.float32),
        ({"avx512_bf16": True, "amx_bf16": True, "cpu_name": "Intel Xeon"}, torch.bfloat16),
    ],
)
def test_bf16_is_chosen_only_on_a_cpu_that_has_it(tmp_path, model, monkeypatch, capabilities, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert choose_dtype("auto", torch.device("cpu")) == dtype
    model.bfloat16().save_pretrained(tmp_path)
    assert load_model(tmp_path, dtype="auto")[0].dtype == dtype
    assert load_model(tmp_path)[0].dtype == torch.float32


def test_an_absent_device_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no device 'cuda'"):
        choose_device("cuda")
