"""Changing a stored document's text, and working out which facts and keys survive."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from colmlm_hf.corpus.outline import Outline
from colmlm_hf.knowledge.rows import StoredDocument, StoredFact

GAP = "[…]"  # stands where text was erased
_WORD = re.compile(r"\w+")
_CORE = re.compile(r"\b(?!and\b|s\b)\w(?s:.*)(?<!\band)(?<=\w)\b")


class Change(NamedTuple):
    """`text[start:end]` is erased, or with a `value` becomes a fact that is marked as edited."""

    start: int
    end: int
    value: str | None = None
    fact_id: int | None = None


def merged(changes: Iterable[Change]) -> list[Change]:
    """In order, with those that overlap as one."""
    result: list[Change] = []
    for change in sorted(changes, key=lambda change: (change.start, -change.end)):
        if result and change.start < result[-1].end:
            result[-1] = result[-1]._replace(end=max(result[-1].end, change.end))
        else:
            result.append(change)
    return result


def changed_text(text: str, changes: Iterable[Change]) -> str:
    pieces, copied = [], 0
    for change in merged(changes):
        pieces += [text[copied : change.start], change.value or GAP]
        copied = change.end
    return "".join(pieces) + text[copied:]


def _remainder(text: str, fact: StoredFact, changes: list[Change]) -> StoredFact | None:
    """The longest piece of a fact that the changes inside it leave, such as the rest of a list."""
    edges = [fact.start, *(edge for change in changes for edge in change[:2]), fact.end]
    pieces = [_CORE.search(text, start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    longest = max(filter(None, pieces), key=lambda piece: len(piece[0]), default=None)
    return longest and replace(fact, start=longest.start(), end=longest.end(), read=None)


def rewritten(document: StoredDocument, given: Iterable[Change], title: str | None = None) -> StoredDocument:
    """The document with the changes made. A fact whose key was computed from changed text is left with no key."""
    changes, old = merged(given), document.text
    ends = [change.end for change in changes]
    growth = [0, *accumulate(len(change.value or GAP) - (change.end - change.start) for change in changes)]

    def moved(offset: int) -> int:
        return offset + growth[bisect_right(ends, offset)]

    def within(start: int, end: int) -> list[Change]:
        return changes[bisect_right(ends, start) : bisect_right(changes, end - 1, key=lambda change: change.start)]

    text = changed_text(old, changes)
    if title is None:
        title = _first_line(text) if document.title == _first_line(old) else document.title
    # Keys read the title, and the headings above them.
    headings = (heading.start for heading in Outline(old).headings if within(heading.start, heading.end))
    stale_from = 0 if title != document.title else next(headings, len(old))

    facts = []
    for whole in document.facts:
        inside = within(whole.start, whole.end)
        if inside and whole.id and any(change.fact_id == whole.id for change in inside):
            continue
        if fact := _remainder(old, whole, inside) if inside else whole:
            # One character more on each side, since a token may reach across the edge.
            read = fact.read if fact.read and fact.start < stale_from else None
            read = (moved(read[0]), moved(read[1])) if read and not within(read[0] - 1, read[1] + 1) else None
            keys = fact.keys if read else []
            facts.append(replace(fact, start=moved(fact.start), end=moved(fact.end), read=read, keys=keys))
    for change, shift in zip(changes, growth, strict=False):
        if change.value:
            start = change.start + shift
            query = next(
                (one.query for one in document.facts if one.start < change.end and change.start < one.end), None
            )
            facts.append(StoredFact(start, start + len(change.value), change.fact_id, True, keys=[], query=query))
    new = replace(document, title=title, text=text, facts=sorted(facts, key=lambda fact: fact.start))
    if any(fact.query for fact in facts):
        _cut_queries(document, new, changes)
    return new


def _cut_queries(old: StoredDocument, new: StoredDocument, changes: list[Change]) -> None:
    """One fact's query may give another's value away. It loses the changed phrases, and the words that have gone.

    A change to one fact spares a phrase that the text still has. A correction's own query loses only whole phrases.
    """
    before, after = (f"{one.title} {one.text}".lower() for one in (old, new))
    kept = " ".join([new.title, *(change.value or "" for change in changes)]).lower()
    phrases = {
        phrase
        for change in changes
        if (phrase := old.text[change.start : change.end].lower()) not in (after if change.fact_id else kept)
    }
    corrected = {change.fact_id for change in changes if change.value}
    of_own, of_others = _cutter(phrases), _cutter(phrases | set(_WORD.findall(before)) - set(_WORD.findall(after)))
    for fact in new.facts:
        cut = of_own if fact.edited and fact.id in corrected else of_others
        if fact.query and (query := cut(fact.query)) != fact.query:
            fact.query, fact.read, fact.keys = query, None, []


def _cutter(phrases: set[str]) -> Callable[[str], str]:
    choices = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True))) or "(?!)"
    return partial(re.compile(rf"(?<![^\W_])(?:{choices})(?![^\W_])", re.IGNORECASE).sub, GAP)


def _first_line(text: str) -> str:
    return " ".join(text.lstrip().partition("\n")[0].lstrip("# ").split())
