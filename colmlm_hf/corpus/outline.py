"""The headings of a text, written as in Markdown, and which of them stand above a place in it."""

import re
from bisect import bisect_right
from typing import NamedTuple

_HEADING_OR_CODE = re.compile(
    r"^(?P<fence>```|~~~)(?s:.*?)(?:^(?P=fence)|\Z)|^(?P<marks>#{1,6})[^\S\n]+(?P<text>\S.{0,199})$", re.MULTILINE
)


class Heading(NamedTuple):
    start: int
    text_start: int
    end: int
    level: int


class Outline:
    def __init__(self, text: str) -> None:
        self.text = text
        self.headings = [
            Heading(match.start(), match.start("text"), match.start("text") + len(match["text"].rstrip()), len(marks))
            for match in (_HEADING_OR_CODE.finditer(text) if "#" in text else ())
            if (marks := match["marks"])
        ]
        self._paths: list[list[Heading]] = [[]]
        for heading in self.headings:
            self._paths.append([*(outer for outer in self._paths[-1] if outer.level < heading.level), heading])

    def above(self, offset: int) -> list[Heading]:
        """The headings of the sections that hold `offset`, outermost first, without one that it is itself part of."""
        path = self._paths[bisect_right(self.headings, offset, key=lambda heading: heading.start)]
        return [heading for heading in path if heading.end <= offset]

    def lines_above(self, offset: int, title: str) -> list[str]:
        """Those headings as written, but for one that repeats the title."""
        return [
            self.text[heading.start : heading.end]
            for heading in self.above(offset)
            if self.text[heading.text_start : heading.end] != title
        ]
