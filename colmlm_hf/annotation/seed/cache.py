"""Replies on disk, one file each, so that none is paid for twice."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.resources import home


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def default_folder() -> Path:
    """Not in a cache folder, which people clear: replies cost money."""
    return home() / "replies"


class ReplyCache:
    def __init__(self, folder: str | None) -> None:
        self.folder = Path(folder or default_folder()).expanduser().absolute()

    def _path(self, key: str, suffix: str) -> Path:
        return self.folder / key[:2] / f"{key[2:]}{suffix}"

    def get(self, key: str) -> str | None:
        try:
            return str(json.loads(self._path(key, ".json").read_bytes())["reply"])
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def put(self, key: str, reply: str) -> None:
        """Call inside `claim(key)`."""
        partial = self._path(key, ".partial")
        partial.write_text(json.dumps({"reply": reply}), encoding="ascii")
        partial.replace(self._path(key, ".json"))

    def has_failed(self, key: str) -> bool:
        return self._path(key, ".failed").exists()

    def note_failure(self, key: str) -> None:
        """Call inside `claim(key)`."""
        self._path(key, ".failed").touch()

    @contextmanager
    def claim(self, key: str) -> Iterator[None]:
        """Keeps other threads and processes from asking for the same reply meanwhile."""
        lock = self._path(key, ".lock")
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock):
                yield
        except OSError as error:
            raise CoLMLMError(
                f"Cannot keep replies in {self.folder}: {error.strerror}. Set COLMLM_HOME or cache_dir to a writable "
                "folder."
            ) from None
        # Once the reply is there, whoever still waits for the lock only reads.
        if self._path(key, ".json").exists():
            with suppress(OSError):
                lock.unlink()
