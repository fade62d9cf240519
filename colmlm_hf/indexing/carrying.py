"""Carrying a stored document's edits over to a new version of its source.

The text that an edit replaced is erased, so an edit is found again by the rest of its sentence.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from colmlm_hf.corpus.outline import Outline
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.indexing.rewriting import GAP, Change
from colmlm_hf.knowledge.rows import StoredDocument

_WORD = re.compile(r"\w+")


def _edits(document: StoredDocument) -> list[Change]:
    gaps = [Change(*match.span()) for match in re.finditer(re.escape(GAP), document.text)]
    corrections = [
        Change(fact.start, fact.end, document.text[fact.start : fact.end], fact.id)
        for fact in document.facts
        if fact.edited
    ]
    return sorted(gaps + corrections, key=lambda change: change.start)


def _by_sentence(document: StoredDocument) -> Iterator[tuple[int, int, list[Change]]]:
    sentences = Sentences(document.text)
    first, last, group = 0, 0, list[Change]()
    for edit in _edits(document):
        start, end = sentences.around(edit.start, edit.end)
        if group and start >= last:
            yield first, last, group
            group = []
        if not group or edit.start >= group[-1].end:
            first, last = first if group else start, end
            group.append(edit)
    if group:
        yield first, last, group


class _Sentence(NamedTuple):
    start: int
    end: int
    words: str
    previous: str
    headings: list[str]


class _Version:
    """One version of the text, with its sentences filed under their words."""

    def __init__(self, text: str) -> None:
        self.text, self.outline, self.sentences = text, Outline(text), list[_Sentence]()
        self._holding: dict[str, list[_Sentence]] = defaultdict(list)
        for start, end in pairwise([*Sentences(text).starts, len(text)]):
            part, previous = text[start:end], self.sentences[-1].words if self.sentences else ""
            bounds = end - len(part.lstrip()), start + len(part.rstrip())
            self.sentences.append(
                _Sentence(*bounds, " ".join(part.split()), previous, self.outline.lines_above(start, ""))
            )
            for word in set(_WORD.findall(part)):
                self._holding[word].append(self.sentences[-1])

    def matches(self, pieces: list[str], headings: list[str] | None) -> list[tuple[_Sentence, re.Match[str]]]:
        """Each sentence under these headings that is `pieces` with something in between them."""
        spaced = [r"\s+".join(map(re.escape, re.split(r"\s+", piece))) for piece in pieces]
        # Atomic groups keep the search linear however many edits a sentence has.
        middle = "".join(f"(?>(.{{1,1000}}?){piece})" for piece in spaced[1:-1])
        pattern = re.compile(f"{spaced[0]}{middle}(.{{1,1000}}?){spaced[-1]}", re.DOTALL)
        words = [word for piece in pieces for word in _WORD.findall(piece)]
        return [
            (sentence, match)
            for sentence in min((self._holding[word] for word in words), key=len, default=self.sentences)
            if headings in (None, sentence.headings)
            and (match := pattern.fullmatch(self.text, sentence.start, sentence.end))
        ]


def carry(stored: StoredDocument, text: str) -> list[Change] | None:
    """The changes to make in the new text, less those that its author has made too.

    None if a sentence with an edit has been reworded or moved, so that there is no telling where the edit belongs.
    """
    old, new = _Version(stored.text), _Version(text)
    carried, lost, edited, placed = [], False, set[str](), Counter[str]()
    for first, last, edits in _by_sentence(stored):
        edges = [first, *(edge for edit in edits for edge in edit[:2]), last]
        pieces = [stored.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        lines = old.outline.lines_above(first, "")
        headings = lines if edited.isdisjoint(lines) else None
        edited.add(" ".join(stored.text[first:last].split()))
        before, now = old.matches(pieces, headings), new.matches(pieces, headings)
        if not now and not any(edit.value for edit in edits):
            lost = True
            continue
        # Sentences of one pattern, such as "She was born in …", are told apart by their order and what precedes them.
        own = next((number for number, (one, _) in enumerate(before) if one.start <= first < one.end), None)
        if own is None or len(before) != len(now):
            return None
        sentence, match = now[own]
        if len(now) > 1 and (previous := before[own][0].previous) != sentence.previous and previous not in edited:
            return None
        placed[sentence.words] += 1
        for group, edit in enumerate(edits, 1):
            if match[group] != (edit.value or GAP):
                carried.append(edit._replace(start=match.start(group), end=match.end(group)))
    # Where a deleted fact's sentence is gone, any new sentence might be that fact in other words.
    fresh = Counter(one.words for one in new.sentences) - Counter(one.words for one in old.sentences) - placed
    return None if lost and fresh else carried
