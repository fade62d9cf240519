"""The SQLite file that holds a base's truth, and the reads from it."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.records import Record

KEY_TYPE = np.dtype("<f2")
_WAIT_SECONDS = 60
_REMEDIES = {
    sqlite3.SQLITE_BUSY: "Another process is holding it; try again when that has finished.",
    sqlite3.SQLITE_FULL: "Free some disk space and try again; nothing stored is lost.",
    sqlite3.SQLITE_READONLY: "Copy the base to a folder that you can write to.",
}


@contextmanager
def transaction(path: Path, mode: str = "read") -> Iterator[sqlite3.Connection]:
    """One transaction on a connection of its own, so that threads and forked processes share no SQLite state.

    `mode` is "read", "write", "create", or "immutable" for a file that nothing may touch, not even with a lock.
    """
    # A reader opens the file for writing where it can, since it may have to roll back a killed writer's journal.
    query = {"immutable": "mode=ro&immutable=1", "create": "mode=rwc"}.get(mode, "mode=rw")
    uri = f"{path.absolute().as_uri()}?{query}"
    try:
        with closing(sqlite3.connect(uri, uri=True, timeout=_WAIT_SECONDS, isolation_level=None)) as db:
            if mode in ("write", "create"):
                db.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; BEGIN IMMEDIATE")
            else:
                db.execute("BEGIN")
            yield db
            db.commit()
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        remedy = _REMEDIES.get(code, "Restore the base from a copy, or index its documents again.")
        raise CoLMLMError(f"Cannot use {path}: {error}. {remedy}") from error


def as_vectors(blobs: Sequence[bytes], dimension: int) -> np.ndarray:
    vectors = np.frombuffer(b"".join(blobs), dtype=KEY_TYPE)
    if vectors.size != len(blobs) * dimension or not np.isfinite(vectors).all():
        raise CoLMLMError("The base holds damaged keys. Restore it from a copy, or index its documents again.")
    return vectors.reshape(len(blobs), dimension).astype(np.float32)


def select_facts(db: sqlite3.Connection, clauses: str, *parameters: Any) -> Iterator[Record]:
    """The citations of the facts that `clauses`, from WHERE onwards, select."""
    rows = db.execute(
        f"""SELECT id, value, document_id, start, end, sentence_start, sentence_end, edited,
                   EXISTS (SELECT 1 FROM facts AS other WHERE other.document_id = facts.document_id AND other.edited
                           AND other.start < facts.sentence_end AND other.end > facts.sentence_start)
            FROM facts {clauses}""",
        parameters,
    )
    loaded = None
    for fact_id, value, document_id, start, end, first, last, edited, sentence_edited in rows:
        if document_id != loaded:
            loaded = document_id
            query = "SELECT title, text, metadata FROM documents WHERE id = ?"
            title, text, metadata = db.execute(query, (document_id,)).fetchone()
        yield Record(
            fact_id=fact_id,
            value=value,
            document_id=document_id,
            title=title,
            sentence=text[first:last],
            start=start,
            end=end,
            metadata=json.loads(metadata),
            edited=bool(edited),
            sentence_edited=bool(sentence_edited),
        )
