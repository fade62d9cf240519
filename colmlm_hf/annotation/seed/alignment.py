"""From a model's marked copy of a chunk to offsets in the chunk itself."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import replace
from difflib import Match, SequenceMatcher

from colmlm_hf.annotation.words import units
from colmlm_hf.corpus.documents import MAX_VALUE_CHARACTERS, Fact
from colmlm_hf.corpus.tags import from_tags
from colmlm_hf.errors import CoLMLMError

BROKEN = "broken tag"
DRIFTED = "span is not in the text"
TOO_LONG = "span is too long"

_OPEN, _ANY = r"<FACT(?![\w-])", r"</?FACT(?![\w-])"
_TAG = re.compile(rf"(?P<pair>{_OPEN}(?:(?!{_ANY}).)*</FACT>)|{_ANY}(?:[^<>\n]*>)?", re.DOTALL)
_HEAD = re.compile(rf"^{_OPEN}(?:[^<>]*>|[^<>]*\")?|</FACT>$")
_REASONING = re.compile(r".*(</(?:think|thinking|thought|reasoning)>)", re.DOTALL)
_LOOKALIKES = str.maketrans(dict.fromkeys("'‘’‚`“”„«»", '"') | dict.fromkeys("‐‑‒–—−", "-"))

# A reply that copies less than this has skipped text, whose facts would then pass for text without any.
_MIN_COPIED = 0.75
_MAX_MISSING_AT_END = 6  # words and signs. Not every server says that it cut a reply off


def align(chunk: str, reply: str) -> tuple[list[Fact], Counter[str]] | None:
    """The facts of `reply` as spans of `chunk`, and the drops. None if the reply is no usable copy of the chunk."""
    if (reasoning := _REASONING.match(reply)) and reasoning[1] not in chunk:
        reply = reply[reasoning.end() :]
    return carry_over(chunk, *_read_tags(reply))


def carry_over(
    chunk: str, copy: str, tagged: list[Fact], drops: Counter[str]
) -> tuple[list[Fact], Counter[str]] | None:
    """As `align`, for facts that are spans of `copy`."""
    chunk_units, copy_units = units(chunk), units(copy)
    alphabet: dict[str, str] = {}
    source, copied = _spell(chunk, chunk_units, alphabet), _spell(copy, copy_units, alphabet)
    starts, ends = [start for start, _ in copy_units], [end for _, end in copy_units]
    covered = [(bisect_right(ends, fact.start), bisect_left(starts, fact.end)) for fact in tagged]
    runs = _runs(source, copied, [first for first, _ in covered])
    if sum(run.size for run in runs) < _MIN_COPIED * len(source):
        return None
    final = next((run for run in reversed(runs) if run.size), Match(0, 0, 0))
    if len(source) - final.a - (len(copied) - final.b) > _MAX_MISSING_AT_END:
        return None

    facts: list[Fact] = []
    for fact, (first, last) in zip(tagged, covered, strict=True):
        run = next((run for run in runs if run.b <= first < last <= run.b + run.size), None)
        # With no neighbour copied, nothing tells which of several occurrences was meant.
        if run is None or (run.size == last - first and source.count(copied[first:last]) > 1):
            drops[DRIFTED] += 1
            continue
        start, end = chunk_units[run.a + first - run.b][0], chunk_units[run.a + last - 1 - run.b][1]
        end = start + len(chunk[start:end].rstrip())
        if facts and start < facts[-1].end:
            drops[BROKEN] += 1
        elif end - start > MAX_VALUE_CHARACTERS:
            drops[TOO_LONG] += 1
        else:
            facts.append(replace(fact, start=start, end=end))
    return None if not facts and drops[BROKEN] + drops[DRIFTED] > 1 else (facts, drops)


def _read_tags(reply: str) -> tuple[str, list[Fact], Counter[str]]:
    """Like `from_tags`, but a broken tag costs only itself."""
    copy, done = "", 0
    facts: list[Fact] = []
    drops: Counter[str] = Counter()
    for tag in _TAG.finditer(reply):
        copy += _unescaped(reply[done : tag.start()])
        done = tag.end()
        try:
            span, (fact,) = from_tags(tag[0])
        except CoLMLMError:
            drops[BROKEN] += 1
            copy += _unescaped(_HEAD.sub("", tag["pair"] or ""))
            continue
        question, answer = (" ".join((value or "").split()) for value in (fact.question, fact.answer))
        if question and span.strip() and max(len(question), len(answer)) <= MAX_VALUE_CHARACTERS:
            facts.append(Fact(len(copy), len(copy) + len(span), question, answer or None))
        else:
            drops[BROKEN] += 1
        copy += span
    return copy + _unescaped(reply[done:]), facts, drops


def _unescaped(text: str) -> str:
    try:
        return from_tags(text)[0]
    except CoLMLMError:
        return text


def _spell(text: str, spans: list[tuple[int, int]], alphabet: dict[str, str]) -> str:
    """One character for each unit, the same for units that differ only in typography."""
    words = (unicodedata.normalize("NFKC", text[start:end]).translate(_LOOKALIKES) for start, end in spans)
    return "".join(alphabet.setdefault(word, chr(len(alphabet))) for word in words)


def _runs(source: str, copied: str, tags: list[int]) -> list[Match]:
    """The stretches that both have, in order."""
    # A reply may quote the chunk before it marks it, so the copy with the most tags wins.
    whole = [match.start() for match in re.finditer(f"(?={re.escape(source)})", copied)]
    if whole:
        best = max(whole, key=lambda at: bisect_left(tags, at + len(source)) - bisect_left(tags, at))
        return [Match(0, best, len(source))]
    # Matching is quadratic at best, and a model that is stuck in a loop writes a lot.
    return SequenceMatcher(None, source, copied[: 2 * len(source) + 500], autojunk=False).get_matching_blocks()
