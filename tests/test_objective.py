"""The loss and its gradient, however they are computed, against the paper's equations written out."""

from collections import Counter

import pytest
import torch
from datasets import Dataset
from helpers import DOCUMENTS, SHAPE, make_model, make_plain, row
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, normalize
from training_helpers import CORPUS, ONE_STEP, QUIET, assert_same_step, make_trainer, naive_step, towns, weights

from colmlm_hf import CoLMLMCollator, CoLMLMForCausalLM, CoLMLMTrainingArguments
from colmlm_hf.corpus.encoding import Branch, Passage
from colmlm_hf.modeling import contrastive, losses
from colmlm_hf.modeling.adapters import add_lora
from colmlm_hf.modeling.attention import concatenate, grouped_attention, model_inputs
from colmlm_hf.modeling.config import BACKBONES
from colmlm_hf.training import objective


def equations_1_and_2(keys, queries, temperature, questions=None):
    f, q = normalize(keys.double(), dim=-1), normalize(queries.double(), dim=-1)
    total = 0
    for i in range(len(f)):
        batch = [k for k in range(len(f)) if questions is None or k == i or questions[k] != questions[i]]
        own = (f[i] @ q[i] / temperature).exp()
        total += (own / sum((f[i] @ q[k] / temperature).exp() for k in batch)).log()
        total += (own / sum((q[i] @ f[k] / temperature).exp() for k in batch)).log()
    return -total / (2 * len(f))


@given(st.integers(1, 12), st.integers(1, 200), st.sampled_from([0.01, 0.07, 1.0]), st.booleans())
def test_infonce_in_strips_equals_the_equations(pairs, strip, temperature, masked):
    torch.manual_seed(pairs)
    keys, queries = (torch.randn(pairs, 6, requires_grad=True) for _ in range(2))
    questions = torch.randint(3, (pairs,)) if masked else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contrastive, "_STRIP_SCORES", strip)
        found = contrastive.contrast(keys, queries, temperature, questions)
    expected = equations_1_and_2(keys, queries, temperature, questions)
    torch.testing.assert_close(found.loss, expected.float(), atol=1e-4, rtol=1e-4)
    gradients = torch.autograd.grad(expected, [keys, queries])
    torch.testing.assert_close((found.key_gradients, found.query_gradients), gradients, atol=1e-3, rtol=1e-3)
    if not masked:
        assert found.right == ((normalize(keys) @ normalize(queries).T).argmax(0) == torch.arange(pairs)).sum()


def test_states_that_are_all_alike_retrieve_nothing():
    assert contrastive.contrast(torch.ones(5, 4), torch.ones(5, 4), 0.07).right == 0


@pytest.mark.parametrize(
    ("batch", "accumulation", "caching"), [(4, 1, True), (2, 2, True), (1, 4, True), (2, 2, False), (1, 4, False)]
)
def test_a_step_equals_the_papers_loss_written_out(tmp_path, model, tokenizer, batch, accumulation, caching):
    groups = [CORPUS] if caching else [CORPUS[first : first + batch] for first in range(0, 4, batch)]
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    make_trainer(tmp_path, model, tokenizer, CORPUS, **ONE_STEP, **settings, gradient_caching=caching).train()
    assert_same_step(model, naive_step(*make_model(), groups))


@pytest.mark.parametrize("kind", ["list", "mapped", "streamed"])
@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 4},
        {"packing": True, "per_device_train_batch_size": 1},
        {"packing": True, "max_length": 110, "global_batch_size": 2, "per_device_train_batch_size": 1},
    ],
)
def test_packed_rows_take_the_same_step_as_separate_documents(tmp_path, model, tokenizer, kind, settings):
    rows = CORPUS if kind == "list" else Dataset.from_list(CORPUS)
    rows = rows.to_iterable_dataset() if kind == "streamed" else rows
    make_trainer(tmp_path, model, tokenizer, rows, **ONE_STEP, **settings).train()
    assert_same_step(model, naive_step(*make_model(), [CORPUS]))


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_and_compiling_change_no_gradient(tmp_path, model, tokenizer, monkeypatch, compiled):
    runs, real = Counter(), torch.compile

    def counting(graph, inputs):
        return lambda *inputs: runs.update([torch.is_grad_enabled()]) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", lambda part, **options: real(part, **{**options, "backend": counting}))
    settings = {"activation_checkpointing": True, "torch_compile": compiled}
    halves = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    make_trainer(tmp_path, model, tokenizer, CORPUS, **ONE_STEP, **halves, **settings).train()
    assert_same_step(model, naive_step(*make_model(), [CORPUS]))
    assert model.config.text_config._attn_implementation == "sdpa"
    # Three parts in each of two layers: for two batches and their recomputation, and once for the second's keys.
    assert runs == ({True: 24, False: 6} if compiled else {})


def test_the_standard_baseline_reads_the_same_text_without_blocks(tmp_path, model, tokenizer):
    make_trainer(tmp_path, model, tokenizer, CORPUS, **ONE_STEP, method="standard").train()
    assert_same_step(model, naive_step(*make_model(), [CORPUS], blocks=False))


@pytest.mark.parametrize(("adapted", "tied"), [(False, True), (True, True), (True, False)])
def test_logits_in_chunks_take_the_same_step(tmp_path, monkeypatch, adapted, tied):
    def step():
        model, tokenizer = make_model(tie_word_embeddings=tied)
        model.save_pretrained(tmp_path / "start")
        model = add_lora(model, 4, 8, "all-linear") if adapted else model
        make_trainer(tmp_path / "run", model, tokenizer, CORPUS, **ONE_STEP).train()
        return weights(model)

    whole, chunked, real = step(), [], losses.linear_cross_entropy
    monkeypatch.setattr(losses, "logit_rows", lambda device: 7)
    monkeypatch.setattr(losses, "linear_cross_entropy", lambda *a, **k: chunked.append(k) or real(*a, **k))
    torch.testing.assert_close(step(), whole, atol=2e-4, rtol=1e-3)
    assert [call["options"].batch_chunk_size for call in chunked] == [7]


def flat_step(tmp_path, device="cpu", **settings):
    model, tokenizer = make_model(initializer_range=0.05)
    before = torch.cat([weight.flatten() for weight in weights(model).values()])
    make_trainer(tmp_path, model, tokenizer, towns(48), **ONE_STEP, use_cpu=device == "cpu", **settings).train()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    return torch.cat([weight.flatten().cpu() for weight in weights(model).values()]) - before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_with_caching_points_the_same_way_as_fp32_without(tmp_path, monkeypatch, device):
    monkeypatch.setattr(losses, "logit_rows", lambda device: 100)
    exact = flat_step(tmp_path, device, per_device_train_batch_size=48)
    mixed = flat_step(tmp_path, device, bf16=True, per_device_train_batch_size=16, gradient_accumulation_steps=3)
    assert 0 < (mixed - exact).norm() < 0.05 * exact.norm()


def test_a_long_sum_of_losses_does_not_drift_in_bf16():
    torch.manual_seed(0)
    head, states, targets = (
        torch.nn.Linear(16, 600, bias=False),
        torch.randn(100_000, 16),
        torch.randint(600, (100_000,)),
    )
    with torch.autocast("cpu", torch.bfloat16):
        found = losses.token_loss(head, states, targets)
    assert found.item() == pytest.approx(cross_entropy(head(states), targets, reduction="sum").item(), rel=0.002)


def test_caching_repeats_each_batchs_dropout(tmp_path, monkeypatch):
    passes, real = [], objective.forward

    def recording(*arguments):
        scores, states = real(*arguments)
        passes.append(states["keys"].detach())
        return scores, states

    monkeypatch.setattr(objective, "forward", recording)
    settings = {**ONE_STEP, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    make_trainer(tmp_path, *make_model(attention_dropout=0.5), DOCUMENTS[:1] * 3, **settings).train()
    second_preview, third_preview, first, second, third = passes
    torch.testing.assert_close((second, third), (second_preview, third_preview))
    assert not torch.allclose(first, second) and not torch.allclose(second, third)


@pytest.mark.parametrize("recipe", ["late", "starter"])
def test_caching_covers_late_keys(tmp_path, recipe):
    def step(**settings):
        model, tokenizer = make_model(recipe=recipe)
        make_trainer(tmp_path, model, tokenizer, CORPUS, **ONE_STEP, **settings).train()
        return model

    whole = weights(step(late_key_weight=0.5))
    assert_same_step(step(late_key_weight=0.5, per_device_train_batch_size=1, gradient_accumulation_steps=4), whole)
    with pytest.raises(AssertionError):
        assert_same_step(step(), whole)


def test_pairs_with_the_same_question_need_not_compete(tmp_path, model, tokenizer):
    rows = [row("same", title, "It costs [$64].") for title in ("One", "Two")]
    for masked in (True, False):
        trainer = make_trainer(tmp_path, model, tokenizer, rows, mask_same_questions=masked)
        assert (trainer.evaluate(rows)["eval_contrastive_loss"] < 1e-5) == masked


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("branches", [False, True])
def test_each_passage_in_the_flat_row_sees_itself_alone(backbone, branches):
    extra = {"head_dim": SHAPE["hidden_size"] // 4, "sliding_window": None}
    model, _ = CoLMLMForCausalLM.from_backbone(*make_plain(backbone, **extra))
    torch.manual_seed(0)
    texts = [torch.randint(200, (length,)).tolist() for length in (40, 3, 100, 1, 38, 17, 90)]
    passages = [Passage.prompt(ids) for ids in texts]
    passages[0].branches = [Branch(10, [5, 6, 7])] * branches
    batch = concatenate(passages)
    assert len(batch["shapes"]) > 2 and batch["input_ids"].shape == (1, sum(map(len, passages)))
    with grouped_attention(model.config):
        states = model(**model_inputs(batch)).last_hidden_state[0]
    alone = [
        model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in texts + [[*texts[0][:10], 5, 6, 7]] * branches
    ]
    torch.testing.assert_close(
        states[torch.cat([batch["keys"], batch["late_keys"]])], torch.stack(alone), atol=1e-4, rtol=1e-4
    )
    with pytest.raises(RuntimeError):  # ordinary attention would let the passages see each other
        model(**model_inputs(batch))


def test_sampling_targets_keeps_every_fact(tmp_path, model, tokenizer):
    rows = [{**DOCUMENTS[1], "facts": [{**fact, "answer": "zzz"} for fact in DOCUMENTS[1]["facts"]]}]
    settings = {"token_loss_fraction": 0.0, "max_question_length": 4, "contrastive_weight": 0.0}
    batch = CoLMLMCollator(tokenizer, model.config, CoLMLMTrainingArguments(str(tmp_path), **settings, **QUIET))(rows)
    assert "<FACT> zzz</FACT> Henrietta" in tokenizer.decode(batch["input_ids"][0])
    assert batch["position_ids"][0, batch["queries"]].tolist() == [3, 3]
    logits = model(batch["input_ids"]).logits[0, batch["keys"] - 1]
    expected = cross_entropy(logits, torch.full((2,), model.config.fact_token_id))
    loss = make_trainer(tmp_path, model, tokenizer, rows, **settings).compute_loss(model, batch)
    torch.testing.assert_close(loss, expected)


def test_held_out_figures_are_the_models_own_whatever_the_batches(tmp_path, model, tokenizer):
    fact, rows = model.config.fact_token_id, towns(9)
    model.lm_head.weight.data[fact] *= -1
    collator = CoLMLMCollator(tokenizer, model.config, CoLMLMTrainingArguments(str(tmp_path), **QUIET))
    logits, targets, keys, queries = [], [], [], []
    for one in rows:
        batch = collator([one])
        ids, *questions = batch["input_ids"][0].tensor_split((batch["position_ids"][0] == 0).nonzero()[1:, 0])
        output, labels = model(ids[None]), batch["labels"][0, 1 : len(ids)]
        logits.append(output.logits[0, :-1][labels >= 0])
        targets.append(labels[labels >= 0])
        keys += output.last_hidden_state[0, ids == fact]
        queries += [model(question[None]).last_hidden_state[0, -1] for question in questions]
    logits, targets, keys, queries = torch.cat(logits), torch.cat(targets), torch.stack(keys), torch.stack(queries)
    chosen, wanted = logits.argmax(1) == fact, targets == fact
    expected = {
        "eval_static_perplexity": cross_entropy(logits[~wanted], targets[~wanted]).exp(),
        "eval_loss": cross_entropy(logits, targets) + 0.25 * equations_1_and_2(keys, queries, 0.07),
        "eval_retrieval_accuracy": ((normalize(keys) @ queries.T).argmax(0) == torch.arange(len(keys))).float().mean(),
        "eval_fact_precision": (chosen & wanted).sum() / chosen.sum(),
        "eval_fact_recall": (chosen & wanted).sum() / wanted.sum(),
    }
    assert 0 < expected["eval_fact_precision"] < 1
    for settings in ({"per_device_eval_batch_size": 2}, {"packing": True}):
        figures = make_trainer(tmp_path, model, tokenizer, None, **settings).evaluate(rows)
        assert {name: figures[name] for name in expected} == pytest.approx(
            {n: v.item() for n, v in expected.items()}, rel=1e-4
        )
