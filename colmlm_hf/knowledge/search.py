"""Search: the segments and an exact tail give candidates, and the store decides which are alive and what they score."""

import sqlite3
from collections.abc import Iterable
from typing import Any

import numpy as np

from colmlm_hf.knowledge.backend import load_faiss
from colmlm_hf.knowledge.codec import Codec
from colmlm_hf.knowledge.segments import Segment, segment_rows
from colmlm_hf.knowledge.store import Store, state


class Snapshot:
    """What is searched in one state of the store. It never changes, so threads share it and search at once."""

    def __init__(self, db: sqlite3.Connection, store: Store, codec: Codec, earlier: "Snapshot | None") -> None:
        faiss = load_faiss()
        self.stamp = state(db, "stamp")
        opened = {segment.row.name: segment for segment in earlier.segments} if earlier else {}
        opened = {name: segment for name, segment in opened.items() if not segment.row.damaged_file()}
        self.segments: list[Segment] = [opened.get(row.name) or Segment(row) for row in segment_rows(db, store)]
        self._live: list[Any] = []
        for segment in self.segments:
            query = "SELECT id FROM dead_keys WHERE id BETWEEN ? AND ?"
            dead = np.array(db.execute(query, (segment.row.first_key, segment.row.last_key)).fetchall(), np.int64)
            self._live.append(faiss.IDSelectorNot(faiss.IDSelectorBatch(dead.ravel())) if len(dead) else None)
        sealed = self.segments[-1].row.last_key if self.segments else 0
        tail = db.execute("SELECT id, vector FROM live_keys WHERE id > ?", (sealed,)).fetchall()
        self._tail_ids = np.array([key for key, _ in tail], np.int64)
        self._tail = codec.decode([blob for _, blob in tail])

    def is_whole(self) -> bool:
        """False once a file has been cut short, or replaced by compaction."""
        return not any(segment.row.damaged_file() for segment in self.segments)

    def candidates(self, queries: np.ndarray, depth: int, nprobe: int | None) -> list[list[int]]:
        """For each query, the ids of at least its `depth` best keys, if there are so many."""
        parts = [
            segment.search(queries, depth, live, nprobe)
            for segment, live in zip(self.segments, self._live, strict=True)
        ]
        if len(self._tail):
            faiss = load_faiss()
            _, places = faiss.knn(queries, self._tail, min(depth, len(self._tail)), faiss.METRIC_INNER_PRODUCT)
            parts.append(self._tail_ids[places])
        return [[key for part in parts for key in part[row].tolist() if key >= 0] for row in range(len(queries))]


def score(db: sqlite3.Connection, codec: Codec, query: np.ndarray, keys: Iterable[int]) -> dict[int, float] | None:
    """The keys' distinct facts with their scores, best first; None if one of the keys has died."""
    rows = [db.execute("SELECT fact, vector FROM live_keys WHERE id = ?", (key,)).fetchone() for key in keys]
    if not all(rows):
        return None
    scores = (codec.decode([blob for _, blob in rows]) * query).sum(1).tolist()
    facts: dict[int, float] = {}
    for negated, fact in sorted((-value, fact) for value, (fact, _) in zip(scores, rows, strict=True)):
        facts.setdefault(fact, -negated)
    return facts
