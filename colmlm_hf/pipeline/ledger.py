"""What has been done for one output file: each document's facts, and the checksums of what was written."""

import hashlib
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from colmlm_hf.annotation.annotator import Outcome
from colmlm_hf.corpus.documents import INCOMPLETE, Document, Fact
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.checksums import checksum

_VERSION = 1  # part of every key, so that another release does the work again and never misreads it
_TABLES = """
CREATE TABLE IF NOT EXISTS outcomes (key BLOB PRIMARY KEY, outcome TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS written (checksum TEXT PRIMARY KEY);
"""


def _rows(document: Document) -> list[tuple[Any, ...]] | None:
    return None if document.facts is None else [astuple(fact) for fact in document.facts]


class Ledger:
    def __init__(self, db: sqlite3.Connection, annotators: Any) -> None:
        self._db, self._annotators = db, annotators

    def _key(self, document: Document) -> bytes:
        content = [_VERSION, self._annotators, document.title, document.text, _rows(document)]
        content += [document.metadata.get(INCOMPLETE)]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()[:16]

    def recall(self, document: Document) -> Outcome | None:
        for (saved,) in self._db.execute("SELECT outcome FROM outcomes WHERE key = ?", (self._key(document),)):
            facts, drops = json.loads(saved)
            return Outcome(replace(document, facts=tuple(Fact(*fact) for fact in facts)), Counter(drops))
        return None

    def keep(self, results: Iterable[tuple[Document, Outcome]]) -> None:
        """An incomplete outcome is left out, so that the next run tries its document again."""
        rows = [
            (self._key(given), json.dumps([_rows(one.document), one.drops])) for given, one in results if one.complete
        ]
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO outcomes VALUES (?, ?)", rows)

    def sign(self, path: Path) -> None:
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO written VALUES (?)", (checksum(path),))

    def has_signed(self, path: Path) -> bool:
        return bool(self._db.execute("SELECT 1 FROM written WHERE checksum = ?", (checksum(path),)).fetchone())


@contextmanager
def open_ledger(path: Path, annotators: Any) -> Iterator[Ledger]:
    """For one process at a time."""
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        raise CoLMLMError("Another run is writing this output. Wait for it, or give each its own --shard.") from None
    try:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(_TABLES)
            yield Ledger(db, annotators)
    except sqlite3.DatabaseError as error:
        raise CoLMLMError(f"Cannot use {path}: {error}. Free some disk space, or delete it to start over.") from error
    finally:
        lock.release()
