"""Documents as they are stored, and the queries that read them."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from colmlm_hf.corpus.documents import Document, Fact, check_text
from colmlm_hf.corpus.surroundings import Surroundings
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.store import Store

_DOCUMENTS_AT_ONCE, _CHARACTERS_AT_ONCE = 512, 60_000
_DOCUMENTS_KEPT = 8  # the nearest facts alternate among a few


@dataclass
class StoredFact:
    start: int
    end: int
    id: int | None = None  # None until it is stored
    edited: bool = False
    read: tuple[int, int] | None = None  # the characters that its keys were computed from; None if it has no key
    keys: list[bytes] | None = None  # None leaves the stored ones
    query: str | None = None  # the text that Asker's or Rel-LMLM's key is made of


@dataclass
class StoredDocument:
    id: str
    title: str
    text: str
    metadata: dict[str, Any] = field(default_factory=dict)
    facts: list[StoredFact] = field(default_factory=list)
    source: bytes | None = None  # the digest of its file's path, or of its data set's name
    source_hash: bytes = b""
    changed: bool = False  # whether it has edits that indexing its source again would undo
    number: int | None = None  # of the row that it was read from, and that storing it replaces

    def plain(self) -> Document:
        facts = tuple(Fact(fact.start, fact.end, fact.query) for fact in self.facts)
        return Document(self.id, self.title, self.text, facts, self.metadata)


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]


def _texts(db: sqlite3.Connection, number: int) -> tuple[str, str, dict[str, Any], str, list[str | None]]:
    try:
        label, text = db.execute("SELECT label, text FROM texts WHERE number = ?", (number,)).fetchone()
        document_id, title, metadata, *queries = json.loads(label)
        return document_id, title, metadata, text.decode(), queries
    except (TypeError, ValueError):
        raise CoLMLMError("The base holds a damaged document. Run `colmlm kb verify`.") from None


def read_texts(db: sqlite3.Connection, number: int) -> tuple[str, str, dict[str, Any], str]:
    """A document's id, title, metadata and text."""
    return _texts(db, number)[:4]


def find_document(db: sqlite3.Connection, document_id: str) -> int | None:
    key = digest(check_text(document_id, "An id"))
    return next((number for (number,) in db.execute("SELECT number FROM documents WHERE id_hash = ?", (key,))), None)


def read_document(db: sqlite3.Connection, number: int, with_keys: bool = False) -> StoredDocument:
    document_id, title, metadata, text, queries = _texts(db, number)
    query = "SELECT source, source_hash, changed FROM documents WHERE number = ?"
    source, source_hash, changed = db.execute(query, (number,)).fetchone()
    query = "SELECT start, end, id, edited, read_start, read_end FROM facts WHERE document = ? ORDER BY start"
    facts = [
        StoredFact(start, end, fact_id, bool(edited), None if last is None else (first, last))
        for start, end, fact_id, edited, first, last in db.execute(query, (number,))
    ]
    for fact, written in zip(facts, queries, strict=False):
        fact.query = written
    for fact in facts if with_keys else ():
        fact.keys = [blob for (blob,) in db.execute("SELECT vector FROM live_keys WHERE fact = ?", (fact.id,))]
    return StoredDocument(document_id, title, text, metadata, facts, source, source_hash, bool(changed), number)


def all_documents(store: Store, with_keys: bool = False, skip: int = 0) -> Iterator[list[StoredDocument]]:
    """Every document after the first `skip`, a short transaction's worth at a time."""
    last = 0
    while True:
        batch, size = [], 0
        with store.reading() as db:
            query = "SELECT number FROM documents WHERE number > ? ORDER BY number LIMIT ? OFFSET ?"
            for (last,) in db.execute(query, (last, _DOCUMENTS_AT_ONCE, skip)).fetchall():  # noqa: B020
                batch.append(read_document(db, last, with_keys))
                size += len(batch[-1].text)
                if size >= _CHARACTERS_AT_ONCE:
                    break
        if not batch:
            return
        skip = 0
        yield batch


def all_texts(store: Store) -> Iterator[tuple[int, str]]:
    """Each document's number, with its id, title, metadata and text as one string."""
    last = 0
    while True:
        with store.reading() as db:
            query = "SELECT number FROM documents WHERE number > ? ORDER BY number LIMIT ?"
            numbers = [number for (number,) in db.execute(query, (last, _DOCUMENTS_AT_ONCE))]
            batch, size = list[tuple[int, str]](), 0
            while len(batch) < len(numbers) and size < _CHARACTERS_AT_ONCE:
                last = numbers[len(batch)]
                label, text = db.execute("SELECT label, text FROM texts WHERE number = ?", (last,)).fetchone()
                batch.append((last, (label + b"\n" + text).decode(errors="replace")))
                size += len(text)
        if not batch:
            return
        yield from batch


def citations(db: sqlite3.Connection, fact_ids: Iterable[int]) -> Iterator[Record]:
    query = """SELECT document, start, end, sentence_start, sentence_end, heading_start, heading_end, page, edited,
                      sentence_edited FROM facts WHERE id = ?"""
    texts = lru_cache(_DOCUMENTS_KEPT)(partial(read_texts, db))
    for fact_id in fact_ids:
        number, start, end, first, last, *heading, page, edited, touched = db.execute(query, (fact_id,)).fetchone()
        document_id, title, metadata, text = texts(number)
        place = {"heading": heading[1] and text[slice(*heading)], "page": page}
        yield Record(
            fact_id=fact_id,
            value=text[start:end],
            document_id=document_id,
            title=title,
            sentence=text[first:last],
            start=start,
            end=end,
            metadata={**{name: value for name, value in place.items() if value}, **metadata},
            edited=bool(edited),
            sentence_edited=bool(touched),
        )


def surroundings(db: sqlite3.Connection, fact_ids: Iterable[int]) -> dict[int, tuple[Surroundings, bytes]]:
    """For each of the facts that has a key: the text around it, and that key."""
    query = """SELECT document, start, end, sentence_start, sentence_end,
                      (SELECT vector FROM live_keys WHERE fact = ?1) FROM facts WHERE id = ?1"""
    texts, found = lru_cache(_DOCUMENTS_KEPT)(partial(read_texts, db)), {}
    for fact_id in fact_ids:
        for number, start, end, first, last, key in db.execute(query, (fact_id,)).fetchall():
            _, title, _, text = texts(number)
            if key is not None:
                found[fact_id] = Surroundings.of(title, text, (start, end), (first, last)), key
    return found
