"""Segments: sealed, memory-mapped FAISS indexes, each of one range of key ids."""

import json
import os
import sqlite3
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.backend import load_faiss, on_gpu, read_index
from colmlm_hf.knowledge.manifest import SEGMENTS, inside
from colmlm_hf.knowledge.store import Store

EXACT = "SQfp16"  # keys are stored in fp16, so this loses nothing
_REMEDY = "Run `colmlm kb verify`, which builds it again."
_GPU_LIMIT = 2048  # of results, and of probed lists


class SegmentRow(NamedTuple):
    name: str
    first_key: int
    last_key: int
    keys: int
    kind: str
    files: dict[str, tuple[int, str]]  # the size and SHA-256 of each
    folder: Path

    def damaged_file(self) -> Path | None:
        """Touching the lost end of a mapped file would kill the process."""
        for name, (size, _) in self.files.items():
            path = inside(self.folder, name)
            with suppress(OSError):
                if path.stat().st_size == size:
                    continue
            return path
        return None


def segment_rows(db: sqlite3.Connection, store: Store) -> list[SegmentRow]:
    own = {name for (name,) in db.execute("SELECT name FROM main.segments")}
    return [
        SegmentRow._make([*row, json.loads(files), (store.own if row[0] in own else store.folder) / SEGMENTS])
        for *row, files in db.execute("SELECT * FROM segments ORDER BY last_key")
    ]


class Segment:
    def __init__(self, row: SegmentRow) -> None:
        faiss = load_faiss()
        if path := row.damaged_file():
            raise CoLMLMError(f"{path} is missing or cut short. {_REMEDY}")
        self.row, lists_apart = row, len(row.files) > 1
        # An index may name any path for its lists. These flags keep that to its own folder, and to reading.
        flags = faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY | (0 if lists_apart else faiss.IO_FLAG_MMAP_IFC)
        self._index = read_index(inside(row.folder, f"{row.name}.faiss"), _REMEDY, flags)
        self._ivf = faiss.try_extract_index_ivf(self._index)
        if lists_apart:
            faiss.downcast_InvertedLists(self._ivf.invlists).prefetch_nthread = 0
        self._gpu, self._gpu_turn, self._gpu_process = on_gpu(self._index), threading.Lock(), os.getpid()
        # How many more candidates than results are scored again, since the index only estimates their scores.
        self._spare = 0 if row.kind == EXACT else 7 if row.kind.endswith(("SQ8", "Flat")) else 63

    def search(self, queries: np.ndarray, depth: int, live: Any, nprobe: int | None) -> np.ndarray:
        """Candidate key ids [queries, about depth], where -1 is none. `live` selects the ids, if any have died."""
        nprobe = (nprobe or self._ivf.nprobe) if self._ivf else 0
        distances, ids = self._search(queries, min(depth + self._spare, self.row.keys), live, nprobe)
        # Where deletes have emptied the nearest lists, look further.
        while self._ivf and nprobe < self._ivf.nlist and (short := ids[:, -1] < 0).any():
            nprobe *= 4
            distances[short], ids[short] = self._search(queries[short], ids.shape[1], live, nprobe)
        if self.row.kind.endswith("RaBitQ") and depth < ids.shape[1]:
            # Its squared distances err by about 1/sqrt(dimension), so one much further off cannot be among the best.
            ids[distances > distances[:, [depth - 1]] + 6 / queries.shape[1] ** 0.5] = -1
        return ids

    def _search(self, queries: np.ndarray, depth: int, live: Any, nprobe: int) -> tuple[np.ndarray, np.ndarray]:
        faiss = load_faiss()
        if self._ivf:
            options = faiss.SearchParametersIVF(sel=live, nprobe=nprobe)
        elif "HNSW" in self.row.kind:
            options = faiss.SearchParametersHNSW(sel=live, efSearch=max(256, depth))
        else:
            options = faiss.SearchParameters(sel=live)
        # A GPU index cannot filter ids, and a forked child cannot use its parent's.
        if self._gpu and live is None and os.getpid() == self._gpu_process and max(depth, nprobe) <= _GPU_LIMIT:
            with self._gpu_turn:
                return self._gpu.search(queries, depth, params=options)
        return self._index.search(queries, depth, params=options)
