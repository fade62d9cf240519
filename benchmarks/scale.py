"""The store and its index on synthetic keys: python benchmarks/scale.py [--facts 100000 1000000] [--quantize]

Keys have 576 dimensions, and lie in 5,000 clusters within 50 broader ones. A query is a stored key plus noise, at a
cosine near 0.75. Building and serving each get a process of their own, so that their memory can be read. Linux only.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from measuring import hardware, peak_gb
from trivial import TrivialBase, marked

from colmlm_hf.knowledge.building import key_batches

DIMENSION, FACTS_A_DOCUMENT, QUERIES, DELETES = 576, 10, 1000, 100


def unit(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@cache
def centres() -> np.ndarray:
    rng = np.random.default_rng(0)
    broad = unit(rng.normal(size=(50, DIMENSION)))[np.arange(5000) % 50]
    return unit(0.5 * unit(rng.normal(size=(1, DIMENSION))) + broad + unit(rng.normal(size=(5000, DIMENSION))))


class SyntheticBase(TrivialBase):
    def vectors(self, values: Sequence[str]) -> np.ndarray:
        noise = super().vectors(values)
        cluster = (abs(noise[:, 0]) * 1e7).astype(np.int64) % len(centres())
        return unit(0.7 * centres()[cluster] + 0.7 * noise)  # two keys of a cluster have a cosine near 0.5


def documents(facts: int) -> Iterator[dict[str, Any]]:
    for number in range(facts // FACTS_A_DOCUMENT):
        yield marked(str(number), " ".join(f"Its entry is [value {number}-{n}]." for n in range(FACTS_A_DOCUMENT)))


def build(folder: Path, facts: int, options: dict[str, Any]) -> dict[str, Any]:
    start = time.perf_counter()
    SyntheticBase.start(folder, DIMENSION).add_documents(documents(facts), **options)
    return {"build_seconds": round(time.perf_counter() - start), "build_peak_gb": peak_gb()}


def merge(parts: list[Path], folder: Path) -> dict[str, Any]:
    SyntheticBase.merge(parts, folder)
    return {"merge_peak_gb": peak_gb()}


def serve(folder: Path, queries: np.ndarray) -> tuple[dict[str, Any], list[str]]:
    start = time.perf_counter()
    base = SyntheticBase.from_pretrained(folder)
    base._search(queries[:1], 1)
    opening, seconds, values = time.perf_counter() - start, [], []
    for query in queries:
        start = time.perf_counter()
        values.append(base._search(query[None], 1)[0][0].value)
        seconds.append(time.perf_counter() - start)
    return {
        "index": base.info().segments,
        "open_and_first_lookup_seconds": round(opening, 3),
        "lookup_ms_median": round(1000 * median(seconds), 2),
        "lookup_ms_p99": round(1000 * float(np.quantile(seconds, 0.99)), 2),
        "serving_peak_gb": peak_gb(),
    }, values


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def exact_values(base: SyntheticBase, queries: np.ndarray) -> list[str]:
    best, keys = np.full(len(queries), -2.0), np.zeros(len(queries), np.int64)
    for ids, blobs in key_batches(base._store, 0, 2**62):
        scores = queries @ base._codec.decode(blobs).T
        keys = np.where(scores.max(1) > best, ids[scores.argmax(1)], keys)
        best = np.maximum(best, scores.max(1))
    return ["value {}-{}".format(*divmod(key - 1, FACTS_A_DOCUMENT)) for key in keys.tolist()]


def agreement(one: list[str], other: list[str]) -> float:
    return float(np.mean(np.array(one) == np.array(other)))


def measure(work: Path, facts: int, quantize: bool, shards: bool) -> dict[str, Any]:
    folder, rng = work / str(facts), np.random.default_rng(1)
    figures = {"facts": facts, **apart(build, folder, facts, {})}
    base = SyntheticBase.from_pretrained(folder)
    keys = base.vectors(["value {}-{}".format(*divmod(n, FACTS_A_DOCUMENT)) for n in rng.choice(facts, QUERIES)])
    queries = unit(0.75 * keys + 0.66 * unit(rng.normal(size=keys.shape)))
    truth = exact_values(base, queries)
    if quantize:
        base.compact(quantize=True)
    served, values = apart(serve, folder, queries)
    figures |= {**served, "recall_at_1": agreement(values, truth)}
    figures["disk_gb"] = round(sum(path.stat().st_size for path in folder.rglob("*")) / 1e9, 3)
    if shards:
        parts = [work / f"shard{number}" for number in (1, 2)]
        for number, part in enumerate(parts, 1):
            apart(build, part, facts, {"shard": f"{number}/2"})
        figures |= apart(merge, parts, work / "merged")
        figures["merged_shards_agree"] = agreement(apart(serve, work / "merged", queries)[1], values)
    return figures


def delete_times(work: Path, sizes: list[int]) -> list[float]:
    """The median milliseconds for a fact, whose neighbours get new keys. The sizes take turns, as the disk drifts."""
    bases, seconds = [SyntheticBase.from_pretrained(work / str(facts)) for facts in sizes], []
    for share in np.random.default_rng(2).permutation(np.linspace(0.001, 0.999, DELETES)):
        for base, facts in zip(bases, sizes, strict=True):
            start = time.perf_counter()
            base.delete(int(share * facts) // FACTS_A_DOCUMENT * FACTS_A_DOCUMENT + 5)
            seconds.append(time.perf_counter() - start)
    return [round(1000 * median(seconds[place :: len(sizes)]), 2) for place in range(len(sizes))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--facts", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--quantize", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        for facts in arguments.facts:
            shards = facts == arguments.facts[0] and not arguments.quantize
            print(json.dumps(measure(Path(work), facts, arguments.quantize, shards)), flush=True)
        print(json.dumps({"delete_ms_median": delete_times(Path(work), arguments.facts), "hardware": hardware()}))


if __name__ == "__main__":
    main()
