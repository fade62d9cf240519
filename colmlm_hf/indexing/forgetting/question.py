"""Working out which subject and which value a question to `forget` means."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from colmlm_hf.annotation.quantities import DATE, NUMBER
from colmlm_hf.indexing.forgetting.names import Name, find_mentions, name_of
from colmlm_hf.indexing.forgetting.owners import Reading
from colmlm_hf.indexing.forgetting.spellings import words_of
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import StoredDocument


class Meaning(NamedTuple):
    subject: Name
    values: list[str]
    fact: Record  # the answer that they come from


def names_in(question: str, documents: Sequence[StoredDocument]) -> list[Name]:
    """The names that a question has. In one typed without capitals, those that `documents` have too."""
    if names := [one.words for one in find_mentions(question, [0]) if one.words]:
        return names
    asked = {word.text for word in words_of(question)}
    known = [one.who for document in documents for one in Reading(document.text, document.title, ()).mentions]
    found = [name for name in [*(name_of(one.title) for one in documents), *known] if name and asked.issuperset(name)]
    return sorted(dict.fromkeys(found), key=len, reverse=True)


def _values(reading: Reading, fact: Record, asked: set[str]) -> list[tuple[int, int]]:
    """The items of a span, without the words of the question and the names of people who only stand next to it."""
    if DATE.fullmatch(fact.value) or NUMBER.fullmatch(fact.value):
        parts = [(fact.start, fact.end)]
    else:
        cuts = [match.span() for match in re.finditer(r",?\sand\s|,\s|['’]s\s", fact.value)]
        edges = [fact.start + edge for edge in (0, *(edge for cut in cuts for edge in cut), len(fact.value))]
        parts = list(zip(edges[::2], edges[1::2], strict=True))
    return [
        (start, end)
        for number, (start, end) in enumerate(parts)
        if not asked.issuperset(word.text for word in words_of(reading.text[start:end]))
        and not any(
            one.who == reading.subject or (number and len(one.who) > 1 and reading.leads(one))
            for one in reading.between(start, end)
            if one.words
        )
    ]


def meaning(question: str, subject: Name, answers: Sequence[tuple[Record, StoredDocument]]) -> Meaning | None:
    """From the first of the answers that is said of the subject. One that is said of someone else is passed over."""
    asked = {word.text for word in words_of(question)}
    for fact, document in answers:
        name = subject
        if len(subject) == 1:  # "Orlan" for "Tessa Orlan"
            known = [name_of(document.title), *(one.who for one in Reading(document.text, document.title, ()).mentions)]
            name = next((one for one in known if len(one) == 2 and subject[0] in one), subject)
        reading = Reading(document.text, document.title, name)
        if parts := [part for part in _values(reading, fact, asked) if name in reading.owners(*part).who]:
            return Meaning(name, [document.text[start:end] for start, end in parts], fact)
    return None
