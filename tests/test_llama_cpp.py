"""The llama.cpp engine against the torch one. Needs the `llama` extra."""

import pytest
import torch
from helpers import DOCUMENTS, PROMPTS, make_model, with_random_ranker
from method_helpers import ROWS, STARTS, save_text_encoder
from test_generation import run, summary
from training_helpers import make_trainer

from colmlm_hf import CoLMLMForCausalLM, FactLogitsProcessor, KnowledgeBase, load_gguf
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.native import engine
from colmlm_hf.native.folder import save_gguf

pytestmark = pytest.mark.slow
WIDE = {"hidden_size": 128, "initializer_range": 0.08}


def exported(folder, recipe="paper", quantized=False, **shape):
    model, tokenizer = make_model(recipe=recipe, **WIDE, **shape)
    if model.ranker is not None:
        with_random_ranker(model)
    kb = KnowledgeBase.create(folder / "kb", model, tokenizer)
    kb.add_documents(DOCUMENTS)
    save_gguf(model, tokenizer, folder / "gguf", quantized)
    return model, load_gguf(folder / "gguf")[0], tokenizer, kb


@pytest.mark.parametrize("lookup", ["auto", "force", "off"])
def test_unquantized_it_gives_torchs_tokens_lookups_and_misses(tmp_path, lookup):
    model, native, tokenizer, kb = exported(tmp_path)
    options = {"lookup": lookup, "retrieval_threshold": None if lookup == "off" else 0.4}
    ours, theirs = (run(one, tokenizer, kb, PROMPTS, **options) for one in (native, model))
    assert summary(ours, tokenizer) == summary(theirs, tokenizer)
    assert {one.hit for own in ours.lookups for one in own} == (set() if lookup == "off" else {True, False})


@pytest.mark.parametrize("tied", [False, True])
def test_eight_bit_queries_find_torchs_keys(tmp_path, tied):
    model, native, _, kb = exported(tmp_path, "starter", quantized=True, tie_word_embeddings=tied)
    for ours, theirs in zip(*(one.ask(PROMPTS * 4, kb, -1) for one in (native, model)), strict=True):
        assert ours.answer == theirs.answer
        assert ours.lookups[0].score == pytest.approx(theirs.lookups[0].score, abs=0.02)


@pytest.mark.parametrize("method", ["colmlm", "asker"])
def test_a_projection_and_written_queries_work_as_in_torch(tmp_path, method):
    model, tokenizer = make_model(**WIDE)
    own = {"text_encoder": save_text_encoder(tmp_path / "encoder")} if method == "asker" else {"key_dimension": 16}
    make_trainer(tmp_path, model, tokenizer, ROWS, method=method, max_steps=60, learning_rate=3e-3, **own).train()
    kb = KnowledgeBase.create(tmp_path / "kb", model.eval(), tokenizer)
    kb.add_documents(ROWS)
    save_gguf(model, tokenizer, tmp_path / "gguf", quantized=False)
    ours, theirs = (run(one, tokenizer, kb, STARTS[:3]) for one in (load_gguf(tmp_path / "gguf")[0], model))
    assert summary(ours, tokenizer) == summary(theirs, tokenizer)
    assert ours.lookups[0][0].hit


def test_the_context_grows_without_reading_a_token_again(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_LEAST_CAPACITY", 256)
    model, native, _, _ = exported(tmp_path)
    decode, read = engine.LlamaCppEngine._decode, []
    monkeypatch.setattr(
        engine.LlamaCppEngine, "_decode", lambda self, new, *more: decode(self, read.extend(new) or new, *more)
    )
    streams, running = torch.randint(200, (3, 400), generator=torch.Generator().manual_seed(0)), native._engine(3)
    for length in (50, 400):
        found = running.outcomes(dict(enumerate(streams[:, :length].tolist())), {0: 1, 1: 1, 2: 1}, asking=[1])
    whole = model(streams)
    torch.testing.assert_close(found[0][0], whole.logits[0, -1], atol=0.03, rtol=0)
    torch.testing.assert_close(found[1][0], whole.last_hidden_state[1, -1], atol=0.03, rtol=0)
    assert len(read) == streams.numel()


def test_what_it_cannot_do_is_refused(tmp_path):
    _, native, tokenizer, kb = exported(tmp_path)
    for attempt, message in [
        (lambda: native(torch.tensor([[1]])), "only generates and answers"),
        (lambda: native.save_pretrained(tmp_path / "again"), "only generates and answers"),
        (lambda: KnowledgeBase.create(tmp_path / "new", native, tokenizer), "cannot make keys"),
        (lambda: run(native, tokenizer, None, ["Hi"], num_beams=2), "does not work on llama.cpp"),
        (lambda: run(native, tokenizer, kb, ["Hi"] * 257), "up to 256 rows"),
        (lambda: CoLMLMForCausalLM.from_pretrained(tmp_path / "gguf"), "load_gguf"),
        (
            lambda: run(native, tokenizer, None, ["Hi"], logits_processor=[FactLogitsProcessor(native.config)]),
            "of your own",
        ),
        (lambda: load_gguf(tmp_path), "export --gguf"),
        (lambda: save_gguf(*make_model(attention_bias=True), tmp_path / "biased"), "no biases"),
    ]:
        with pytest.raises(CoLMLMError, match=message):
            attempt()
    (path := tmp_path / "gguf/model.gguf").rename(tmp_path / "whole")
    path.write_bytes((tmp_path / "whole").read_bytes()[:9000])
    with pytest.raises(CoLMLMError, match="cannot read"):
        load_gguf(path.parent)


def test_the_commands(colmlm, tmp_path):
    model, _, _, kb = exported(tmp_path)
    model.save_pretrained(source := tmp_path / "model")
    out = tmp_path / "out"
    assert colmlm("export", out, "--model", source, "--gguf").status == 0
    ask = "ask", "Who designed it?", "--kb", kb.folder, "--retrieval-threshold", -1, "--json"
    ways = [("--model", source), ("--model", source, "--engine", "llama.cpp"), ("--model", out)]
    assert len({colmlm(*ask, *way).rows[0]["answer"] for way in ways}) == 1
    (row,) = colmlm("generate", "Hi", "--kb", kb.folder, "--model", out, "--lookup", "force", "--json").rows
    assert row["text"] and row["lookups"]
    assert "--dtype does not apply" in colmlm(*ask, "--model", out, "--dtype", "float32").err
    assert "only llama.cpp runs" in colmlm(*ask, "--model", out, "--engine", "torch").err
