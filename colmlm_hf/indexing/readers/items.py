"""The file of questions or prompts that `--input` names."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from colmlm_hf.corpus.documents import check_text
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.columns import ITEM, Row, find_column, listed
from colmlm_hf.indexing.readers.files import File
from colmlm_hf.indexing.readers.formats import BINARY, TABLES, format_named
from colmlm_hf.indexing.readers.json_rows import json_rows, parse_json
from colmlm_hf.indexing.readers.source import ReadOptions
from colmlm_hf.indexing.readers.text import lines, tidy


def item_rows(file: File, names: list[str]) -> Iterator[Row]:
    """The rows of a table or of JSON, else the lines as strings. `names` are columns that mark a header."""
    format = format_named(file.suffix)
    if format in TABLES and format != "jsonl":
        yield from TABLES[format](file, names)
        return
    if format in BINARY:
        raise CoLMLMError(f"Cannot take a {names[0]} from each line of {file.name}. Save it as text or CSV.")
    first = next((line.strip() for line in lines(file) if line.strip()), "")
    if first == "{" or re.fullmatch(r'\[\s*([{"].*)?', first):  # but "[1] Who ...?" is a question
        yield from json_rows(file, names)
        return
    for number, line in enumerate(lines(file), 1):
        if line := line.strip():
            yield Row(f"{file.name}, line {number}", parse_json(line, file.name, number) if line[0] == "{" else line)


def _item(row: Row, names: list[str]) -> str:
    field, value = names[0], row.values
    if isinstance(value, Mapping):
        try:
            column = find_column(list(value), names, f'Rename one to "{field}".')
        except CoLMLMError as error:
            raise CoLMLMError(f"{row.where}: {error}") from None
        if column is None:
            raise CoLMLMError(f'{row.where}: no "{field}" among the fields {listed(value)}. Add or rename it.')
        value = value[column]
    if value is None or not check_text(value, f'{row.where}: "{field}"').strip():
        raise CoLMLMError(f'{row.where}: "{field}" is empty. Fill it in, or remove the line.')
    return tidy(value)


def read_items(path: Path, field: str, encoding: str | None = None) -> list[str]:
    """One item a line, or the `field` of each row of JSON or of a table."""
    file, names = File(path, ReadOptions(encoding=encoding)), list(dict.fromkeys([field, *ITEM]))
    items = [_item(row, names) for row in item_rows(file, names)]
    if not items:
        raise CoLMLMError(f"{file.name} is empty. Write one {field} on each line.")
    return items
