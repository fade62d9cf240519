"""An exact FAISS index in memory, derived from the store and kept in step with it."""

import sqlite3
import threading
from typing import Any

import numpy as np

from colmlm_hf.knowledge.backend import exact_index, load_faiss
from colmlm_hf.knowledge.store import as_vectors

_READ_AT_ONCE = 8192


class ExactSearch:
    def __init__(self, dimension: int) -> None:
        self.dimension = dimension
        self._lock = threading.Lock()
        self._index: Any = None
        self._fact_ids: list[int] = []  # by position in the index
        self._last: tuple[int, int, bytes] | None = None  # the last row read from `keys`
        self._removed_keys: int | None = None

    def _catch_up(self, db: sqlite3.Connection) -> None:
        """Key ids only grow, so new keys are appended; after a removal the index is read again."""
        (removed,) = db.execute("SELECT removed_keys FROM counters").fetchone()
        select, last_id = "SELECT id, fact_id, vector FROM keys WHERE id", self._last[0] if self._last else 0
        # The last key differs if the folder has been restored from a copy, which gives ids out again.
        if removed != self._removed_keys or db.execute(f"{select} = ?", (last_id,)).fetchone() != self._last:
            self._index, self._fact_ids, self._last, last_id = exact_index(self.dimension), [], None, 0
        self._removed_keys = None  # until it is whole, so that an interrupted read starts over
        cursor = db.execute(f"{select} > ? ORDER BY id", (last_id,))
        while rows := cursor.fetchmany(_READ_AT_ONCE):
            _, fact_ids, blobs = zip(*rows, strict=True)
            self._index.add(as_vectors(blobs, self.dimension))
            self._fact_ids += fact_ids
            self._last = rows[-1]
        self._removed_keys = removed

    def search(self, db: sqlite3.Connection, queries: np.ndarray, k: int) -> list[dict[int, float]]:
        """For each query, up to `k` distinct fact ids with their scores, best first."""
        load_faiss()
        with self._lock:
            self._catch_up(db)
            size = len(self._fact_ids)
            if not size:
                return [{} for _ in queries]
            depth = min(k, size)  # asked for more than it has, FAISS fills up with the id -1
            while True:
                rows = zip(*self._index.search(queries, depth), strict=True)
                found = [self._distinct(scores, positions, k) for scores, positions in rows]
                if depth == size or all(len(facts) == k for facts in found):
                    return found
                depth = min(2 * depth, size)

    def _distinct(self, scores: np.ndarray, positions: np.ndarray, k: int) -> dict[int, float]:
        facts: dict[int, float] = {}
        for score, position in zip(scores.tolist(), positions.tolist(), strict=True):
            if len(facts) < k:
                facts.setdefault(self._fact_ids[position], score)
        return facts
