"""The question generator: python benchmarks/questions.py CORPUS.jsonl [--measure quality|speed]

Quality is measured on the corpus's own spans; speed, on its documents joined into ones of 500 tokens or more.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from measuring import hardware
from reader import load_reader

from colmlm_hf import QuestionGenerator
from colmlm_hf.annotation.branching import decode
from colmlm_hf.annotation.leaks import plain_words
from colmlm_hf.annotation.marking import Marked
from colmlm_hf.corpus.documents import Document, Fact
from colmlm_hf.corpus.markup import text_ids
from colmlm_hf.indexing.readers import read_documents

_BATCH, _LONG_TOKENS = 32, 500


@torch.inference_mode()
def uncached(model: Any, windows: Sequence[Marked], max_new_tokens: int, stops: set[int]) -> list[list[list[int]]]:
    """Stock `generate` on a batch of each window's prompts. Every row reads the document for itself."""
    replies = []
    for window in windows:
        rows = [window.ids + prompt for prompt in window.prompts]
        width = max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device)
        options = {"max_new_tokens": max_new_tokens, "eos_token_id": sorted(stops), "pad_token_id": min(stops)}
        new = model.generate(ids, attention_mask=mask, do_sample=False, repetition_penalty=1.0, **options)[:, width:]
        replies.append(
            [row[: next((at + 1 for at, one in enumerate(row) if one in stops), None)] for row in new.tolist()]
        )
    return replies


def recovered(documents: Sequence[Document]) -> int:
    """How many questions the reader answers with their span, apart from case, punctuation and articles."""
    read = load_reader()

    def words(text: str) -> list[str]:
        return [word for word in plain_words(text).split() if word not in ("a", "an", "the")]

    return sum(
        words(read(fact.question or "", one.text)) == words(one.text[fact.start : fact.end])
        for one in documents
        for fact in one.facts or ()
    )


def quality(generator: QuestionGenerator, documents: list[Document]) -> dict[str, Any]:
    bare = [replace(one, facts=tuple(Fact(fact.start, fact.end) for fact in one.facts or ())) for one in documents]
    generator._parts(None)
    start = time.perf_counter()
    outcomes = [
        one for first in range(0, len(bare), _BATCH) for one in generator.annotate(bare[first : first + _BATCH])
    ]
    seconds = time.perf_counter() - start
    total, drops = sum(len(one.facts or ()) for one in documents), sum((one.drops for one in outcomes), Counter[str]())
    ours, theirs = recovered([outcome.document for outcome in outcomes]), recovered(documents)
    return {
        "spans": total,
        "sound": round(1 - drops.total() / total, 3),
        "drops": drops,
        "recovered": round(ours / total, 3),  # a dropped question counts as not recovered
        "recovered_from_own": round(theirs / total, 3),
        "ratio": round(ours / theirs, 3),
        "questions_a_second": round(total / seconds, 1),
    }


def _joined(documents: list[Document], tokenizer: Any) -> list[Document]:
    long, text, facts = [], "", list[Fact]()
    for document in documents:
        facts += [Fact(fact.start + len(text), fact.end + len(text)) for fact in document.facts or ()]
        text += f"{document.text}\n\n"
        if len(text_ids(tokenizer, text)) >= _LONG_TOKENS:
            long.append(Document("", "", text, tuple(facts)))
            text, facts = "", []
    return long


def speed(generator: QuestionGenerator, documents: list[Document], count: int) -> dict[str, Any]:
    (model, tokenizer), stops = generator._parts(None), generator._stops(None)
    long = _joined(documents, tokenizer)[:count]
    seconds, same = Counter[str](), []
    for own in generator._windows(long, None)[1]:  # by turns, so that a drift of the machine's speed slows both alike
        start = time.perf_counter()
        ours = decode(model, own, generator.max_new_tokens, lambda reply: reply[-1] in stops)
        middle = time.perf_counter()
        theirs = uncached(model, own, generator.max_new_tokens, stops)
        seconds.update({"cached": middle - start, "uncached": time.perf_counter() - middle})
        same += [a == b for pair in zip(ours, theirs, strict=True) for a, b in zip(*pair, strict=True)]
    return {
        "documents": len(long),
        "mean_tokens": round(mean(len(text_ids(tokenizer, one.text)) for one in long)),
        "questions": len(same),
        "same_tokens": sum(same),
        **{f"{name}_seconds": round(value, 1) for name, value in seconds.items()},
        "speedup": round(seconds["uncached"] / seconds["cached"], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--measure", nargs="+", choices=["quality", "speed"], default=["quality", "speed"])
    parser.add_argument("--long-documents", type=int, default=5)
    arguments = parser.parse_args()
    generator, documents = QuestionGenerator(arguments.model), read_documents([arguments.corpus])
    for name in arguments.measure:
        figures = (
            quality(generator, documents)
            if name == "quality"
            else speed(generator, documents, arguments.long_documents)
        )
        print(json.dumps({"measure": name, **figures, "hardware": hardware()}), flush=True)


if __name__ == "__main__":
    main()
