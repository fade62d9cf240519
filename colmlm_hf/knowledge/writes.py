"""Storing and removing documents. Each function runs inside its caller's transaction."""

import json
import re
import sqlite3
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from colmlm_hf.corpus.outline import Outline
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.knowledge.rows import StoredDocument, digest
from colmlm_hf.knowledge.store import state


def _zero(db: sqlite3.Connection, table: str, column: str, row: int) -> None:
    with db.blobopen(table, column, row, name="main") as blob:
        size = blob.__len__()
        blob.write(bytes(size))
    db.execute("UPDATE main.state SET zeroed_bytes = zeroed_bytes + ?", (size,))


def remove_document(db: sqlite3.Connection, number: int, keep_keys_of: Iterable[int | None] = ()) -> int:
    """Erase a document, or hide it if it lies under this layer. Returns how many facts it had."""
    facts = {fact for (fact,) in db.execute("SELECT id FROM facts WHERE document = ?", (number,))}
    for fact in facts.difference(keep_keys_of):
        for (key,) in db.execute("SELECT id FROM keys WHERE fact = ?", (fact,)).fetchall():
            db.execute("INSERT INTO main.dead_keys VALUES (?)", (key,))
            if db.execute("DELETE FROM main.keys WHERE id = ?", (key,)).rowcount:
                _zero(db, "vectors", "vector", key)
    if db.execute("DELETE FROM main.documents WHERE number = ?", (number,)).rowcount:
        db.execute("DELETE FROM main.facts WHERE document = ?", (number,))
        _zero(db, "texts", "label", number)
        _zero(db, "texts", "text", number)
    else:
        db.execute("INSERT INTO main.hidden VALUES (?)", (number,))
    return len(facts)


def _places(document: StoredDocument) -> Iterator[tuple[Any, ...]]:
    """What each fact's citation shows: its sentence, whether that has an edit, its heading and its page."""
    sentences, outline = Sentences(document.text), Outline(document.text)
    edited = [fact.start for fact in document.facts if fact.edited]
    breaks = [match.start() for match in re.finditer("\f", document.text)]
    for fact in document.facts:
        first, last = sentences.around(fact.start, fact.end)
        headings = outline.above(fact.start)
        heading = (headings[-1].text_start, headings[-1].end) if headings else (None, None)
        page = bisect_left(breaks, fact.start) + 1 if "pages" in document.metadata else None
        yield first, last, bisect_left(edited, first) < bisect_left(edited, last), *heading, page


def put_document(db: sqlite3.Connection, document: StoredDocument) -> None:
    """Store a document in place of the row that it came from, and give its new facts their ids."""
    if document.number is not None:
        remove_document(db, document.number, [fact.id for fact in document.facts if fact.keys is None])
    number = document.number = state(db, "last_document") + 1
    fact_ids, key_ids = count(state(db, "last_fact") + 1), count(state(db, "last_key") + 1)
    queries = [fact.query for fact in document.facts]  # users' text too, so they lie where it can be erased
    label = json.dumps([document.id, document.title, document.metadata, *queries * any(queries)], ensure_ascii=False)
    texts = label.encode(errors="backslashreplace"), document.text.encode()
    db.execute("INSERT INTO main.texts VALUES (?, ?, ?)", (number, *texts))
    row = number, digest(document.id), document.source, document.source_hash, document.changed
    db.execute("INSERT INTO main.documents VALUES (?, ?, ?, ?, ?)", row)
    facts, keys = [], []
    for fact, place in zip(document.facts, _places(document), strict=True):
        fact.id = fact.id or next(fact_ids)
        facts.append((fact.id, number, fact.start, fact.end, fact.edited, *(fact.read or (None, None)), *place))
        keys += [(next(key_ids), fact.id, blob) for blob in fact.keys or ()]
    db.executemany(f"INSERT INTO main.facts VALUES ({', '.join('?' * 13)})", facts)
    db.executemany("INSERT INTO main.keys VALUES (?, ?)", [(key, fact) for key, fact, _ in keys])
    db.executemany("INSERT INTO main.vectors VALUES (?, ?)", [(key, blob) for key, _, blob in keys])
    counters = number, next(fact_ids) - 1, next(key_ids) - 1
    db.execute("UPDATE main.state SET last_document = ?, last_fact = ?, last_key = ?", counters)
