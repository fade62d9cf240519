"""Plain text and Markdown."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from colmlm_hf.corpus.documents import MAX_DOCUMENT_CHARACTERS
from colmlm_hf.indexing.readers.cells import table_lines
from colmlm_hf.indexing.readers.files import File
from colmlm_hf.indexing.readers.source import Prose
from colmlm_hf.indexing.readers.text import one_line, whole_text

_FRONT_MATTER = re.compile(r"---[ \t]*\n(\S.{0,20000}?)\n(?:---|\.\.\.)[ \t]*(?:\n+|\Z)", re.DOTALL)


def read_plain(file: File) -> Prose:
    return Prose(whole_text(file, MAX_DOCUMENT_CHARACTERS))


def _without_front_matter(text: str) -> Prose:
    import yaml

    if not (match := _FRONT_MATTER.match(text)):
        return Prose(text)
    try:
        fields = yaml.load(match[1], yaml.BaseLoader)  # every value stays a string
    except yaml.YAMLError:
        fields = None
    if not isinstance(fields, dict):  # text between two rules
        return Prose(text)
    title = next((value for key, value in fields.items() if key.casefold() == "title"), "")
    return Prose(text[match.end() :], title if isinstance(title, str) else "")


def _words(tokens: Sequence[Any]) -> Iterator[str]:
    for token in tokens:
        if token.children:
            yield from _words(token.children)
        elif token.type != "html_inline":
            yield token.content
        elif token.content.lower().startswith("<br"):
            yield " "


def read_markdown(file: File) -> Prose:
    return from_markdown(read_plain(file).text)


def from_markdown(source: str) -> Prose:
    """Underlined headings and tables are rewritten, and everything else stays as it was written."""
    from markdown_it import MarkdownIt

    text, title, _ = _without_front_matter(source)
    tokens = MarkdownIt().enable("table").disable("inline").parse(text)
    inline = MarkdownIt()
    lines: list[str | None] = [*text.split("\n")]
    grid: list[list[str]] | None = None
    start = end = 0

    def rewrite(start: int, end: int, new: str) -> None:
        lines[start:end] = [new, *[None] * (end - start - 1)]

    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.markup in ("=", "-") and token.map and not token.level:
            rewrite(token.map[0], token.map[1], f"{'#' * int(token.tag[1])} {one_line(tokens[index + 1].content)}")
        elif token.type == "table_open" and token.map:
            grid, (start, end) = [], token.map
        elif grid is None:
            continue
        elif token.type == "tr_open":
            grid.append([])
        elif token.type == "inline":
            grid[-1].append("".join(_words(inline.parseInline(token.content))))
        elif token.type == "table_close":
            rewrite(start, end, table_lines(grid, labels_left=len(grid[0]) == 2 and not any(grid[0])))
            grid = None
    return Prose("\n".join(line for line in lines if line is not None), title)
