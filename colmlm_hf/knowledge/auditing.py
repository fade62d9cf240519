"""Searching everything that a base stores for a piece of text."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from colmlm_hf.knowledge.manifest import STORE
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import all_texts, read_texts
from colmlm_hf.knowledge.store import Store, turn_at

MIN_BYTES = 6  # any shorter text turns up by chance among the bytes of keys
_BLOCK = 1 << 24


def _plain(text: str) -> str:
    return (
        text.lower()
        if text.isascii()
        else re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text).casefold())
    )


def in_documents(store: Store, text: str) -> Iterator[Record]:
    """Whatever the case and accents, and with any spacing, hyphen or underscore between the words."""
    words = _plain(text).split()
    edge = r"(?<![^\W_])", r"(?![^\W_])"
    pattern = r"(?:[\s_.-]|\\n)*".join(map(re.escape, words))
    wanted = re.compile(pattern.join(edge) if len(text.encode()) < MIN_BYTES else pattern)
    for number, whole in all_texts(store):
        if wanted.search(_plain(whole)):
            with store.reading() as db:
                parts = dict(zip(("id", "title", "metadata", "text"), read_texts(db, number), strict=True))
            places = [place for place, part in parts.items() if wanted.search(_plain(str(part)))]
            yield Record(document_id=parts["id"], file=None, place=" and ".join(places) or "metadata or a fact's query")


def _holds(path: Path, spellings: set[bytes]) -> bool:
    overlap, block = max(map(len, spellings)), b""
    with path.open("rb") as file:
        while more := file.read(_BLOCK):
            block = block[-overlap:] + more.lower()
            if any(spelling in block for spelling in spellings):
                return True
    return False


def in_files(folder: Path, text: str, model_folder: str) -> Iterator[Record]:
    """The model's folder is left out: it was written before any document, and its vocabulary has most words."""
    cases = (text, text.lower(), text.upper(), text.title())
    spellings = {unicodedata.normalize(form, one).encode().lower() for one in cases for form in ("NFC", "NFD")}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and model_folder not in path.relative_to(folder).parts:
            # Closing a file drops the locks that this process has on it, so no transaction may be open.
            with turn_at(folder / STORE):
                named = _plain(text) in _plain(str(path.relative_to(folder)))
                found = named or _holds(path, spellings)
            if found:
                yield Record(document_id=None, file=str(path), place="name" if named else "bytes")
