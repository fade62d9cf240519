"""Excel workbooks: each visible sheet is a table."""

import re
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from colmlm_hf.indexing.readers.cells import cell_text
from colmlm_hf.indexing.readers.columns import Row
from colmlm_hf.indexing.readers.files import File, require
from colmlm_hf.indexing.readers.header import table_rows

MAX_WORKBOOK_BYTES = 2_000_000_000  # unpacked; a sheet's rows are streamed


def _shown(cell: Any) -> str:
    """The stored value, except where the format changes its meaning: percentages and leading zeros."""
    if type(cell.value) in (int, float):
        if re.fullmatch(r"[0#,.]+ ?%", cell.number_format):
            return cell_text(cell.value * 100) + "%"
        if re.fullmatch(r"00+", cell.number_format):
            return cell_text(cell.value).zfill(len(cell.number_format))
    return cell_text(cell.value)


def excel_rows(file: File, names: Collection[str]) -> Iterator[Row]:
    openpyxl = require("openpyxl", "documents", file.name)
    with file.open() as stream:
        file.check_archive(stream, MAX_WORKBOOK_BYTES)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we do not read
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        for sheet in book.worksheets:
            if sheet.sheet_state != "visible":
                file.warn(f'{file.name}: the hidden sheet "{sheet.title}" is left out. Unhide it to have it read.')
                continue
            sheet.reset_dimensions()  # some programs state a wrong size, which would cut the table short
            grid = enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), 1)
            yield from table_rows(grid, f'{file.name}, sheet "{sheet.title}", row', names, file.warn, sheet.title)
