"""CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.columns import Row, plain_name
from colmlm_hf.indexing.readers.files import File
from colmlm_hf.indexing.readers.header import SAMPLE_ROWS, table_rows
from colmlm_hf.indexing.readers.text import MAX_LINE_CHARACTERS, lines

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\s*', re.IGNORECASE)


def _agreement(sample: list[str], separator: str) -> tuple[int, int]:
    """How many rows share the commonest width above one, and that width."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):  # the wrong separator, or a sample that ends inside quotes
        for cells in csv.reader(sample, delimiter=separator, skipinitialspace=True, strict=True):
            widths[len(cells)] += 1
    return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))


def _separator(sample: list[str], names: Collection[str], usual: str) -> str:
    # Not `csv.Sniffer`, which a title above the header, or a single column of prose, leads to pick a letter.
    for line in sample:
        if any(separator in line for separator in _SEPARATORS):
            break
        if plain_name(line.strip().strip('"')) in names:
            return _ONE_COLUMN
    return max(usual + _SEPARATORS, key=lambda separator: _agreement(sample, separator))


def _grid(texts: Iterable[str], separator: str, name: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            if cells != ["```"]:  # the end of a table copied from a chat
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise CoLMLMError(
            f'{name}, line {number}: the row cannot be read ({error}). Close each quote, and write " as "" inside one.'
        ) from None


def delimited_rows(file: File, names: Collection[str], usual: str = ",") -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    rest = lines(file)
    sample = list(islice(rest, SAMPLE_ROWS))
    if declared := _SEPARATOR_LINE.fullmatch("".join(sample[:1])):
        separator, sample[0] = declared[1], "\n"
    else:
        separator = _separator(sample, names, usual)
    yield from table_rows(_grid(chain(sample, rest), separator, file.name), f"{file.name}, line", names, file.warn)
