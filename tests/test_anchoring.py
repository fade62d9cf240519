"""Keeping an adapter close to its backbone on plain text."""

import pytest
import torch
from helpers import make_model, row
from training_helpers import ONE_STEP, make_trainer, weights

from colmlm_hf.corpus.encoding import Branch, Passage
from colmlm_hf.modeling.adapters import add_lora
from colmlm_hf.modeling.attention import concatenate
from colmlm_hf.training import anchoring

PAGES = [row(str(n), "", f"Page {n} says {'little and ' * (8 + 3 * n)}no more.") for n in range(2)]


def adapted(folder):
    model, tokenizer = make_model()
    model.save_pretrained(folder / "start")
    model = add_lora(model, 4, 8, "all-linear")
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    return model, tokenizer


def test_plain_text_ends_at_a_block_or_a_branch(model):
    control, text = model.config.control_ids, [5] * 40
    passages = [
        Passage([*text, control.fact, *text], [True] * 81),
        Passage.prompt([5, 6, control.question]),
        Passage(text, [False] * 40, [3], [Branch(9, [7, 7, control.question])], key_id=control.fact),
    ]
    assert anchoring.plain_runs(concatenate(passages), control) == [range(40), range(84, 124)]


@pytest.mark.parametrize(("batch", "accumulation", "rows"), [(2, 1, 1024), (1, 2, 7)])
def test_a_step_adds_the_gradient_of_the_divergence(tmp_path, monkeypatch, batch, accumulation, rows):
    monkeypatch.setattr(anchoring, "logit_rows", lambda device: rows)
    settings = {**ONE_STEP, "per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    stepped = []
    for weight in (0, 3):
        model, tokenizer = adapted(tmp_path)
        trainer = make_trainer(
            tmp_path / "run", model, tokenizer, PAGES, **settings, backbone_weight=weight, logging_steps=1
        )
        trainer.train()
        stepped.append(weights(model))

    (model, tokenizer), backbone = adapted(tmp_path), make_model()[0]
    ordinary = [token not in model.config.control_ids for token in range(model.config.text_config.vocab_size)]
    divergences = []
    for page in PAGES:
        ids = tokenizer(page["text"] + tokenizer.eos_token, return_tensors="pt").input_ids
        own, wanted = (one(input_ids=ids).logits[0, :, ordinary].log_softmax(-1) for one in (model, backbone))
        divergences.append((wanted.exp() * (wanted - own)).sum(-1))
    (divergence := torch.cat(divergences).mean()).backward()
    assert trainer.state.log_history[0]["backbone_loss"] == pytest.approx(divergence.item(), rel=1e-3)
    for name, weight in model.named_parameters():
        if "lora" in name:
            torch.testing.assert_close(stepped[0][name] - stepped[1][name], 3 * weight.grad, atol=1e-5, rtol=1e-3)


def test_it_needs_an_adapter(tmp_path, model, tokenizer):
    with pytest.raises(ValueError, match="backbone_weight compares an adapter"):
        make_trainer(tmp_path, model, tokenizer, PAGES, backbone_weight=1)
