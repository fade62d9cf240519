"""FAISS, in whichever build is installed."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError

_IMPORTED_IN = os.getpid()


def load_faiss() -> Any:
    """Call this in the thread that is about to use FAISS: OpenMP keeps its thread count per thread."""
    macos = sys.platform == "darwin"
    if macos:
        # The wheels of faiss and torch each bring their own OpenMP runtime. The second to start aborts the process
        # unless this is set, and the two crash if both run a pool of threads.
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    try:
        faiss = importlib.import_module("faiss")
    except ImportError:
        raise CoLMLMError("Lookups need FAISS. Run `pip install faiss-cpu`, or faiss-gpu in its place.") from None
    if macos or os.getpid() != _IMPORTED_IN:  # a forked child would wait for its parent's threads
        faiss.omp_set_num_threads(1)
    return faiss


def gpu_count(faiss: Any) -> int:
    return faiss.get_num_gpus() if hasattr(faiss, "StandardGpuResources") else 0


def read_index(path: Path, remedy: str, flags: int = 0) -> Any:
    faiss = load_faiss()
    try:
        return faiss.read_index(str(path), flags | faiss.IO_FLAG_SKIP_PRECOMPUTE_TABLE)  # that table is gigabytes
    except (MemoryError, RuntimeError):
        raise CoLMLMError(f"{path} is missing or damaged. {remedy}") from None


def on_gpu(index: Any) -> Any:
    """A copy on the first GPU; None without one, or if it cannot take this kind or size of index."""
    faiss = load_faiss()
    try:
        return faiss.index_cpu_to_all_gpus(index, ngpu=1) if gpu_count(faiss) else None
    except RuntimeError:
        return None
