"""Comparing sources with a base before anything is written: what is new, what has gone, and what is refused."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.forgetting.memory import Memory
from colmlm_hf.indexing.readers import Found, Source
from colmlm_hf.knowledge.rows import digest, read_texts
from colmlm_hf.knowledge.store import Store

_AT_ONCE = 256


class Head(NamedTuple):
    """What is needed of a stored document to decide on it."""

    number: int
    source: bytes | None
    source_hash: bytes
    changed: bool
    id_hash: bytes


class Arrival(NamedTuple):
    document: Document
    source_hash: bytes
    stored: Head | None
    unchanged: bool


def source_key(source: Source) -> bytes | None:
    return None if source.key is None else digest(source.key)


def shard_of(id_hash: bytes, count: int) -> int:
    return int.from_bytes(id_hash) % count


def _heads(db: sqlite3.Connection, column: str, key: bytes | None) -> list[Head]:
    query = f"SELECT number, source, source_hash, changed, id_hash FROM documents WHERE {column} = ?"
    return list(map(Head._make, db.execute(query, (key,))))


@dataclass
class Survey:
    store: Store
    memory: Memory
    method: str
    shard: tuple[int, int] | None
    moved: bool  # whether a source may take over an id from another
    problems: list[str] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)  # those to index
    characters: int = 0  # to be read by the model, as far as is known beforehand
    vanished: dict[int, Head] = field(default_factory=dict)
    _owned: set[int] = field(default_factory=set)  # documents that their own source still has
    _claims: dict[bytes, tuple[bytes, Source]] = field(default_factory=dict)

    def arrivals(self, source: Source) -> Iterator[Arrival]:
        documents = (one for one in source.documents() if self._in_shard(digest(one.id)))
        while batch := list(islice(documents, _AT_ONCE)):
            with self.store.reading() as db:
                heads = [self._stored(db, source, document) for document in batch]
            for document, head in zip(batch, heads, strict=True):
                content = bytes.fromhex(document.content_hash(self.method))
                yield Arrival(
                    document, content, head, bool(head and self.memory.same_source(head.source_hash, content))
                )

    def _in_shard(self, id_hash: bytes) -> bool:
        return not self.shard or shard_of(id_hash, self.shard[1]) == self.shard[0]

    def _stored(self, db: sqlite3.Connection, source: Source, document: Document) -> Head | None:
        # A file is the same document under whichever path it is named.
        heads = _heads(db, "source", source_key(source)) if source.single else []
        for name in () if heads else (document.id, *self.memory.aliases(document.id)):
            heads += _heads(db, "id_hash", digest(name))
        return next(iter(heads), None)

    def check_claim(self, source: Source, arrival: Arrival, claims: dict[bytes, tuple[bytes, Source]]) -> None:
        """Refuse an id that another document of this run has. A mere repeat is harmless."""
        key, name = digest(arrival.document.id), arrival.document.id
        content, first = self._claims.get(key) or claims.setdefault(key, (arrival.source_hash, source))
        if content != arrival.source_hash:
            places = " and ".join(dict.fromkeys([first.name, source.name]))
            raise CoLMLMError(
                f"Two different documents in {places} have the id {name!r}. Give each its own, or use --id-column ''."
            )

    def check_owner(self, source: Source, arrival: Arrival, released: set[bytes | None]) -> None:
        """Refuse to replace another source's document, unless that source has given the id up."""
        head = arrival.stored
        if not head or arrival.unchanged or head.source == source_key(source):
            return
        if head.number in self._owned or not (self.moved or head.source in released):
            with self.store.reading() as db:
                owner = read_texts(db, head.number)[2].get("source", "rows given in Python")
            raise CoLMLMError(
                f"{source.name}: the id {arrival.document.id!r} already belongs to a document from another source "
                f"({owner}). Use another id or path, or --moved if it is the same source in a new place."
            )

    def check_streamed(self, source: Source, arrival: Arrival) -> None:
        self.check_claim(source, arrival, self._claims)
        self.check_owner(source, arrival, set())

    def take(self, found: Found, sync: bool) -> None:
        """Read through each source that can be read twice, so that a faulty one is left out whole."""
        seen: set[int] = set()
        foreign: list[tuple[Source, Arrival]] = []
        for source in found.sources:
            claims: dict[bytes, tuple[bytes, Source]] = {}
            try:
                characters = 0
                for arrival in self.arrivals(source) if source.repeatable else ():
                    self.check_claim(source, arrival, claims)
                    characters += 0 if arrival.unchanged else len(arrival.document.text)
                    if arrival.stored:
                        seen.add(arrival.stored.number)
                        if arrival.stored.source == source_key(source):
                            self._owned.add(arrival.stored.number)
                        elif not arrival.unchanged:
                            foreign.append((source, arrival))
            except CoLMLMError as error:
                self.problems.append(str(error))
                continue
            self._claims |= claims
            self.characters += characters
            self.sources.append(source)

        released = {source_key(source) for source in self.sources if source.repeatable and source.key}
        with self.store.reading() as db:
            present = {source_key(source) for source in found.sources}
            for folder in found.folders if sync else ():
                under = db.execute("SELECT source FROM folders WHERE folder = ?", (digest(str(folder)),))
                released |= {key for (key,) in under} - present
        for source, arrival in foreign:
            try:
                self.check_owner(source, arrival, released)
            except CoLMLMError as error:
                if source in self.sources:
                    self.problems.append(str(error))
                    self.sources.remove(source)
                    released.discard(source_key(source))
        with self.store.reading() as db:
            heads = [head for key in released for head in _heads(db, "source", key)]
        self.vanished = {
            head.number: head for head in heads if head.number not in seen and self._in_shard(head.id_hash)
        }
