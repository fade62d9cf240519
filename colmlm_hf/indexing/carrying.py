"""Carrying a stored document's edits over to a new version of its source.

The text that an edit replaced is erased, so an edit is found again by the rest of its sentence.
"""

import re
from collections.abc import Iterator

from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.indexing.rewriting import GAP, Change
from colmlm_hf.knowledge.rows import StoredDocument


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


def _matches(text: str, pieces: list[str]) -> list[list[tuple[int, int]]]:
    """Each sentence of `text` that is `pieces` with something in between them, as the places of those somethings."""
    words = [r"\s+".join(map(re.escape, re.split(r"\s+", piece))) for piece in pieces]
    # Atomic groups keep the search linear however many edits a sentence has.
    middle = "".join(f"(?>(.{{1,1000}}?){piece})" for piece in words[1:-1])
    pattern = re.compile(f"{words[0]}{middle}(.{{1,1000}}?){words[-1]}", re.DOTALL)
    sentences, found = Sentences(text), []
    for start, end in zip(sentences.starts, [*sentences.starts[1:], len(text)], strict=True):
        sentence = text[start:end]
        first, last = end - len(sentence.lstrip()), start + len(sentence.rstrip())
        if match := pattern.fullmatch(text, first, last):
            found.append([match.span(group) for group in range(1, len(pieces))])
    return found


def _sentences_of(text: str) -> set[str]:
    starts = Sentences(text).starts
    return {" ".join(text[start:end].split()) for start, end in zip(starts, [*starts[1:], None], strict=True)}


def carry(stored: StoredDocument, text: str) -> list[Change] | None:
    """The changes to make in the new text, less those that its author has made too.

    None if the source has reworded a sentence with an edit, so that there is no telling where the edit belongs.
    """
    carried, lost, placed = [], [], set[str]()
    for first, last, edits in _by_sentence(stored):
        edges = [first, *(edge for edit in edits for edge in edit[:2]), last]
        pieces = [stored.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        # Sentences of one pattern, such as "Price: …" in each section, are told apart by their order.
        before, now = _matches(stored.text, pieces), _matches(text, pieces)
        own = next((number for number, places in enumerate(before) if first <= places[0][0] < last), None)
        if own is None or len(before) != len(now):
            if any(edit.value for edit in edits):
                return None
            lost += edits
            continue
        placed |= _sentences_of(text[slice(*Sentences(text).around(now[own][0][0], now[own][-1][1]))])
        for edit, (start, end) in zip(edits, now[own], strict=True):
            if text[start:end] != (edit.value or GAP):
                carried.append(edit._replace(start=start, end=end))
    # A deleted fact's sentence is gone. Any new sentence might be that fact in other words.
    return None if lost and _sentences_of(text) - _sentences_of(stored.text) - placed else carried
