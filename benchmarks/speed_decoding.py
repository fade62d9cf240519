"""Greedy decoding with lookups against its peers. Only visible tokens count, and the prompt's time is included."""

import json
import random
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import peers
import torch
from measuring import in_turns, seconds
from transformers import AutoModelForCausalLM, CompileConfig

from colmlm_hf import CoLMLMForCausalLM, FactLogitsProcessor, FactStoppingCriteria, KnowledgeBase
from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.markup import text_ids
from colmlm_hf.modeling.devices import choose_dtype
from colmlm_hf.modeling.lookups import method_of, prepare

TOKENS, BATCH, CONTEXT = 128, 16, 2000
_LEAST_LOOKUPS, _SINGLES, _SITES = 4, 3, 12


def generate(model: Any, tokenizer: Any, prompts: Sequence[str], tokens: int = TOKENS, **options: Any) -> Any:
    inputs = tokenizer(list(prompts), padding=True, padding_side="left", return_tensors="pt").to(model.device)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": tokenizer.pad_token_id}
    output = model.generate(**inputs, **lengths, **options, do_sample=False, return_dict_in_generate=True)
    if output.sequences.shape[1] != inputs["input_ids"].shape[1] + tokens:
        raise RuntimeError("The text ended early, so its time would not compare.")
    return output


def stock(prompts: Sequence[str]) -> tuple[str, Callable[[Sequence[str]], Any]]:
    """The plain backbone, in the dtype that is fastest here for so many prompts."""
    trials = {dtype: partial(generate, *peers.backbone(dtype), tokens=8) for dtype in ("float32", "bfloat16")}
    times = in_turns(trials, [prompts] * 2)
    dtype = min(times, key=lambda name: times[name][1])
    return dtype, partial(generate, *peers.backbone(dtype))


def restarting(model: Any, tokenizer: Any, base: Any, prompts: Sequence[str]) -> None:
    """Calls stock `generate` again after each lookup. The query costs it one step, over the cache that it got back."""
    guard, at_fact = FactLogitsProcessor(model.config), FactStoppingCriteria(model.config)
    method, ids, left = (
        method_of(*prepare(model, base, None)),
        tokenizer(prompts, return_tensors="pt").input_ids,
        TOKENS,
    )
    visible = ids[0].tolist()
    while left:
        options = {"min_new_tokens": left, "max_new_tokens": left, "return_dict_in_generate": True}
        output = model.generate(ids, logits_processor=[guard], stopping_criteria=[at_fact], do_sample=False, **options)
        new, ids = output.sequences[0, ids.shape[1] : -1].tolist(), output.sequences
        if not at_fact(ids).item():
            return
        visible, left = visible + new, left - len(new)
        state = model.model(ids[:, -1:], cache=output.cache).last_hidden_state[:, -1]
        [(_, splice)] = method.retrieve(state, [visible])
        ids = torch.cat([ids, torch.tensor([splice])], 1) if splice else ids[:, :-1]
        guard.ban(ids)


def llama_bench(program: str, gguf: Path) -> float:
    """Its tokens a second, with no prompt and no sampling."""
    flags = {"-m": gguf, "-p": 0, "-n": TOKENS, "-r": 1, "-t": torch.get_num_threads(), "-o": "json"}
    command = [program, *(str(part) for pair in flags.items() for part in pair)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]


def _lookups(rows: Sequence[list[Any]]) -> dict[str, float]:
    return {"lookups": mean(map(len, rows)), "hits": mean(sum(one.hit for one in row) for row in rows)}


def decoding(
    model: Any, tokenizer: Any, base: Any, starts: list[str], native: Any, bench: Callable[[], float] | None
) -> dict[str, Any]:
    """The prompts are the first of the shuffled sentence starts after which the model makes enough lookups."""
    ours, drawn = partial(generate, model, tokenizer, knowledge_base=base), random.Random(0).sample(starts, len(starts))
    found: dict[str, list[Any]] = {}
    for first in range(0, len(drawn), BATCH + 4):
        batch = drawn[first : first + BATCH + 4]
        found |= {one: own for one, own in zip(batch, ours(batch).lookups, strict=True) if len(own) >= _LEAST_LOOKUPS}
        if len(found) >= BATCH:
            break
    prompts, lookups = list(found)[:BATCH], list(found.values())[:BATCH]

    dtype, plain = stock(prompts[:1])
    systems: dict[str, Callable[[Any], Any]] = {
        "ours": ours,
        "stock": plain,
        "restarting": partial(restarting, model, tokenizer, base),
    }
    benched, native_lookups = [], []
    if native is not None:
        systems["llama.cpp"] = lambda one: native_lookups.extend(
            generate(native, tokenizer, one, knowledge_base=base).lookups
        )
        native.ask("Ready?", base)
    if bench:
        systems["llama-bench"] = lambda _: benched.append(bench())
    times = in_turns(systems, [[prompt] for prompt in prompts[:_SINGLES]])
    speed = {name: TOKENS / mean(own) for name, own in times.items()} | (
        {"llama-bench": mean(benched)} if bench else {}
    )
    single = {"stock_dtype": dtype, **_lookups(lookups[:_SINGLES]), "tokens_a_second": speed}
    single |= {"llama.cpp": _lookups(native_lookups)} if native_lookups else {}
    for one, other in ("ours", "stock"), ("ours", "restarting"), ("llama.cpp", "stock"), ("llama.cpp", "llama-bench"):
        single |= {f"{one}_over_{other}": speed[one] / speed[other]} if {one, other} <= speed.keys() else {}

    dtype, plain = stock(prompts)
    times = in_turns({"ours": ours, "stock": plain}, [prompts] * 2)
    speed = {name: len(prompts) * TOKENS / mean(own) for name, own in times.items()}
    batched = {"stock_dtype": dtype, **_lookups(lookups), "tokens_a_second": speed}
    return {"batch_1": single, f"batch_{len(prompts)}": batched | {"ours_over_stock": speed["ours"] / speed["stock"]}}


def long_lookup(model: Any, tokenizer: Any, base: Any, text: str, starts: list[str]) -> dict[str, Any]:
    """A hit's query, search, and splice with its draft, against plain steps of ours and of the backbone."""
    method, fact = method_of(*prepare(model, base, -1)), model.config.fact_token_id
    context, times = text_ids(tokenizer, text)[:CONTEXT], defaultdict(list)
    plain = peers.backbone()[0].to(model.device)
    cache = plain.model(torch.tensor([context], device=model.device), use_cache=True).cache
    with closing(model._engine(1)) as engine:

        def read(stream: list[int], count: int = 1) -> None:
            engine.outcomes({0: stream}, {0: count})[0][0].cpu()

        def look_up(stream: list[int]) -> None:
            (state,) = engine.outcomes({0: [*stream, fact]}, {0: 1}, asking=[0])[0]
            [(_, splice)] = method.retrieve(state[None], [stream])
            read([*stream, fact, *splice, *method.draft(splice)], len(splice))

        def stock_step(stream: list[int]) -> None:
            plain(torch.tensor([stream[-1:]], device=model.device), cache=cache).logits.cpu()

        for start in random.Random(0).sample(starts, _SITES):
            stream = context + text_ids(tokenizer, f"\n{start}")
            read(stream[:-1])
            for name, work in {"step": read, "lookup": look_up, "stock_step": stock_step}.items():
                times[name].append(seconds(work, stream))
            engine.roll_back(0, engine._lengths[0] - len(context))
    ms = {name: 1000 * median(own) for name, own in times.items()}
    return {"ms": ms, "in_our_steps": ms["lookup"] / ms["step"], "in_stock_steps": ms["lookup"] / ms["stock_step"]}


def compiled(tokenizer: Any, architecture: str, device: str, documents: Sequence[Document]) -> dict[str, Any]:
    """A preset with random weights, which is made to look up before every 32nd token."""
    model, tokenizer = CoLMLMForCausalLM.from_architecture(architecture, tokenizer)
    model.eval().to(device, choose_dtype("auto", torch.device(device)))
    plain = AutoModelForCausalLM.from_config(model.config.text_config).eval().to(device, model.dtype)
    prompts, fact = ["The bridge over the old harbour was opened in"], model.config.fact_token_id

    def regularly(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, fact] += 1e4 if ids.shape[1] % 32 == 0 else -1e4
        return scores

    with tempfile.TemporaryDirectory() as folder:
        base = KnowledgeBase.create(folder, model, tokenizer)
        base.add_documents(documents, spans="rules")
        options = {"knowledge_base": base, "retrieval_threshold": -1, "logits_processor": [regularly]}
        systems = {
            "compiled": partial(generate, model, tokenizer, **options, compile_config=CompileConfig()),
            "ours": partial(generate, model, tokenizer, **options),
            "stock": partial(generate, plain, tokenizer),
        }
        speed = {name: TOKENS / median(own[2:]) for name, own in in_turns(systems, [prompts] * 5).items()}
    stream, queries = text_ids(tokenizer, prompts[0]), []
    with closing(model._engine(1, CompileConfig())) as engine:
        for _ in range(2 * _SITES):
            stream.append(fact)
            queries.append(seconds(lambda: engine.outcomes({0: stream}, {0: 1}, asking=[0])[0][0].cpu()))
    figures = {"tokens_a_second": speed, "compiled_over_stock": speed["compiled"] / speed["stock"]}
    return figures | {"query_ms": 1000 * median(queries)}
