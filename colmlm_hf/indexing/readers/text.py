"""Reading documents, questions and prompts from files."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import charset_normalizer

from colmlm_hf.corpus.documents import Document, check_text, parse_document
from colmlm_hf.errors import CoLMLMError

_JSON_LINES, _TEXT = (".jsonl", ".ndjson"), (".txt", ".text", ".md")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_MAX_HEADING = 100


def read_text(path: Path) -> str:
    """A file's text with plain line ends. "-" is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise CoLMLMError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Its ranking reads the UTF-8 of "€64" as Windows-1252, so the order of our list decides among those that decode.
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise CoLMLMError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252, or has NUL bytes. Save it as UTF-8.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    # Not `splitlines`, which also cuts at characters that JSON allows inside a string.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", line.strip()


def _json(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise CoLMLMError(
            f"{where}: not valid JSON ({error.msg}, column {error.colno}). Write one whole object on each line."
        ) from None


def read_object(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(read_text(path))}
    except (json.JSONDecodeError, TypeError) as error:
        raise CoLMLMError(f"{path} is not one JSON object: {error}. Correct it.") from None


def read_corpus(path: Path) -> list[Document]:
    return [parse_document(_json(line, where), where) for where, line in _lines(path)]


def _read_text_document(path: Path) -> Document:
    """The title is the first line if that stands alone like a heading, else the file's name."""
    text = read_text(path)
    first, _, rest = text.strip().partition("\n")
    first = " ".join(first.split())
    stands_alone = bool(rest) and not rest.partition("\n")[0].strip() and not first.endswith((".", ":"))
    is_heading = len(first) <= _MAX_HEADING and (first.startswith("# ") or stands_alone)
    title = first.lstrip("# ") if is_heading else path.stem.replace("_", " ").replace("-", " ")
    return parse_document({"id": path.as_posix(), "title": title, "text": text}, str(path))


def read_documents(paths: Sequence[Path]) -> list[Document]:
    """A text file is one document, whose id is its path; a JSON Lines file has one on each line."""
    documents = []
    for path in dict.fromkeys(paths):
        if path.is_dir():
            raise CoLMLMError(f"{path} is a folder. Name its files, such as {path / '*.txt'}.")
        if path.exists() and path.suffix.lower() not in (*_JSON_LINES, *_TEXT, ""):
            raise CoLMLMError(f"Cannot index {path}. Save it as text or JSON Lines: {', '.join(_TEXT + _JSON_LINES)}.")
        found = read_corpus(path) if path.suffix.lower() in _JSON_LINES else [_read_text_document(path)]
        if not any(document.text.strip() for document in found):
            raise CoLMLMError(f"{path} has no text. Leave it out.")
        source = {"source": path.as_posix()}
        documents += [replace(one, metadata={**source, **one.metadata}) for one in found]
    return documents


def read_items(path: Path, field: str) -> list[str]:
    """One item a line: plain text, or a JSON object with `field`."""
    items = []
    for where, line in _lines(path):
        if line.startswith("{"):
            row = _json(line, where)
            if field not in row:
                raise CoLMLMError(f'{where}: no "{field}" among the fields {list(row)}. Add or rename it.')
            line = check_text(row[field], f'{where}: "{field}"')
            if not line.strip():
                raise CoLMLMError(f'{where}: "{field}" is empty. Fill it in, or remove the line.')
        items.append(line)
    if not items:
        raise CoLMLMError(f"{path} is empty. Write one {field} on each line.")
    return items
