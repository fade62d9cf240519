"""The tables of a base's SQLite file. docs/format.md explains them."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from colmlm_hf.knowledge.manifest import STORE
from colmlm_hf.knowledge.store import Store

# Users' text, and the vectors made from it, are in `texts` and `vectors` alone. Their rows are only ever appended or
# overwritten in place with zeros. Deleting or resizing a row makes SQLite move its neighbours between pages, which
# leaves stray copies of them in the file that `secure_delete` does not reach.
_TABLES = """
PRAGMA page_size = 16384;
BEGIN;
CREATE TABLE state (
    base_id TEXT, stamp TEXT, last_document INTEGER, last_fact INTEGER, last_key INTEGER, index_factory TEXT,
    spans TEXT, zeroed_bytes INTEGER, contents TEXT);
CREATE TABLE texts (number INTEGER PRIMARY KEY, label BLOB NOT NULL, text BLOB NOT NULL);
CREATE TABLE vectors (id INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE documents (
    number INTEGER PRIMARY KEY, id_hash BLOB NOT NULL UNIQUE, source BLOB, source_hash BLOB NOT NULL,
    changed INTEGER NOT NULL);
CREATE INDEX documents_of_source ON documents (source);
CREATE TABLE folders (folder BLOB, source BLOB, PRIMARY KEY (folder, source)) WITHOUT ROWID;
CREATE TABLE facts (
    id INTEGER PRIMARY KEY, document INTEGER NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL,
    edited INTEGER NOT NULL, read_start INTEGER, read_end INTEGER, sentence_start INTEGER, sentence_end INTEGER,
    sentence_edited INTEGER, heading_start INTEGER, heading_end INTEGER, page INTEGER);
CREATE INDEX facts_of_document ON facts (document);
CREATE TABLE keys (id INTEGER PRIMARY KEY, fact INTEGER NOT NULL);
CREATE INDEX keys_of_fact ON keys (fact);
CREATE VIEW live_keys AS SELECT keys.id AS id, fact, vector FROM keys CROSS JOIN vectors ON vectors.id = keys.id;
CREATE TABLE dead_keys (id INTEGER PRIMARY KEY);
CREATE TABLE segments (name TEXT, first_key INTEGER, last_key INTEGER, keys INTEGER, kind TEXT, files TEXT);
CREATE TABLE probes (text TEXT, vector BLOB NOT NULL);
CREATE TABLE hidden (number INTEGER PRIMARY KEY);
"""


class Inherited(NamedTuple):
    """What a store that follows another starts from, so that no id is given out twice and no choice is lost."""

    last_document: int = 0
    last_fact: int = 0
    last_key: int = 0
    index_factory: str | None = None
    spans: str | None = None


NOTHING = Inherited()


def inheritance(db: sqlite3.Connection) -> Inherited:
    return Inherited(*db.execute(f"SELECT {', '.join(Inherited._fields)} FROM main.state").fetchone())


def create_store(
    folder: Path, base_id: str, probes: Iterable[tuple[str, bytes]], inherited: Inherited = NOTHING
) -> Store:
    (folder / STORE).unlink(missing_ok=True)
    with Store(folder, "rwc").connection() as db:
        db.executescript(_TABLES)
        db.execute(
            "INSERT INTO state VALUES (?, hex(randomblob(16)), ?, ?, ?, ?, ?, 0, hex(randomblob(16)))",
            (base_id, *inherited),
        )
        db.executemany("INSERT INTO probes VALUES (?, ?)", probes)
        db.commit()
    return Store(folder)
