"""From a grid of cells to rows: finding the header under whatever stands above it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from statistics import median_high
from typing import NamedTuple

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.columns import Row, listed, plain_name
from colmlm_hf.indexing.readers.text import one_line

SAMPLE_ROWS = 100
_MAX_ROWS_ABOVE = 12
_NUMBER = re.compile(r"[-+$€£]?\d[\d.,:/ %-]*")


class _Line(NamedTuple):
    number: int
    cells: list[str]
    filled: list[str]
    after_blank: bool


def _filled_lines(grid: Iterable[tuple[int, list[str]]]) -> Iterator[_Line]:
    after_blank = False
    for number, cells in grid:
        cells = [cell.strip() for cell in cells]
        if filled := [cell for cell in cells if cell]:
            yield _Line(number, cells, filled, after_blank)
        after_blank = not filled


def _header_index(sample: list[_Line], names: Collection[str]) -> int:
    width = median_high(len(line.filled) for line in sample)

    def is_named(line: _Line) -> bool:
        return any(plain_name(cell) in names for cell in line.filled)

    def gives_way(line: _Line, later: _Line) -> bool:
        if any(map(_NUMBER.fullmatch, later.filled)):
            return False
        fuller = len(later.filled) > len(line.filled)
        if is_named(line) and 2 * len(line.filled) >= width:
            return fuller and is_named(later)
        if width == 1 and is_named(later):
            return True
        return is_named(later) + fuller + later.after_blank > 1  # any one sign also occurs among data rows

    top = sample[:_MAX_ROWS_ABOVE]
    for index, line in enumerate(top):
        wide_enough = is_named(line) or 2 * len(line.filled) > width
        if wide_enough and not any(gives_way(line, later) for later in top[index + 1 :]):
            return index
    return next(index for index, line in enumerate(sample) if len(line.filled) >= width)


def _looks_like_data(header: _Line, below: _Line) -> bool:
    """It has numbers, each written like the one below it. Years as column names are not."""
    pairs = [pair for pair in zip(header.cells, below.cells, strict=False) if _NUMBER.fullmatch(pair[0])]
    return bool(pairs) and all(re.sub(r"\d", "0", one) == re.sub(r"\d", "0", other) for one, other in pairs)


def table_rows(
    grid: Iterable[tuple[int, list[str]]],
    place: str,
    names: Collection[str],
    warn: Callable[[str], None],
    sheet: str | None = None,
) -> Iterator[Row]:
    """`grid` has numbered lines, `place` precedes a number in messages, and `names` are likely column names."""
    rest = _filled_lines(grid)
    if not (sample := list(islice(rest, SAMPLE_ROWS))):
        return
    index = _header_index(sample, names)
    header, below = sample[index], sample[index + 1 :]
    where = f"{place} {header.number}"
    if below and _looks_like_data(header, below[0]) and not any(plain_name(cell) in names for cell in header.filled):
        raise CoLMLMError(f"{where} looks like data, not column names. Add a row of names above it.")
    if repeated := [name for name, count in Counter(map(one_line, header.filled)).items() if count > 1]:
        raise CoLMLMError(f"{where}: several columns are named {listed(repeated)}. Give each its own name.")
    if any(len(line.filled) > 1 for line in sample[:index]):
        warn(f"{where} is taken as the header, and the rows above it are left out.")
    if sheet and not below:
        warn(f"{where} is taken as a header with no rows under it, so the sheet is left out.")
    columns = [one_line(cell) for cell in header.cells]
    # pandas and R write row numbers under an empty name.
    numbered = not columns[0] and all(line.cells[0].isdigit() for line in below)
    for line in chain(below, rest):
        if line.filled == header.filled:  # as where exports were joined
            continue
        if sheet is None and any(line.cells[len(columns) :]):
            raise CoLMLMError(
                f"{place} {line.number} has {len(line.cells)} cells, but the header has {len(columns)}. "
                "Put quotes around a value that holds the separator."
            )
        values = dict.fromkeys(filter(None, columns), "")
        for position, cell in enumerate(line.cells):
            if cell and (position or not numbered):
                values["".join(columns[position : position + 1]) or f"Column {position + 1}"] = cell
        yield Row(f"{place} {line.number}", values, True, sheet)
