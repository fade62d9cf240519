"""Texts with a triple before each fact, as in LMLM's corpora: `[dblookup('subject', 'relation') -> object] text`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from colmlm_hf.corpus.documents import MAX_VALUE_CHARACTERS, Fact
from colmlm_hf.corpus.sentences import Sentences

# Quotation marks inside a part are not escaped, so a part ends only where the next begins.
_PART = r"(?:(?!\[dblookup).){1,300}?"
CALL = re.compile(
    rf"\[dblookup\(['\"](?P<subject>{_PART})['\"], ?['\"](?P<relation>{_PART})['\"]\) ?->"
    r"(?P<object>(?:[^\[\]\n]|\[[^\[\]\n]{0,100}\]){1,1000})\](?: (?=\S))?"
)
_WORD = re.compile(r"\w+")
_SHORT = 3  # letters of a word, such as "the", that is no evidence of an object


class _Call(NamedTuple):
    at: int
    subject: str
    relation: str
    object: str


def from_calls(marked: str, call: re.Pattern[str] = CALL, unstated: bool = False) -> tuple[str, list[Fact]]:
    """The plain text and its facts. A call that is broken stays in the text.

    A fact's span is where the rest of the sentence states the object, and its `answer` is the object as written.
    With `unstated`, a call whose object is not there gets the next word as its span. Otherwise it is left out.
    """
    pieces, calls, done, length = [], [], 0, 0
    for match in call.finditer(marked):
        pieces.append(marked[done : match.start()])
        if marked.startswith((",", "."), match.end()) and not match[0].endswith(" "):
            pieces[-1] = pieces[-1].removesuffix(" ")
        done, length = match.end(), length + len(pieces[-1])
        if all(parts := [" ".join(match[name].split()) for name in _Call._fields[1:]]):
            calls.append(_Call(length, *parts))
    text = "".join(pieces) + marked[done:]
    return text, list(_facts(text, calls, unstated))


def _facts(text: str, calls: list[_Call], unstated: bool) -> Iterator[Fact]:
    sentences = Sentences(text)
    for call, limit in zip(calls, [*(one.at for one in calls[1:]), len(text)], strict=False):
        if first := _WORD.search(text, call.at, min(limit, call.at + MAX_VALUE_CHARACTERS)):
            end = sentences.around(first.start(), min(len(text), first.start() + len(call.object)))[1]
            span = _stated(call.object, text, call.at, min(end, limit, call.at + MAX_VALUE_CHARACTERS))
            if span or unstated:
                yield Fact(*(span or first.span()), None, call.object, call.subject, call.relation)


def _stated(value: str, text: str, start: int, end: int) -> tuple[int, int] | None:
    """The value itself, or else the stretch with most of its words, as for a list that the text words differently."""
    if match := re.compile(rf"(?<!\w){re.escape(value)}(?!\w)", re.IGNORECASE).search(text, start, end):
        return match.span()
    wanted = {word.casefold() for word in _WORD.findall(value) if len(word) > _SHORT or not word.islower()}
    found: dict[str, re.Match[str]] = {}
    for word in _WORD.finditer(text, start, end):
        if word[0].casefold() in wanted:
            found.setdefault(word[0].casefold(), word)
    if 2 * len(found) <= len(wanted):
        return None
    first, last = min(one.start() for one in found.values()), max(one.end() for one in found.values())
    closing = text.count("(", first, last) > text.count(")", first, last) and text.startswith(")", last, end)
    return (first, last + closing) if last - first <= 2 * len(value) else None
