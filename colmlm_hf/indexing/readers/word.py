"""Word documents."""

import re
from collections.abc import Iterator
from typing import Any

from colmlm_hf.indexing.readers.cells import table_lines
from colmlm_hf.indexing.readers.files import File, require
from colmlm_hf.indexing.readers.source import Prose
from colmlm_hf.indexing.readers.text import one_line

# python-docx's own iterators pass over content controls, text boxes and tracked insertions.
_CURRENT = "not(ancestor::w:del or ancestor::w:moveFrom or ancestor::*[local-name()='Fallback'])"
_BLOCKS = f".//*[self::w:p or self::w:tbl][not(ancestor::w:tbl)][{_CURRENT}]"


def _text(paragraph: Any) -> str:
    runs = paragraph.xpath(f".//w:r[{_CURRENT}]")
    return "".join(run.text for run in runs if next(run.iterancestors(paragraph.tag)) is paragraph)


def _table_text(table: Any) -> str:
    rows = [row.cells for row in table.rows]
    grid = [
        [""] * row.grid_cols_before + [" ".join(map(_text, cell._tc.xpath(".//w:p"))) for cell in cells]
        for row, cells in zip(table.rows, rows, strict=True)
    ]
    bold = [[any(run.bold for one in cell.paragraphs for run in one.runs) for cell in cells] for cells in rows]
    return table_lines(grid, labels_left=all(row == [True, False] for row in bold))


def _style_names(style: Any) -> list[str]:
    """A style's name and those of the styles that it is based on."""
    names: list[str] = []
    while style is not None and (name := style.name or "") not in names:
        names.append(name)
        style = style.base_style
    return names


def _blocks(docx: Any, document: Any) -> Iterator[str]:
    styles = {style.style_id: _style_names(style) for style in document.styles if hasattr(style, "base_style")}
    for element in document.element.body.xpath(_BLOCKS):
        if element.tag.endswith("}tbl"):
            yield _table_text(docx.table.Table(element, document))
        elif text := _text(element).strip():
            names = "\n".join(styles.get(element.style, []))
            if heading := re.search(r"^(?:Title|Heading (\d))$", names, re.MULTILINE | re.IGNORECASE):
                yield f"{'#' * min(int(heading[1] or 1), 6)} {one_line(text)}"
            elif re.match("List (Bullet|Number)", names) or element.xpath("./w:pPr/w:numPr"):
                yield f"- {text}"
            else:
                yield text


def read_word(file: File) -> Prose:
    docx = require("docx", "documents", file.name)
    with file.open() as stream:
        file.check_archive(stream)
        return Prose("\n\n".join(filter(None, _blocks(docx, docx.Document(stream)))))
