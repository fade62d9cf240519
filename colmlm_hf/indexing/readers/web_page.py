"""HTML. Everything that a page shows is kept but its navigation: article extractors drop lists and short pages."""

import re
import warnings
from typing import Any

from colmlm_hf.indexing.readers.cells import table_lines
from colmlm_hf.indexing.readers.files import File, require
from colmlm_hf.indexing.readers.source import Prose
from colmlm_hf.indexing.readers.text import one_line, whole_text

_NOT_CONTENT = (
    "title, script, style, template, noscript, svg, iframe, nav, button, select, [hidden], body > footer, "
    "[role=navigation], [role=contentinfo], [role=search], a.headerlink"
)
_HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"]
_BLOCKS = [*_HEADINGS, "p", "div", "section", "article", "br", "ul", "ol", "li", "dl", "dt", "dd", "pre"]
_UNMARKED_BLOCKS = "address, aside, blockquote, caption, center, details, figcaption, footer, header, main, summary"
_MAX_SPAN = 100


def _cell_text(cell: Any) -> str:
    for block in cell.find_all(_BLOCKS):
        block.insert_before(" ")
        block.insert_after(" ")
    return str(cell.get_text())


def _span(cell: Any, name: str) -> int:
    value = cell.get(name, "")
    return min(max(int(value), 1), _MAX_SPAN) if value.isdecimal() else 1


def _table_text(table: Any) -> str:
    rows = [cells for row in table.find_all("tr") if (cells := row.find_all(["th", "td"]))]
    places: list[dict[int, str]] = [{} for _ in rows]
    for number, cells in enumerate(rows):
        column = 0
        for cell in cells:
            while column in places[number]:
                column += 1
            covered = dict.fromkeys(range(column, column + _span(cell, "colspan")), _cell_text(cell))
            for place in places[number : number + _span(cell, "rowspan")]:
                place.update(covered)
    grid = [[place.get(column, "") for column in range(max(place) + 1)] for place in places]
    kinds = [[cell.name for cell in cells] for cells in rows]
    while len(grid) > 2 and "td" not in kinds[0] + kinds[1] and len(set(grid[0])) > 1:  # names in several rows
        upper, lower = grid.pop(0), grid[0]
        grid[0] = [" ".join(dict.fromkeys([*upper[column : column + 1], name])) for column, name in enumerate(lower)]
        kinds.pop(0)
    return table_lines(grid, labels_left=next((kind for kind in kinds if len(kind) > 1), []) == ["th", "td"])


def read_html(file: File) -> Prose:
    markdownify, bs4, _ = (require(module, "documents", file.name) for module in ("markdownify", "bs4", "lxml"))
    with warnings.catch_warnings(action="ignore"):  # that it looks like XML, or like a file's name
        page = bs4.BeautifulSoup(whole_text(file), "lxml")
    title = page.title.get_text() if page.title else ""
    for element in page.select(_NOT_CONTENT):
        element.extract()
    if len(headings := page.find_all("h1")) == 1:
        title = one_line(headings[0].get_text()) or title
    for table in page.find_all("table"):
        if table.get("role") == "presentation" or table.find(["table", *_HEADINGS[:3]]):
            continue  # it only lays the page out
        lines = page.new_tag("p")
        lines.string = f"{table.caption.get_text().strip() if table.caption else ''}\n{_table_text(table)}"
        table.replace_with(lines)
    for element in page.select(f"{_UNMARKED_BLOCKS}, td, th"):
        element.name = "div"
    for element in page.find_all("sup"):
        element.insert(0, "^" if element.get_text().strip("-−").isdigit() else "")  # 10² is not 102
    converter = markdownify.MarkdownConverter(
        convert=_BLOCKS, heading_style="atx", bullets="-", escape_asterisks=False, escape_underscores=False
    )
    text = "\n".join(line.rstrip() for line in converter.convert_soup(page).split("\n"))
    return Prose(re.sub(r"\n{3,}", "\n\n", text).strip(), title)
