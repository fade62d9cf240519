"""Transactions on the SQLite file that holds a base's truth, alone or under a layer."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.manifest import STORE

_WAIT_SECONDS = 600  # readers wait while a rewritten store is switched in
FULL_DISK = "Free some disk space and try again; nothing stored is lost."
_REMEDIES = {
    sqlite3.SQLITE_BUSY: "Another process is holding it; try again when that has finished.",
    sqlite3.SQLITE_FULL: FULL_DISK,
    sqlite3.SQLITE_IOERR: f"The disk may be full. {FULL_DISK}",
    sqlite3.SQLITE_READONLY: "Make it writable, or keep changes in a layer (--layer).",
}

# A layer has the tables of a base, and carries on its ids. These views take the tables' names, so that one query
# reads either; writes name `main`.
_LAYERED = "".join(
    f"CREATE TEMP VIEW {table} AS SELECT * FROM base.{table} {shown} UNION ALL SELECT * FROM main.{table};"
    for table, shown in {
        "documents": "WHERE number NOT IN (SELECT number FROM main.hidden)",
        "facts": "WHERE document NOT IN (SELECT number FROM main.hidden)",
        "keys": "WHERE id NOT IN (SELECT id FROM main.dead_keys)",
        "live_keys": "WHERE id NOT IN (SELECT id FROM main.dead_keys)",
        **dict.fromkeys(("texts", "dead_keys", "segments", "folders", "probes"), ""),
    }.items()
)

# A process has one transaction on a file at a time. SQLite's lock is the process's, so threads whose reads overlap
# would keep it for ever and starve writers, and a child forked inside a transaction would believe that it held it.
_turns: dict[str, threading.RLock] = {}
_registry = threading.Lock()


def _before_fork() -> None:
    _registry.acquire()
    for turn in _turns.values():
        turn.acquire()


def _in_parent() -> None:
    for turn in _turns.values():
        turn.release()
    _registry.release()


def _in_child() -> None:
    _turns.clear()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


def turn_at(path: Path) -> threading.RLock:
    name = os.path.realpath(path)
    if name not in _turns:
        with _registry:
            _turns.setdefault(name, threading.RLock())
    return _turns[name]


@dataclass(frozen=True)
class Store:
    """`access` is SQLite's for the base's own file. Readers ask for "rw", to roll back a killed writer's journal."""

    folder: Path
    access: str = "rw"
    layer: Path | None = None

    @property
    def own(self) -> Path:
        """The folder that changes go to."""
        return self.layer or self.folder

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """A connection of its own, so that threads and forked processes share no SQLite state."""
        base, path = f"{(self.folder / STORE).as_uri()}?mode={self.access}", self.own / STORE
        uri = f"{path.as_uri()}?mode=rw" if self.layer else base
        try:
            with turn_at(path), closing(sqlite3.connect(uri, _WAIT_SECONDS, isolation_level=None, uri=True)) as db:
                if self.layer:
                    db.execute("ATTACH ? AS base", (base,))
                    db.executescript(_LAYERED)
                yield db
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            remedy = _REMEDIES.get(code, "Restore the base from a copy, or index its documents into a new one.")
            raise CoLMLMError(f"Cannot use {path}: {error}. {remedy}") from error

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Keep it short: a writer waits for it."""
        with self.connection() as db:
            db.execute("BEGIN")
            yield db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        # A rollback journal and not a write-ahead log: it is gone when the commit returns, with the old text in it.
        with self.connection() as db:
            db.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA; BEGIN IMMEDIATE")
            yield db
            db.execute("UPDATE main.state SET stamp = hex(randomblob(16))")
            db.commit()


def state(db: sqlite3.Connection, column: str) -> Any:
    return db.execute(f"SELECT {column} FROM main.state").fetchone()[0]
