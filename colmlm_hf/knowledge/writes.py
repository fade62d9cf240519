"""The schema of a base's SQLite file, and the writes to it. Each function runs inside its caller's transaction."""

import json
import sqlite3
from collections.abc import Sequence

import numpy as np

from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.store import KEY_TYPE

# AUTOINCREMENT, because neither a fact's id nor a key's is ever given out twice.
_SCHEMA = (
    """CREATE TABLE documents (
        id TEXT PRIMARY KEY, title TEXT NOT NULL, text TEXT NOT NULL, metadata TEXT NOT NULL, source_hash TEXT NOT NULL,
        file_id TEXT, changes INTEGER NOT NULL DEFAULT 0)""",
    """CREATE TABLE facts (
        id INTEGER PRIMARY KEY AUTOINCREMENT, document_id TEXT NOT NULL REFERENCES documents ON DELETE CASCADE,
        start INTEGER NOT NULL, end INTEGER NOT NULL, value TEXT NOT NULL,
        sentence_start INTEGER NOT NULL, sentence_end INTEGER NOT NULL, edited INTEGER NOT NULL)""",
    "CREATE INDEX facts_of_document ON facts (document_id, edited)",
    """CREATE TABLE keys (
        id INTEGER PRIMARY KEY AUTOINCREMENT, fact_id INTEGER NOT NULL REFERENCES facts ON DELETE CASCADE,
        vector BLOB NOT NULL)""",
    "CREATE INDEX keys_of_fact ON keys (fact_id)",
    "CREATE TABLE probes (text TEXT PRIMARY KEY, vector BLOB NOT NULL)",
    "CREATE TABLE counters (removed_keys INTEGER NOT NULL)",
    "INSERT INTO counters VALUES (0)",
    "CREATE TRIGGER count_removal AFTER DELETE ON keys BEGIN UPDATE counters SET removed_keys = removed_keys + 1; END",
)


def check_keys(keys: np.ndarray) -> np.ndarray:
    if not np.isfinite(keys).all():
        raise CoLMLMError(
            "The model made a key that is not finite, so it was not stored. Load the model in float32, "
            "or use a checkpoint from before its training diverged."
        )
    return keys.astype(KEY_TYPE)


def create_tables(db: sqlite3.Connection, probes: Sequence[str], keys: np.ndarray) -> None:
    for statement in _SCHEMA:
        db.execute(statement)
    db.executemany("INSERT INTO probes VALUES (?, ?)", zip(probes, map(bytes, check_keys(keys)), strict=True))


def _insert_facts(
    db: sqlite3.Connection, document: Document, keys: np.ndarray, identities: Sequence[tuple[int | None, bool]]
) -> None:
    sentences = Sentences(document.text)
    for fact, key, (fact_id, edited) in zip(document.facts or (), check_keys(keys), identities, strict=True):
        span = fact.start, fact.end
        row = fact_id, document.id, *span, document.text[fact.start : fact.end], *sentences.around(*span), edited
        fact_id = db.execute("INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
        db.execute("INSERT INTO keys (fact_id, vector) VALUES (?, ?)", (fact_id, key.tobytes()))


def put_document(db: sqlite3.Connection, document: Document, source_hash: str, keys: np.ndarray) -> None:
    """Store a document with new facts, in place of any with its id."""
    delete_document(db, document.id)
    row = document.id, document.title, document.text, json.dumps(document.metadata), source_hash, document.file_id
    db.execute("INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?, 0)", row)
    _insert_facts(db, document, keys, [(None, False)] * len(keys))


def update_source(db: sqlite3.Connection, document: Document) -> None:
    """Store the metadata and the file of a document whose content is unchanged."""
    row = json.dumps(document.metadata), document.file_id, document.id
    db.execute("UPDATE documents SET metadata = ?, file_id = ? WHERE id = ?", row)


def rewrite_document(
    db: sqlite3.Connection, document: Document, identities: Sequence[tuple[int, bool]], keys: np.ndarray
) -> None:
    """Store a changed text with new keys. `identities` are the (fact id, edited) of its remaining facts."""
    db.execute("UPDATE documents SET text = ?, changes = changes + 1 WHERE id = ?", (document.text, document.id))
    db.execute("DELETE FROM facts WHERE document_id = ?", (document.id,))
    _insert_facts(db, document, keys, identities)


def delete_document(db: sqlite3.Connection, document_id: str) -> int:
    """Returns how many facts it had."""
    count = db.execute("DELETE FROM facts WHERE document_id = ?", (document_id,)).rowcount
    db.execute("DELETE FROM documents WHERE id = ?", (document_id,))
    return count
