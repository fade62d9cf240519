"""Padding and training speed at 4,096 tokens against the stock Trainer, and the memory of InfoNCE on a large batch.

python benchmarks/packing.py CORPUS [--architecture NAME] [--steps N]

CORPUS is annotated. It is measured as it is, and joined into long documents, where skipping the attention between
documents saves least. The systems take turns on the same rows, one row and its questions in a step.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from measuring import hardware, peak_gb
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from colmlm_hf import CoLMLMForCausalLM, CoLMLMTrainer, CoLMLMTrainingArguments
from colmlm_hf.corpus.documents import Document
from colmlm_hf.indexing.readers import read_documents
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.training.corpora import MappedCorpus
from colmlm_hf.training.feed import Feed
from colmlm_hf.training.mixture import Mixture
from colmlm_hf.training.objective import contrastive_terms
from colmlm_hf.training.pieces import PieceEncoder

LENGTH = 4096
PAIRS, WIDTH = 32_768, 960  # the 360M model's
MOST_JOINED = 60
ON_GPU = torch.cuda.is_available()
COMMON = {"use_cpu": not ON_GPU, "bf16": ON_GPU, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}


def loss_memory(folder: str) -> dict[str, float]:
    """Linux only: it resets the process's high-water mark. The gradients that the loss returns are counted."""
    states = {"keys": torch.randn(PAIRS, WIDTH), "queries": torch.randn(PAIRS, WIDTH)}
    args = CoLMLMTrainingArguments(folder, mask_same_questions=True, **COMMON)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = peak_gb(), time.perf_counter()
    contrastive_terms([states], [{"questions": torch.arange(PAIRS)}], args, KeyRecipe())
    return {"pairs": PAIRS, "extra_gb": round(peak_gb() - before, 2), "seconds": round(time.perf_counter() - start, 1)}


def joined(documents: list[Document]) -> list[Document]:
    rng, rest, long = random.Random(0), iter(documents), []
    while parts := list(islice(rest, rng.randint(1, MOST_JOINED))):
        text, facts = "", []
        for part in parts:
            facts += [replace(one, start=one.start + len(text), end=one.end + len(text)) for one in part.facts or ()]
            text += part.text + "\n\n"
        long.append(Document(parts[0].id, parts[0].title, text, tuple(facts)))
    return long


class Clock(TrainerCallback):
    """Times the steps after the first, which also makes the optimizer's state."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def seconds(trainer: Any) -> float:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock := Clock())
    trainer.train()
    return clock.ends[-1] - clock.ends[0]


def stock_rows(batches: list[dict[str, Any]], isolated: bool) -> list[dict[str, Any]]:
    """Each batch as its row of documents and a row of its questions, with no padding."""
    rows = []
    for batch in batches:
        starts = (batch["position_ids"][0] == 0).nonzero()[:, 0]
        names = ["input_ids", "labels", *["position_ids"] * isolated]
        cut = int(starts[batch["pieces"]])
        rows += [{name: batch[name][0, part] for name in names} for part in (slice(cut), slice(cut, None))]
    return rows


def measure(documents: list[Document], architecture: str, steps: int, folder: str) -> dict[str, Any]:
    model, tokenizer = CoLMLMForCausalLM.from_architecture(architecture, max_position_embeddings=LENGTH)
    settings = {**COMMON, "max_steps": steps + 1, "per_device_train_batch_size": 1}
    args = CoLMLMTrainingArguments(folder, packing=True, max_length=LENGTH, gradient_caching=False, **settings)
    corpus = MappedCorpus([documents], PieceEncoder(tokenizer, model.config, args))
    corpus.prepare()
    feed, sums = Feed(Mixture([corpus]), args), Counter[str]()
    everything = list(islice(feed, len(feed)))
    for batch in everything:
        sums.update(read=batch["input_ids"].numel(), attended=sum(count * width for count, width in batch["shapes"]))
    real = corpus.size.tokens + corpus.size.question_tokens
    results: dict[str, Any] = {
        "rows": len(everything),
        "tokens_in_a_piece": round(corpus.size.tokens / corpus.size.pieces),
        "rows_unfilled": round(1 - corpus.size.tokens / (len(everything) * LENGTH), 4),
        "padding_read": round(1 - real / sums["read"], 4),
        "padding_within_attention": round(1 - real / sums["attended"], 4),
    }

    batches = everything[: steps + 1]
    tokens = sum(batch["input_ids"].numel() for batch in batches[1:])
    speeds = {"ours": tokens / seconds(CoLMLMTrainer(model, args, train_dataset=feed, processing_class=tokenizer))}
    plain_args = TrainingArguments(
        folder, gradient_accumulation_steps=2, train_sampling_strategy="sequential", **settings
    )
    for name, isolated in (("stock", True), ("stock_attending_across_documents", False)):
        plain = AutoModelForCausalLM.from_config(model.config.text_config)
        speeds[name] = tokens / seconds(Trainer(plain, plain_args, train_dataset=stock_rows(batches, isolated)))
        results[f"ratio_to_{name}"] = round(speeds["ours"] / speeds[name], 2)
    return {**results, "tokens_per_second": {name: round(speed) for name, speed in speeds.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--architecture", default="SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=3, help="That are timed.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = {"hardware": hardware(), "contrastive_loss": loss_memory(folder)}
        documents = read_documents(args.corpus)
        for name, corpus in (("as_it_is", documents), ("long_documents", joined(documents))):
            results[name] = measure(corpus, args.architecture, args.steps, folder)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
