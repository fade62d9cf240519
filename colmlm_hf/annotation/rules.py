"""Spans by rule, for English: quoted titles, identifiers, dates, names, short descriptions, and numbers with units."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from colmlm_hf.annotation.annotator import Annotator, Outcome
from colmlm_hf.annotation.phrases import Phrases
from colmlm_hf.annotation.quantities import DATE, IDENTIFIER, NUMBER, QUOTED
from colmlm_hf.corpus.documents import MAX_VALUE_CHARACTERS, Document, Fact

RULES = "rules"  # in place of a span annotator's name
_MAX_QUOTED_WORDS = 12
_YEAR = re.compile(r"1\d{3}|20\d\d")
_TABLE_ROW = re.compile(r"^- [^:;\n]{1,40}: [^;\n]*; .*", re.MULTILINE)
_COLUMN = re.compile(r"(?:^-|;) ([^:;\n]{1,40}): ", re.MULTILINE)
_LIST_MARKER = re.compile(r"^[ \t#]*(\d{1,3}(?:\.\d{1,3})*)[.)][ \t]", re.MULTILINE)


def _quoted(text: str) -> Iterator[tuple[int, int]]:
    for match in QUOTED.finditer(text):
        inner = match[match.lastindex or 0]
        content = inner.strip().rstrip(",.").rstrip()
        if len(content.split()) <= _MAX_QUOTED_WORDS and "\n\n" not in inner and any(map(str.isalnum, content)):
            start = match.start() + 1 + inner.index(content)
            yield start, start + len(content)


def column_names(text: str) -> Iterator[tuple[int, int]]:
    """Those of the tables that the readers write, which are no facts."""
    for row in _TABLE_ROW.finditer(text):
        yield from (column.span(1) for column in _COLUMN.finditer(text, *row.span()))


def list_markers(text: str) -> list[tuple[int, int]]:
    return [match.span(1) for match in _LIST_MARKER.finditer(text)]


def find_spans(text: str, title: str = "") -> list[tuple[int, int]]:
    """Spans in order, none overlapping. An earlier rule wins where two meet."""
    taken = bytearray(len(text))
    spans = []

    def claim(candidates: Iterable[tuple[int, int]]) -> None:
        for start, end in candidates:
            if end - start <= MAX_VALUE_CHARACTERS and not any(taken[start:end]):
                taken[start:end] = b"\1" * (end - start)
                spans.append((start, end))

    for start, end in column_names(text):
        taken[start:end] = b"\1" * (end - start)
    claim(_quoted(text))
    for pattern in (IDENTIFIER, DATE):
        claim(match.span() for match in pattern.finditer(text))
    markers = {start for start, _ in list_markers(text)}
    numbers = [match.span() for match in NUMBER.finditer(text) if match.start() not in markers]
    # A bare number may be part of a name ("Apollo 11", "R-4808N", "Three Rivers"), so names come before those.
    claim((start, end) for start, end in numbers if _stands_alone(text, start, end))
    claim(Phrases(text, title, taken).spans())
    claim(numbers)
    return _without_subject(sorted(spans), text, title)


def _stands_alone(text: str, start: int, end: int) -> bool:
    number = text[start:end]
    in_a_word = text[start - 1 : start] == "-" and text[start - 2 : start - 1].isupper()
    return not in_a_word and not number[0].isupper() and (not number.isdigit() or bool(_YEAR.fullmatch(number)))


def _without_subject(spans: list[tuple[int, int]], text: str, title: str) -> list[tuple[int, int]]:
    """The title is in every key already, so of the spans that only repeat its words, the first is enough."""
    subject = set(re.findall(r"\w+", title.casefold()))
    repeats = [span for span in spans if set(re.findall(r"\w+", text[slice(*span)].casefold())) <= subject]
    dropped = {span for span in repeats[1:] if not text[slice(*span)].isdigit()}
    return [span for span in spans if span not in dropped]


def with_rules(document: Document, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """`spans`, which are in order, and those by rule that meet none of them."""
    ends = [end for _, end in spans]

    def is_free(start: int, end: int) -> bool:
        following = bisect_right(ends, start)
        return following == len(spans) or end <= spans[following][0]

    return sorted([*spans, *(span for span in find_spans(document.text, document.title) if is_free(*span))])


def with_spans(document: Document) -> Document:
    return replace(document, facts=tuple(Fact(*span) for span in find_spans(document.text, document.title)))


class RuleAnnotator(Annotator):
    def annotate(self, documents: Sequence[Document], rank: int | None = None) -> list[Outcome]:
        return [Outcome(with_spans(document)) for document in documents]

    def identity(self) -> dict[str, Any]:
        return {"span annotator": RULES}
