"""A table's row as a sentence that keeps its column names."""

import datetime
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from numbers import Number
from typing import Any
from uuid import UUID

from colmlm_hf.indexing.readers.text import one_line

_WRITABLE = (str, Number, datetime.date, datetime.time, datetime.timedelta, UUID)
_NO_VALUE = re.compile(r"NaN|nan|NaT|NULL|null|[Nn]/[Aa]|[-–—]|#N/A|#(?:DIV/0|NULL|NUM|REF|VALUE)!|#NAME\?")


def cell_text(value: Any) -> str:
    """A typed value as it would stand in a CSV file, which has no images, bytes or NaN."""
    if not isinstance(value, _WRITABLE) or value != value:
        return ""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e16 else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def named_cells(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """A nested object's fields are named after their parents, and a list's items each after the list."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from named_cells(f"{name} {key}", inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from named_cells(name, inner)
    else:
        yield name, cell_text(value)


def row_sentence(cells: Iterable[tuple[str, str]]) -> tuple[str, list[tuple[int, int]]]:
    """The text "Name: Mira; Born: 1961." and the offsets of its values. Cells with no value are left out."""
    parts: list[str] = []
    spans, length, previous = [], 0, ""
    for name, value in cells:
        name, value = one_line(name).removesuffix(":"), one_line(value)
        if not value or _NO_VALUE.fullmatch(value):
            continue
        lead = ", " if name and name == previous else ("; " if parts else "") + (f"{name}: " if name else "")
        parts += [lead, value]
        length, previous = length + len(lead) + len(value), name
        spans.append((length - len(value), length))
    text = "".join(parts)
    return text + "." if text and not text.endswith((".", "!", "?")) else text, spans


def table_lines(grid: Sequence[Sequence[str]], labels_left: bool = False) -> str:
    """A table inside a document, as one list line a row. A merged cell is given in each place that it covers.

    The first row has the column names, unless `labels_left` says that each row starts with its own name.
    """
    rows = [[one_line(cell) for cell in row] for row in grid if any(cell.strip() for cell in row)]
    labels_left = labels_left or all(len(row) == 2 and row[0].endswith(":") for row in rows)
    header: list[str] | None = None
    lines = []
    for row in rows:
        cells: Iterable[tuple[str, str]]
        # A caption merged across the table, or a single column. Short cells may be equal by chance.
        if len(set(row)) == 1 and (header is None or (len(row) > 1 and len(row[0]) > 12)):
            cells = [("", row[0])]
        elif labels_left:
            cells = [(row[0], cell) for cell in dict.fromkeys(row[1:])]
        elif header is None and row is not rows[-1]:
            header = row
            continue
        else:
            cells = zip_longest(header or [], row, fillvalue="")
        if sentence := row_sentence(cells)[0]:
            lines.append(f"- {sentence}")
    return "\n".join(lines)
