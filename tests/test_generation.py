import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import DOCUMENTS, PROMPTS, ROOT, make_model, naive_generate
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria, TextIteratorStreamer, pipeline

from colmlm_hf import FactLogitsProcessor, FactStoppingCriteria, KnowledgeBase
from colmlm_hf.corpus.markup import visible_ids
from colmlm_hf.generation.engines import padded
from colmlm_hf.generation.methods.continuous import ContinuousQuery
from colmlm_hf.generation.rows import _begins_with

MIXED = 0.5  # a threshold at which the random model both hits and misses


def run(model, tokenizer, kb, prompts, side="left", **options):
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side=side)
    options = {"max_new_tokens": 16, "retrieval_threshold": MIXED, **options}
    out = model.generate(**inputs, knowledge_base=kb, return_dict_in_generate=True, **options)
    assert torch.equal(out.sequences[:, : inputs.input_ids.shape[1]].unique(dim=0), inputs.input_ids.unique(dim=0))
    return out


def summary(out, tokenizer):
    """By row: visible ids, the stream and the facts found, all without padding."""
    padding = tokenizer.pad_token_id, tokenizer.convert_tokens_to_ids("<FACT-q>")
    strip = lambda ids: [token for token in ids.tolist() if token not in padding]  # noqa: E731
    found = [[lookup.fact_id for lookup in lookups] for lookups in out.lookups]
    return list(zip(map(strip, out.sequences), map(strip, out.sequences_with_facts), found, strict=True))


@pytest.mark.parametrize(("force", "penalty"), [(False, 1.0), (True, 1.0), (False, 1.7)])
def test_cached_decoding_equals_a_naive_loop(model, tokenizer, kb, force, penalty):
    out = run(model, tokenizer, kb, PROMPTS, lookup="force" if force else "auto", repetition_penalty=penalty)
    expected = [naive_generate(model, tokenizer, kb, prompt, 16, MIXED, force, penalty) for prompt in PROMPTS]
    assert summary(out, tokenizer) == expected
    assert {lookup.hit for lookups in out.lookups for lookup in lookups} == {True, False}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("recipe", ["paper", "starter"])
def test_a_batch_equals_its_rows(tmp_path, side, recipe):
    model, tokenizer = make_model(recipe=recipe)
    kb = KnowledgeBase.create(tmp_path, model, tokenizer)
    kb.add_documents(DOCUMENTS)
    options = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "retrieval_threshold": 0.35}
    batch = run(model, tokenizer, kb, PROMPTS, side, **options)
    singles = [run(model, tokenizer, kb, [prompt], **options) for prompt in PROMPTS]
    assert summary(batch, tokenizer) == [summary(single, tokenizer)[0] for single in singles]
    assert {lookup.hit for lookups in batch.lookups for lookup in lookups} == {True, False}
    for lookups, single in zip(batch.lookups, singles, strict=True):
        assert [one.score for one in lookups] == pytest.approx([one.score for one in single.lookups[0]], abs=1e-4)
        assert [one.position for one in lookups] == [one.position for one in single.lookups[0]]


def test_padding_side_does_not_matter_with_lookups_off(model, tokenizer):
    left, right = (run(model, tokenizer, None, PROMPTS, side, retrieval_threshold=None) for side in ("left", "right"))
    assert summary(left, tokenizer) == summary(right, tokenizer)
    assert left.lookups == [[]] * len(PROMPTS)
    assert not set(left.sequences.flatten().tolist()) & set(model.config.control_ids)


def test_chunked_prefill_and_no_cache_change_nothing(model, tokenizer, kb, monkeypatch):
    expected = summary(run(model, tokenizer, kb, PROMPTS), tokenizer)
    assert summary(run(model, tokenizer, kb, PROMPTS, use_cache=False), tokenizer) == expected
    monkeypatch.setattr(padded, "_MAX_WIDTH", 3)
    assert summary(run(model, tokenizer, kb, PROMPTS), tokenizer) == expected


def test_no_token_is_read_twice(model, tokenizer, kb, monkeypatch):
    monkeypatch.setattr(ContinuousQuery, "draft", lambda *_: [])
    read = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    out = run(model, tokenizer, kb, PROMPTS[2:3], max_new_tokens=60)
    misses = sum(not lookup.hit for lookup in out.lookups[0])
    assert 0 < misses < len(out.lookups[0])
    assert sum(read) == out.sequences_with_facts.shape[1] - 1 + misses


def test_the_stream_with_its_blocks_is_a_prompt(model, tokenizer, kb):
    options = {"repetition_penalty": 1.5, "retrieval_threshold": -1, "lookup": "force"}
    whole = run(model, tokenizer, kb, PROMPTS[1:2], **options)
    stream = run(model, tokenizer, kb, PROMPTS[1:2], **options, max_new_tokens=6).sequences_with_facts
    rest = model.generate(stream, knowledge_base=kb, **{**options, "lookup": "auto"}, max_new_tokens=10)
    assert model.config.fact_token_id in stream
    assert visible_ids(rest[0].tolist(), model.config.control_ids) == whole.sequences[0].tolist()


@pytest.mark.parametrize("lookup", ["auto", "off"])
def test_a_batchs_streams_are_a_prompt_with_no_mask(model, tokenizer, kb, lookup):
    streams = run(model, tokenizer, kb, PROMPTS, "right", lookup=lookup, max_new_tokens=6).sequences_with_facts
    rest = model.generate(streams, knowledge_base=kb, lookup=lookup, retrieval_threshold=MIXED, max_new_tokens=10)
    assert torch.equal(rest[:, -10:], run(model, tokenizer, kb, PROMPTS, lookup=lookup).sequences[:, -10:])


def test_with_lookups_off_rows_say_why_they_stopped_and_beams_work(model, tokenizer):
    def third(input_ids, scores, **kwargs):
        return torch.tensor([False, False, True])

    prompts, options = ["7" * 508, "Hi", "It"], {"retrieval_threshold": None}
    out = run(model, tokenizer, None, prompts, stopping_criteria=[third], **options)
    assert out.stop_reasons == ["context", "criteria", "criteria"]
    assert [len(visible) for visible, _, _ in summary(out, tokenizer)] == [512, 18, len(tokenizer("It").input_ids) + 1]
    assert len(run(model, tokenizer, None, prompts[1:], num_beams=3, num_return_sequences=2, **options).lookups) == 4


def test_a_prompt_that_ends_in_fact_is_a_forced_lookup(model, tokenizer, kb):
    forced = run(model, tokenizer, kb, ["Hi"], lookup="force", retrieval_threshold=-1)
    typed = run(model, tokenizer, kb, ["Hi<FACT>"], retrieval_threshold=-1)
    assert torch.equal(forced.sequences_with_facts, typed.sequences_with_facts)
    assert forced.lookups[0][0].position == 0


def test_all_misses_equal_lookups_off(model, tokenizer, kb):
    missed = run(model, tokenizer, kb, PROMPTS, retrieval_threshold=2)
    assert torch.equal(missed.sequences, run(model, tokenizer, kb, PROMPTS, lookup="off").sequences)
    lookups = [lookup for row in missed.lookups for lookup in row]
    assert lookups and all(not one.hit and not one.used and one.value is None for one in lookups)


def test_sampling(model, tokenizer, kb):
    greedy = run(model, tokenizer, kb, PROMPTS)
    assert torch.equal(run(model, tokenizer, kb, PROMPTS, do_sample=True, top_k=1).sequences, greedy.sequences)
    samples = []
    for _ in range(2):
        torch.manual_seed(1)
        samples.append(run(model, tokenizer, kb, PROMPTS[:2], do_sample=True, temperature=2.0, num_return_sequences=3))
    assert torch.equal(samples[0].sequences, samples[1].sequences)
    assert len(samples[0].sequences.unique(dim=0)) == len(samples[0].lookups) == 6
    assert any(samples[0].lookups)
    assert not set(samples[0].sequences.flatten().tolist()) & set(model.config.control_ids)


def test_callers_processors_and_criteria_see_visible_text_only(model, tokenizer, kb):
    seen = []

    class Prefer(LogitsProcessor):
        def __call__(self, input_ids, scores):
            seen.append(input_ids[0].tolist())
            if input_ids.shape[1] == 4:
                scores[:, 77] = 1e9
            return scores

    class StopAtSeven(StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            seen.append(input_ids[0].tolist())
            return torch.tensor([input_ids.shape[1] == 7])

    options = {"logits_processor": [Prefer()], "stopping_criteria": [StopAtSeven()], "output_scores": True}
    out = run(model, tokenizer, kb, ["Hi"], lookup="force", retrieval_threshold=-1, output_logits=True, **options)
    ids = out.sequences[0].tolist()
    assert (len(ids), ids[4], out.stop_reasons) == (7, 77, ["criteria"])
    assert all(prefix == ids[: len(prefix)] for prefix in seen)
    assert [int(scores.argmax()) for scores in out.scores] == ids[2:]
    assert len(out.logits) == 5


def test_a_processor_that_always_wants_a_lookup_gets_one_per_token(model, tokenizer, kb):
    def only_fact(input_ids, scores):
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor([model.config.fact_token_id]), 0)

    out = run(model, tokenizer, kb, ["Hi"], logits_processor=[only_fact], max_new_tokens=5, do_sample=True)
    assert len(out.lookups[0]) == 5


def test_rows_end_separately_at_eos(model, tokenizer, kb):
    free = run(model, tokenizer, kb, PROMPTS).sequences[:, -16:].tolist()
    eos = free[0][3]
    out = run(model, tokenizer, kb, PROMPTS, eos_token_id=eos)
    for new, whole, reason in zip(out.sequences[:, -16:].tolist(), free, out.stop_reasons, strict=True):
        length = whole.index(eos) + 1 if eos in whole else 16
        assert new == whole[:length] + [tokenizer.pad_token_id] * (16 - length)
        assert reason == ("eos" if eos in whole else "criteria")


@pytest.mark.parametrize("lookup", ["force", "off"])
def test_stop_strings_need_no_tokenizer_and_ignore_blocks(model, tokenizer, kb, lookup):
    options = {"lookup": lookup, "retrieval_threshold": -1, "max_new_tokens": 30}
    free = run(model, tokenizer, kb, ["Hi"], **options)
    pieces = [tokenizer.decode([token]) for token in free.sequences[0, 2:]]
    stop = next(piece for piece in pieces[5:] if piece.strip().isalpha() and piece.isascii() and len(piece) > 2)
    values = [one.value for one in free.lookups[0] if one.value not in "".join(pieces)]
    out = run(model, tokenizer, str(kb.folder), ["Hi"], stop_strings=[stop, *values], **options)
    assert out.sequences.shape[1] - 2 == next(n for n in range(31) if stop in "".join(pieces[:n]))


def test_a_streamer_gets_the_visible_text(model, tokenizer, kb):
    streamer = TextIteratorStreamer(tokenizer, timeout=5)
    out = run(model, tokenizer, kb, ["Hi"], streamer=streamer, lookup="force", retrieval_threshold=-1)
    assert "".join(streamer) == tokenizer.decode(out.sequences[0])


def test_an_error_ends_the_streamers_reader(tokenizer, kb):
    other, _ = make_model(seed=1)
    streamer = TextIteratorStreamer(tokenizer, timeout=5)
    reader = threading.Thread(target=list, args=[streamer])
    reader.start()
    with pytest.raises(ValueError, match="made by another model"):
        run(other, tokenizer, kb, ["Hi"], streamer=streamer)
    reader.join(3)
    assert not reader.is_alive()


def test_the_pipeline_equals_generate(model, tokenizer, kb):
    options = {"knowledge_base": kb, "retrieval_threshold": MIXED, "max_new_tokens": 16, "do_sample": False}
    (result,) = pipeline("text-generation", model=model, tokenizer=tokenizer)(PROMPTS[2], **options)
    out = run(model, tokenizer, kb, PROMPTS[2:3])
    assert any(lookup.hit for lookup in out.lookups[0])
    assert result["generated_text"] == tokenizer.decode(out.sequences[0], skip_special_tokens=True)


def test_options_come_from_a_generation_config_too(model, tokenizer, kb):
    config = GenerationConfig(lookup="force", retrieval_threshold=-1, max_new_tokens=16)
    ids = tokenizer("Hi", return_tensors="pt").input_ids
    expected = run(model, tokenizer, kb, ["Hi"], lookup="force", retrieval_threshold=-1).sequences
    assert torch.equal(model.generate(ids, config, knowledge_base=kb), expected)


@pytest.mark.parametrize(("threshold", "hit"), [(-1.0, True), (2.0, False)])
def test_the_loop_in_the_docs_equals_generate(model, tokenizer, kb, threshold, hit):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/generation.md").read_text(encoding="utf-8"), re.DOTALL)
    (code,) = [block for block in blocks if "FactStoppingCriteria" in block]
    model.config.retrieval_threshold = threshold
    names = {"model": model, "tokenizer": tokenizer, "kb": kb}
    exec(code, names)
    out = run(model, tokenizer, kb, ["Tessa Orlan was born in"], max_new_tokens=20, retrieval_threshold=None)
    assert torch.equal(names["ids"], out.sequences_with_facts)
    assert {lookup.hit for lookup in out.lookups[0]} == {hit}


def test_the_processor_and_the_criteria(model):
    fact, fact_end, _ = control = model.config.control_ids
    ids, scores = torch.tensor([[1, 2], [1, fact_end], [1, 3]]), torch.zeros(3, fact + 3)
    processor = FactLogitsProcessor(model.config)
    processor.ban(ids, torch.tensor([False, False, True]))
    assert processor(ids, scores)[:, list(control)].isfinite().tolist() == [[True, False, False], *[[False] * 3] * 2]
    assert processor(torch.ones(3, 3, dtype=torch.long), scores)[:, fact].isfinite().all()
    assert FactStoppingCriteria(model.config)(torch.tensor([[fact, 1], [1, fact]]), None).tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "Beam search"),
        ({"assistant_model": object()}, "Assisted decoding"),
        ({"prompt_lookup_num_tokens": 3}, "Assisted decoding"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"output_attentions": True}, "output_attentions"),
        ({"lookup": "sometimes"}, "auto, force, off"),
        ({"retrieval_threshold": float("nan")}, "retrieval_threshold"),
        ({"no_such_option": 1}, "no_such_option"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(model, tokenizer, kb, options, message):
    with pytest.raises(ValueError, match=message):
        run(model, tokenizer, kb, ["Hi"], **options)


def test_forcing_needs_a_base(model, tokenizer):
    with pytest.raises(ValueError, match="Pass a knowledge base"):
        run(model, tokenizer, None, ["Hi"], lookup="force")


@pytest.mark.parametrize("lookup", ["auto", "off"])
def test_a_prompt_longer_than_the_context_is_refused(model, kb, lookup):
    with pytest.raises(ValueError, match=r"600 tokens.*context of 512\. Shorten"):
        model.generate(torch.ones(1, 600, dtype=torch.long), knowledge_base=kb, lookup=lookup, max_new_tokens=1)


@pytest.mark.parametrize("length", [500, 505, 510, 511])
def test_a_row_that_fills_the_context_stops_and_says_why(model, tokenizer, kb, warnings_logged, length):
    options = {"lookup": "force", "retrieval_threshold": -1}
    out = run(model, tokenizer, kb, ["7" * length, "Hi"], **options)
    assert out.stop_reasons == ["context", "criteria"]
    assert out.sequences_with_facts.shape[1] <= 512
    assert summary(out, tokenizer)[1] == summary(run(model, tokenizer, kb, ["Hi"], **options), tokenizer)[0]
    assert "Rows [0] stopped early" in warnings_logged[0]


@pytest.mark.parametrize(
    ("text", "value", "used"),
    [
        (" 1988.", "1988", True),
        (' the "Salt\nand cinder"', "Salt and Cinder", True),
        (" 1988.", "19", False),
        (" 412,000 people", "412", False),
        (" 3.5 metres", "5 metres", False),
        (" -5 °C", "5 °C", False),
        (" Renée", "Ren", False),
        (" Marrow", "Marrowgate", False),
        (" somewhere else, and much later in 1988", "1988", False),
        ("東京で", "東京", True),
    ],
)
def test_a_value_is_used_only_if_the_text_takes_it_up(text, value, used):
    assert _begins_with(text, value) == used


def test_one_model_and_one_base_serve_several_threads(model, tokenizer, kb):
    def job(prompt):
        return summary(run(model, tokenizer, kb.folder, [prompt]), tokenizer), model.ask(prompt, kb).lookups[0].hit

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, PROMPTS * 2)) == [job(prompt) for prompt in PROMPTS] * 2


@pytest.mark.gpu
def test_a_gpu_gives_the_same_tokens(model, tokenizer, kb):
    expected = summary(run(model, tokenizer, kb, PROMPTS), tokenizer)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True).to("cuda")
    options = {"max_new_tokens": 16, "retrieval_threshold": MIXED, "return_dict_in_generate": True}
    assert summary(model.cuda().generate(**inputs, knowledge_base=kb, **options), tokenizer) == expected
