"""The text around a fact, in the parts that a ranker tells apart."""

from typing import NamedTuple

from colmlm_hf.corpus.outline import Outline

_EARLIER_CHARACTERS, _WIDE_CHARACTERS, _HEADING_REACH = 300, 4000, 20_000


class Surroundings(NamedTuple):
    title: str
    headings: str  # innermost first
    earlier: str  # the end of what precedes its sentence
    left: str
    value: str
    right: str
    before: str  # some pages of the text on either side of the value
    after: str

    @classmethod
    def of(cls, title: str, text: str, span: tuple[int, int], sentence: tuple[int, int]) -> "Surroundings":
        (start, end), (first, last) = span, sentence
        above = text[max(0, first - _HEADING_REACH) : first]
        headings = " ".join(reversed(Outline(above).lines_above(len(above), title)))
        near = above[-_EARLIER_CHARACTERS:], text[first:start], text[start:end], text[end:last]
        wide = text[max(0, start - _WIDE_CHARACTERS) : start], text[end : end + _WIDE_CHARACTERS]
        return cls(title, headings, *near, *wide)
