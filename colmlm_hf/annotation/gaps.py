"""Spans for the words that no annotator took: runs of English content words, such as "duplicate staff numbers"."""

import re
from collections.abc import Iterator, Sequence

from colmlm_hf.annotation.phrases import FUNCTION_WORDS
from colmlm_hf.annotation.rules import column_names, list_markers
from colmlm_hf.corpus.documents import MAX_VALUE_CHARACTERS
from colmlm_hf.corpus.outline import Outline
from colmlm_hf.corpus.sentences import Sentences

_WORD = re.compile(r"(?<![\w'’])\w[\w\u0300-\u036f]*(?:[-/&'’.]\w+)*")
_JOINING = frozenset(["a", "an", "and", "of", "or", "the", "his", "her", "its", "their"])
_VERB_OR_ADVERB = re.compile(r"[a-z]{2,}(?:[^e]ed|ly)")
_MAX_WORDS = 8


def _runs(text: str, taken: bytearray) -> Iterator[list[re.Match[str]]]:
    """Free words with only spacing between them, cut at each function word that does not join a noun phrase."""
    starts = set(Sentences(text).starts)
    run: list[re.Match[str]] = []
    for word in _WORD.finditer(text):
        lower = word[0].lower()
        stops = any(taken[slice(*word.span())]) or (lower in FUNCTION_WORDS and lower not in _JOINING)
        if run:
            gap = text[run[-1].end() : word.start()]
            full = len(run) >= _MAX_WORDS or (lower in _JOINING and len(run) >= _MAX_WORDS - 2)
            if stops or full or not gap.isspace() or "  " in gap.split("\n")[0] or word.start() in starts:
                yield run
                run = []
        if not stops and (run or lower not in _JOINING):
            run.append(word)
    yield run


def fill_gaps(text: str, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """`spans` and the phrases between them, in order. Headings, column names and lone verbs are left out."""
    taken = bytearray(len(text))
    headings = [(heading.start, heading.end) for heading in Outline(text).headings]
    for start, end in (*spans, *headings, *column_names(text), *list_markers(text)):
        taken[start:end] = b"\1" * (end - start)
    phrases = []
    for run in _runs(text, taken):
        while run and (run[-1][0].lower() in _JOINING or _VERB_OR_ADVERB.fullmatch(run[-1][0])):
            run.pop()
        if run:
            phrases.append((run[0].start(), run[-1].end()))
    return sorted([*spans, *((start, end) for start, end in phrases if 1 < end - start <= MAX_VALUE_CHARACTERS)])
