"""FAISS, in whichever build is installed."""

import importlib
import os
import sys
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


def exact_index(dimension: int) -> Any:
    """An empty inner-product index, on the first GPU if this FAISS can use one."""
    faiss = load_faiss()
    index = faiss.IndexFlatIP(dimension)
    return faiss.index_cpu_to_all_gpus(index, ngpu=1) if gpu_count(faiss) else index
