"""The kind of FAISS index for a number of keys, as a factory string, and what it takes."""

import math
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.backend import load_faiss
from colmlm_hf.knowledge.segments import EXACT

EXACT_KEYS, BINARY_KEYS = 50_000, 20_000_000  # the sizes from which the next kind takes over
PART_BYTES = 1 << 30  # of codes that are in memory at once while a segment is built
_PRODUCT_KEYS = 10_000  # enough to train a product quantizer's 256 centroids
_KEYS_PER_CENTROID = 40


def _lists(keys: int) -> int:
    return min(65536, 2 ** round(math.log2((2 if keys < BINARY_KEYS else 4) * math.sqrt(keys))))


def binary_kind(keys: int) -> str:
    """A bit for each dimension, which scans eight times as fast as a byte; the exact keys then settle close calls."""
    return f"RR,IVF{_lists(keys)},RaBitQ"


def quantized_kind(keys: int, dimension: int) -> str:
    """The paper's kind, at a byte for four dimensions, where there are enough keys to train it."""
    if keys < _PRODUCT_KEYS or dimension % 4:
        return "SQ8"
    return f"OPQ{dimension // 4},IVF{_lists(keys)},PQ{dimension // 4}"


def kind_for(keys: int, dimension: int, factory: str | None = None) -> str:
    """`factory` if there are enough keys to train it, else the kind that suits the size."""
    if factory and keys >= keys_needed(factory, dimension):
        return factory
    if keys < EXACT_KEYS:
        return EXACT
    return binary_kind(keys) if keys < BINARY_KEYS else quantized_kind(keys, dimension)


def _core(index: Any) -> Any:
    faiss = load_faiss()
    return faiss.downcast_index(index.index) if isinstance(index, faiss.IndexPreTransform) else index


def new_index(kind: str, dimension: int) -> Any:
    """An untrained index. Between unit vectors L2 ranks as the cosine does, and FAISS's codes are made for L2."""
    faiss = load_faiss()
    try:
        index = faiss.index_factory(dimension, kind, faiss.METRIC_INNER_PRODUCT if kind == EXACT else faiss.METRIC_L2)
    except RuntimeError:
        raise CoLMLMError(
            f"FAISS cannot make the index {kind!r} for keys of {dimension} dimensions. "
            f"Give a factory string such as IVF1024,SQ8 or IVF1024,PQ{dimension // 4}."
        ) from None
    core = _core(index)
    filters = faiss.IndexIVF, faiss.IndexFlat, faiss.IndexScalarQuantizer, faiss.IndexHNSW
    if not isinstance(core, filters) or isinstance(core, faiss.IndexIVFFastScan | faiss.IndexIVFPQR):
        raise CoLMLMError(f"A {kind!r} index cannot leave out deleted keys. Choose a Flat, SQ, HNSW or IVF kind.")
    if isinstance(core, faiss.IndexIVF):
        core.nprobe = min(core.nlist, max(32, round(math.sqrt(core.nlist))))
        core.cp.min_points_per_centroid = 1
    if isinstance(core, faiss.IndexIVFPQ):
        # Neither is used by our searches. One takes minutes to train; the other, gigabytes to open.
        core.do_polysemous_training, core.use_precomputed_table = False, -1
        core.pq.cp.min_points_per_centroid, core.pq.cp.max_points_per_centroid = 1, _KEYS_PER_CENTROID
    if isinstance(core, faiss.IndexScalarQuantizer):
        core.sq.rangestat_arg = 0.2  # room for keys that come after its training
    if core is not index and isinstance(rotation := faiss.downcast_VectorTransform(index.chain.at(0)), faiss.OPQMatrix):
        rotation.niter, rotation.niter_pq_0, rotation.max_train_points = 8, 8, 256 * _KEYS_PER_CENTROID
    return index


def keys_needed(kind: str, dimension: int) -> int:
    """The fewest keys that train it: one for each centroid."""
    index = new_index(kind, dimension)
    core = _core(index)
    codes = core.pq.ksub if hasattr(core, "pq") else 256 if "PQ" in kind else 1
    return max(getattr(core, "nlist", 1), codes, dimension if core is not index else 1)


def too_few(factory: str | None, keys: int, dimension: int) -> str | None:
    if factory and keys < (needed := keys_needed(factory, dimension)):
        return f"The index {factory} needs at least {needed} keys to train, and there are {keys}."
    return None


def sample_size(kind: str, dimension: int) -> int:
    return 0 if kind == EXACT else max(_PRODUCT_KEYS, _KEYS_PER_CENTROID * keys_needed(kind, dimension))


def code_size(kind: str, dimension: int) -> int:
    """Bytes for a key in a segment, with its id."""
    index = new_index(kind, dimension)
    return 8 + getattr(_core(index), "code_size", 4 * dimension + 256)


def estimate(
    facts: int, text_bytes: int, dimension: int, factory: str | None = None, quantized: bool = False
) -> dict[str, Any]:
    """The kind of a compacted base's index, and its bytes on disk and in memory, without the model."""
    keys = max(facts, 1)
    kind = (factory or quantized_kind(keys, dimension)) if quantized else kind_for(keys, dimension, factory)
    code, index = code_size(kind, dimension), new_index(kind, dimension)
    centroids = 4 * dimension * getattr(_core(index), "nlist", 0)
    row = (code if quantized else 2 * dimension) + 12
    stored = 16384 / max(1, 16384 // row) + 90  # whole rows to a page; and the fact's own row and its indexes
    segment = facts * code + centroids
    sample = 4 * dimension * min(facts, sample_size(kind, dimension))
    return {
        "index_kind": kind,
        "disk_bytes": round(facts * stored + 1.2 * text_bytes + segment),
        "serving_memory_bytes": segment,
        "building_memory_bytes": max(3 * sample, 2 * min(facts * code, PART_BYTES)) + 2 * centroids,
    }
