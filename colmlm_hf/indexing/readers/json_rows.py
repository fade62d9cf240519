"""JSON and JSON Lines."""

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from colmlm_hf.corpus.documents import Document, parse_document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.columns import Row, listed, plain_name
from colmlm_hf.indexing.readers.files import File, gist
from colmlm_hf.indexing.readers.text import joined, lines, read_text


def parse_json(text: str, name: str, line: int | None = None) -> Any:
    """`text` is the whole of the file `name`, or its line number `line`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        remedy = "Write one whole object on each line." if line else "Correct it."
        raise CoLMLMError(
            f"{name}, line {line or error.lineno}: not valid JSON ({error.msg}, column {error.colno}). {remedy}"
        ) from None
    except (RecursionError, ValueError) as error:
        raise CoLMLMError(f"{name}, line {line or 1}: the JSON cannot be read ({gist(error)}). Simplify it.") from None


def _line_rows(texts: Iterable[str], file: File) -> Iterator[Row]:
    for number, text in enumerate(texts, 1):
        if text := text.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
            try:
                values = parse_json(text, file.name, number)
            except CoLMLMError as error:
                file.options.refuse(error)
            else:
                yield Row(f"{file.name}, line {number}", values)


def json_rows(file: File, names: Collection[str]) -> Iterator[Row]:
    """The rows of either layout, since files often have the other's suffix. `names` are columns that mark a row."""
    rest, head, filled = lines(file), list[str](), list[str]()
    for line in rest:
        head.append(line if line.strip() else "\n")
        if line.strip() and len(filled := [*filled, line.strip()]) == 2:
            break
    if not filled:
        return
    first, named_lines = filled[0], file.suffix != ".json"
    one_a_line = len(filled) == 2 and first.startswith("{") and first.endswith("}") and filled[1].startswith("{")
    if one_a_line or (named_lines and first != "{" and not first.startswith("[")):
        yield from _line_rows(chain(head, rest), file)
        return
    file.check_size()
    content = parse_json(joined(chain(head, rest), file.name), file.name)
    if isinstance(content, dict) and not any(plain_name(key) in names for key in _scalar_keys(content)):
        lists = [key for key, value in content.items() if _is_rows(value)]
        if len(lists) > 1:
            raise CoLMLMError(f"{file.name} holds several lists of rows: {listed(lists)}. Save each as its own file.")
        if lists or [type(value) for value in content.values()] == [list]:
            content = content[(lists or list(content))[0]]
    if not isinstance(content, list):
        yield Row(file.name, content)
        return
    for number, values in enumerate(content, 1):
        yield Row(f"{file.name}, item {number}", values)


def _scalar_keys(content: dict[str, Any]) -> Iterator[str]:
    return (key for key, value in content.items() if not isinstance(value, list))


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def read_object(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(read_text(path))}
    except (json.JSONDecodeError, RecursionError, TypeError) as error:
        raise CoLMLMError(f"{path} is not one JSON object: {error}. Correct it.") from None


def read_corpus(path: Path) -> list[Document]:
    """A JSON Lines file of corpus rows, exactly as written."""
    file = File(path)
    return [parse_document(row.values, row.where) for row in _line_rows(lines(file), file)]
