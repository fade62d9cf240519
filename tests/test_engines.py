"""Every way of running the model gives the tokens of the naive loop, and reading ahead saves passes."""

import pytest
import torch
from helpers import DOCUMENTS, PROMPTS, make_model, naive_generate
from hypothesis import given
from hypothesis import strategies as st
from test_generation import MIXED, run, summary
from transformers import CompileConfig

from colmlm_hf import KnowledgeBase
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation import products
from colmlm_hf.generation.engines import compiled
from colmlm_hf.generation.engines.flat import FlatEngine, torch_engine
from colmlm_hf.generation.engines.halved import HalvedEngine
from colmlm_hf.generation.engines.padded import PaddedEngine
from colmlm_hf.generation.methods.continuous import ContinuousQuery
from colmlm_hf.modeling.adapters import add_lora

MODEL = make_model()[0]
TRACED = CompileConfig(backend="aot_eager", mode=None, fullgraph=True)


def passes_of(model):
    passes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    return passes


@pytest.mark.parametrize("engine", [FlatEngine, PaddedEngine])
@given(
    st.lists(
        st.dictionaries(st.integers(0, 3), st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1), max_size=6
    )
)
def test_rows_move_and_roll_back_alone(engine, moves):
    engine, streams, generator = engine(MODEL, 4), [[] for _ in range(4)], torch.Generator().manual_seed(0)
    with torch.no_grad():
        for move in moves:
            for row, (back, on) in move.items():
                engine.roll_back(row, back := min(back, len(streams[row])))
                streams[row][len(streams[row]) - back :] = torch.randint(200, (on,), generator=generator).tolist()
            counts = {row: on for row, (_, on) in move.items()}
            for row, found in engine.outcomes({row: streams[row] for row in move}, counts, asking=[2]).items():
                whole = MODEL(torch.tensor([streams[row]]))
                expected = (whole.last_hidden_state if row == 2 else whole.logits)[0, -counts[row] :]
                torch.testing.assert_close(torch.stack(found), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("tokens", "rows"), [(1, 7), (5, 8), (5, 2), (40, 9), (200, 8)])
def test_a_shared_out_product_is_the_product(monkeypatch, tokens, rows):
    monkeypatch.setattr(products, "_leaves_threads_idle", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    inputs, weight = torch.randn(tokens, 6), torch.randn(rows, 6)
    torch.testing.assert_close(products.product(inputs, weight), inputs @ weight.T)


@pytest.mark.skipif(not products.can_halve(), reason="needs x86 with AVX2")
def test_halved_weights_round_and_follow_training(model):
    def logits():
        return model._engine(1).outcomes({0: [5, 6, 7]}, {0: 1})[0][0]

    with torch.no_grad():
        exact, model._may_round = logits(), True
        assert 0 < (logits() - exact).abs().max() < 0.02
        model.half().float()
        model.model.layers[0].mlp.up_proj.weight.neg_()
        torch.testing.assert_close(logits(), model(torch.tensor([[5, 6, 7]])).logits[0, -1], atol=1e-4, rtol=0)


@pytest.mark.skipif(not products.can_halve(), reason="needs x86 with AVX2")
@pytest.mark.parametrize("length", [3, 40])
def test_a_bfloat16_model_takes_the_halved_weights_for_few_tokens(model, length):
    def logits():
        return model._engine(1).outcomes({0: list(range(length))}, {0: length})[0][-1]

    with torch.no_grad():
        model.bfloat16()
        own, model._may_round = logits(), True
        halved = logits()
    assert isinstance(model._engine(1), HalvedEngine) and halved.dtype == torch.float32
    torch.testing.assert_close(halved, own, atol=0.3 if length == 3 else 0, rtol=0)


def test_hooks_adapters_and_biases_keep_transformers_own_pass(model, tokenizer, kb):
    model(torch.tensor([[1]]), output_hidden_states=True)
    assert not torch_engine(model, 1).pads
    expected, calls = summary(run(model, tokenizer, kb, PROMPTS), tokenizer), []
    hook = model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert summary(run(model, tokenizer, kb, PROMPTS), tokenizer) == expected and calls
    hook.remove()
    assert torch_engine(add_lora(model, 2, 4, ["q_proj"]).get_base_model(), 1).pads
    assert torch_engine(make_model(attention_bias=True)[0], 1).pads


@pytest.mark.parametrize("right", [0, 2, 9])
def test_a_draft_saves_a_pass_for_each_right_token_and_changes_nothing(model, tokenizer, kb, monkeypatch, right):
    options = {"lookup": "force", "retrieval_threshold": -1, "suppress_tokens": [model.config.fact_token_id]}
    expected = run(model, tokenizer, kb, ["Hi"], **options).sequences
    following = expected[0, -16:].tolist()
    monkeypatch.setattr(ContinuousQuery, "draft", lambda *_: [*following[:right], following[right] + 1, 5])
    passes = passes_of(model)
    assert torch.equal(run(model, tokenizer, kb, ["Hi"], **options).sequences, expected)
    assert len(passes) == 3 + 15 - right  # the prompt, the query, the splice, and all tokens but the last


def test_a_batchs_rows_share_the_passes_of_each_others_lookups(model, tokenizer, kb):
    run(model, tokenizer, kb, ["Hi"])  # checks the model against the base
    passes = passes_of(model)
    out = run(model, tokenizer, kb, PROMPTS * 2, max_new_tokens=40)
    steps = {(lookup.position, row % 5) for row, own in enumerate(out.lookups) for lookup in own}
    assert len(steps) > 20 and len(passes) < 40 + len(steps)
    assert summary(out, tokenizer)[:5] == [naive_generate(model, tokenizer, kb, one, 40, MIXED) for one in PROMPTS]


@pytest.mark.parametrize("prompt", ["<FACT>", "Hi<FACT><FACT>"])
def test_a_stream_may_end_in_fact(model, tokenizer, kb, prompt):
    assert run(model, tokenizer, kb, [prompt]).stop_reasons == ["criteria"]


def test_compiled_decoding_is_the_same_and_compiles_once_for_each_width(model, tokenizer, kb, monkeypatch):
    torch.compiler.reset()
    expected = summary(run(model, tokenizer, kb, PROMPTS), tokenizer)
    monkeypatch.setattr(compiled, "_MOST_GRAPHS", len(compiled._WIDTHS))  # a further one would be an error
    for _ in range(2):
        assert summary(run(model, tokenizer, kb, PROMPTS, compile_config=TRACED), tokenizer) == expected
    model.model.norm.register_forward_hook(lambda *_: None)
    assert (
        summary(run(model, tokenizer, kb, PROMPTS, compile_config=TRACED, disable_compile=True), tokenizer) == expected
    )
    with pytest.raises(CoLMLMError, match="compile_config needs a Llama"):
        run(model, tokenizer, kb, PROMPTS, compile_config=TRACED)


@pytest.mark.gpu
def test_cuda_graphs_change_nothing(tmp_path):
    model, tokenizer = make_model()
    kb = KnowledgeBase.create(tmp_path, model.cuda(), tokenizer)
    kb.add_documents(DOCUMENTS)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True).to("cuda")
    options = {**inputs, "knowledge_base": kb, "retrieval_threshold": MIXED, "max_new_tokens": 16}
    for _ in range(3):
        assert torch.equal(model.generate(**options, compile_config=CompileConfig()), model.generate(**options))
