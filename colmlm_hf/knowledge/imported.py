"""An index in the layout of the paper's release, read where it lies: a FAISS file, a map of its ids, and the values.

Fact `n` is FAISS's id `n - 1`. The files are never written to; deletions and corrections are kept in the base's folder.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.backend import load_faiss, read_index
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.store import Store

FOLDER = "imported"
LINES_APART = 1024  # of those lines of a text map whose offsets are stored
TABLES = """
CREATE TABLE lines (number INTEGER PRIMARY KEY, offset INTEGER NOT NULL);
CREATE TABLE changes (entry_id TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;  -- a null value hides the entry
"""
_REMEDY = "Put it back, or run `colmlm kb import` again."


@contextmanager
def read_only(path: str | Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro&immutable=1", uri=True)) as db:
            yield db
    except sqlite3.DatabaseError as error:
        raise CoLMLMError(f"Cannot read {path}: {error}. Download it again.") from error


def open_index(path: str | Path) -> Any:
    faiss = load_faiss()
    flags = faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY
    return read_index(Path(path), "Download it again.", flags)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def document_of(entry_id: str) -> str:
    return entry_id.rpartition("_fact")[0] or entry_id


class ImportedIndex:
    """`layout` has the files `index`, `ids` and `values` with their `sizes`, the `id_table` if the map is a database,
    the number of `entries`, the `last_fact` and the default `nprobe`."""

    def __init__(self, folder: Path, layout: Mapping[str, Any], access: str) -> None:
        self.layout, self.last_fact, self._own = layout, layout["last_fact"], Store(folder / FOLDER, access)
        self._check_sizes()

    def _check_sizes(self) -> None:
        """Touching the lost end of a mapped file would kill the process."""
        for part, size in self.layout["sizes"].items():
            if not (path := Path(self.layout[part])).is_file() or path.stat().st_size != size:
                raise CoLMLMError(f"{path} has been moved or changed since it was imported. {_REMEDY}")

    @cached_property
    def _index(self) -> Any:
        return open_index(self.layout["index"])

    def __len__(self) -> int:
        with self._own.reading() as db:
            return self.layout["entries"] - db.execute("SELECT count(*) FROM changes WHERE value IS NULL").fetchone()[0]

    def count_edited(self) -> int:
        with self._own.reading() as db:
            return db.execute("SELECT count(value) FROM changes").fetchone()[0]

    def _entries(self, first: int) -> Iterator[tuple[int, str]]:
        """(fact id, entry id), in order from the fact `first` on."""
        if table := self.layout["id_table"]:
            name, number, entry = map(quoted, table)
            with read_only(self.layout["ids"]) as db:
                query = f"SELECT {number} + 1, {entry} FROM {name} WHERE {number} >= ? ORDER BY {number}"
                yield from db.execute(query, (first - 1,))
            return
        known = (first - 1) // LINES_APART * LINES_APART
        with self._own.reading() as db:
            (offset,) = db.execute("SELECT offset FROM lines WHERE number = ?", (known,)).fetchone()
        with Path(self.layout["ids"]).open("rb") as file:
            file.seek(offset)
            for fact, line in enumerate(islice(file, first - 1 - known, self.last_fact - known), first):
                yield fact, line.decode("utf-8-sig").strip()

    def entry_id(self, fact_id: int) -> str | None:
        found = next(self._entries(fact_id), None) if 0 < fact_id <= self.last_fact else None
        return found[1] if found and found[0] == fact_id else None

    def _cited(self, entries: Iterable[tuple[int, str | None]]) -> Iterator[Record | None]:
        """None for an entry that is hidden, or has no value."""
        entries = list(entries)
        with self._own.reading() as db:
            query = "SELECT entry_id, value FROM changes WHERE entry_id = ?"
            changes = dict(row for _, entry in entries for row in db.execute(query, (entry,)))
        with read_only(self.layout["values"]) as db:
            for fact_id, entry in entries:
                row = db.execute("SELECT data FROM entries WHERE entry_id = ?", (entry,)).fetchone()
                try:
                    # Not stripped: the model was trained to read a value with its own leading space.
                    value = changes[entry] if entry in changes else row and json.loads(row[0])["fact_span"] + ""
                except (KeyError, TypeError, ValueError):
                    raise CoLMLMError(
                        f"The entry {entry} of {self.layout['values']} has no fact_span. {_REMEDY}"
                    ) from None
                if entry is None or not (value or "").strip():
                    yield None
                    continue
                place = {"title": "", "sentence": None, "start": None, "end": None, "metadata": {"entry_id": entry}}
                edits = {"edited": entry in changes, "sentence_edited": False}
                yield Record(fact_id=fact_id, value=value, document_id=document_of(entry), **place, **edits)

    def citation(self, fact_id: int) -> Record | None:
        return next(self._cited([(fact_id, self.entry_id(fact_id))]))

    def entries_of(self, document_id: str) -> list[str]:
        with read_only(self.layout["values"]) as db:
            query = "SELECT entry_id FROM entries WHERE entry_id >= ? AND entry_id < ?"
            rows = db.execute(query, (f"{document_id}_fact", f"{document_id}_facu"))
            return [entry for (entry,) in rows if document_of(entry) == document_id]

    def facts(self, document_id: str | None) -> Iterator[Record]:
        """Nothing maps an entry back to its fact, so finding a document's reads the map until it has them all."""
        entries = self._entries(1)
        if document_id is not None:
            wanted = set(self.entries_of(document_id))
            entries = islice((one for one in entries if one[1] in wanted), len(wanted))
        while some := list(islice(entries, 256)):
            yield from filter(None, self._cited(some))

    def change(self, values: Mapping[str, str | None]) -> int:
        """Give entries new values, or hide them. Returns how many were not hidden before."""
        with self._own.connection() as db:
            db.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA; BEGIN IMMEDIATE")
            query = "SELECT count(*) FROM changes WHERE entry_id = ? AND value IS NULL"
            hidden = sum(db.execute(query, (entry,)).fetchone()[0] for entry in values)
            db.executemany("INSERT OR REPLACE INTO changes VALUES (?, ?)", values.items())
            db.commit()
        return len(values) - hidden

    def search(self, query: np.ndarray, k: int, nprobe: int | None) -> list[Record]:
        """Hidden entries are known only once found, so the search goes deeper until it has enough others."""
        self._check_sizes()
        faiss, index = load_faiss(), self._index
        ivf = faiss.try_extract_index_ivf(index)
        depth, lists, cited = k, nprobe or self.layout["nprobe"], dict[int, Record | None]()
        while True:
            options = faiss.SearchParametersIVF(nprobe=lists) if ivf else None
            (distances,), (ids,) = index.search(query[None], depth, params=options)
            scores = distances if index.metric_type == faiss.METRIC_INNER_PRODUCT else 1 - distances / 2
            found = {fact: score for fact, score in zip((ids + 1).tolist(), scores.tolist(), strict=True) if fact}
            new = [fact for fact in found if fact not in cited]
            cited.update(zip(new, self._cited((fact, self.entry_id(fact)) for fact in new), strict=True))
            best = [Record(one, score=score, approximate=True) for fact, score in found.items() if (one := cited[fact])]
            if len(best) >= k or (len(found) < depth and not (ivf and lists < ivf.nlist)):
                return best[:k]
            depth, lists = (depth * 4, lists) if len(found) == depth else (depth, lists * 4)
