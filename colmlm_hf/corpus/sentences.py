"""Sentence boundaries, for citations, windows and keys."""

import re
from bisect import bisect_right

_BOUNDARY = re.compile(
    r"""(?P<stop>[.!?]["'”’)\]]{0,3}\s+)"""
    r"|[。！？]\s*"
    r"|\n[ \t\r]*\n\s*"
    r"|\n(?=[ \t]{0,8}(?:[-*•#|]|\d{1,3}[.)]\s))"  # a single line break is hard wrapping, except before a list item
)
_HEADING_LINE = re.compile(r"^#{1,6} .{1,200}\n(?=\S)", re.MULTILINE)
ABBREVIATIONS = (
    "Mr|Mrs|Ms|Dr|Prof|St|Mt|Ft|Jr|Sr|Gen|Col|Lt|Sgt|Capt|Rev|Hon|Gov|Sen|Rep|Bros|No|Vol|vs|ca|approx"
    "|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sep|Sept|Oct|Nov|Dec"
)
_ENDS_IN_ABBREVIATION = re.compile(rf"(?<![\w°'’])(?:[^\W\d_]|{ABBREVIATIONS})\.$")

# Text with no punctuation still gets citations and keys of a useful size.
_MAX_REACH = 400


class Sentences:
    """The sentences of one text."""

    def __init__(self, text: str) -> None:
        self.text = text
        starts = {0, *(match.end() for match in _BOUNDARY.finditer(text) if _ends_sentence(text, match))}
        self.starts = sorted(starts.union(match.end() for match in _HEADING_LINE.finditer(text)))

    def around(self, start: int, end: int) -> tuple[int, int]:
        """The offsets of the sentence, or sentences, that hold `text[start:end]`."""
        first = self.starts[bisect_right(self.starts, start) - 1]
        following = bisect_right(self.starts, end - 1)
        last = self.starts[following] if following < len(self.starts) else len(self.text)
        first, last = max(first, start - _MAX_REACH), min(last, end + _MAX_REACH)
        return start - len(self.text[first:start].lstrip()), end + len(self.text[end:last].rstrip())


def _ends_sentence(text: str, match: re.Match[str]) -> bool:
    if match.end() == len(text):
        return False
    if not match["stop"] or match[0].count("\n") > 1:
        return True
    abbreviated = _ENDS_IN_ABBREVIATION.search(text, max(0, match.start() - 8), match.start() + 1)
    return not abbreviated and not text[match.end()].islower()
