"""What has to go from one document, for a subject's fact or for a person."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from colmlm_hf.annotation.quantities import DATE, NUMBER
from colmlm_hf.corpus.documents import content_id
from colmlm_hf.indexing.forgetting.names import Name, name_of, occurrences
from colmlm_hf.indexing.forgetting.owners import Reading
from colmlm_hf.indexing.forgetting.spellings import phrases, probes_of, words_of
from colmlm_hf.indexing.rewriting import Change, changed_text, merged, rewritten
from colmlm_hf.knowledge.rows import StoredDocument

IsMarked = Callable[[str], bool]  # whether a probe is among the marks of the value
_QUANTITY = re.compile(rf"{DATE.pattern}|(?<!\w)['’]\d\d\b|{NUMBER.pattern}")
_ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w.-]{0,100}\w")


class Findings(NamedTuple):
    cuts: list[Change]  # in the text
    spared: list[Change]  # the same value, said of someone else
    scrub: Callable[[str], str] | None  # for the metadata
    in_names: bool = True  # whether it is for the title and the id too


NOTHING = Findings([], [], None)


def value_places(text: str, is_marked: IsMarked, wholes: list[tuple[int, int]]) -> list[Change]:
    """Where `text` has the value. `wholes` are names and spans, which may also be short or long for it."""
    wholes = wholes + [match.span() for match in _QUANTITY.finditer(text)]
    places = [Change(start, end) for start, end, form in phrases(text) if is_marked(f"full {form}")]
    for date in DATE.finditer(text) if places else ():  # the number 3 is not in "3 March"
        places = [one for one in places if one.end - one.start > 2 or not date.start() <= one.start < date.end()]
    places += [Change(start, end) for start, end in set(wholes) if any(map(is_marked, probes_of(text[start:end])))]
    return merged(places)


def _whole_span(document: StoredDocument, reading: Reading, place: Change) -> Change:
    """With the rest of its span, such as the region after a town, unless that lists other things or names someone."""
    for fact in document.facts:
        if fact.start < place.end and place.start < fact.end:
            rest = [
                one for one in reading.between(fact.start, fact.end) if one.end <= place.start or one.start >= place.end
            ]
            if not any(len(one.who) > 1 for one in rest) and " and " not in document.text[fact.start : fact.end]:
                place = Change(min(place.start, fact.start), max(place.end, fact.end))
    return place


def fact_copies(document: StoredDocument, subject: Name, is_marked: IsMarked) -> Findings:
    text, reading = document.text, Reading(document.text, document.title, subject)
    is_about = reading.title == subject or name_of(document.id)[-len(subject) :] == subject
    named = [one for one in reading.mentions if one.who == subject]
    if not is_about and not named:
        return NOTHING
    wholes = [(one.start, one.end) for one in reading.mentions if one.words and one.who != subject]
    wholes += [(fact.start, fact.end) for fact in document.facts if not reading.between(fact.start, fact.end)]
    places = [
        place
        for place in value_places(text, is_marked, wholes)
        if not any(one.start <= place.start and place.end <= one.end for one in named)
    ]
    cuts, spared = [], []
    for place in places:
        owners = reading.owners(place.start, place.end)
        own = [one for one in owners.mentions if one.who == subject]
        if subject not in owners.who:
            spared.append(place)
        elif own and len(owners.mentions) > len(own) and not is_about:  # the others keep the value that they share
            cuts += [Change(one.start, one.end) for one in own]
        else:
            cuts.append(_whole_span(document, reading, place))
    # In a text about the value, "She designed the viaduct" says who designed it without the name.
    if not is_about and value_places(document.title, is_marked, []):
        for one in named:
            first, last = reading.sentence(one.start)
            if (
                not any(first <= place.start < last for place in places)
                and reading.title in reading.owners(one.start, one.end).who
            ):
                cuts.append(Change(one.start, one.end))

    def scrub(label: str) -> str:
        own = list(occurrences(label, words_of(label), subject))
        found = value_places(label, is_marked, [(0, len(label))])
        return changed_text(label, [one for one in found if not any(a <= one.start and one.end <= b for a, b in own)])

    return Findings(merged(cuts), spared, scrub if is_about or (cuts and not spared) else None, is_about)


def _name_places(text: str, subject: Name) -> Iterator[Change]:
    """The name however it is written, with the whole of any e-mail address that it is in."""
    for start, end in occurrences(text, words_of(text), subject):
        near = (match.span() for match in _ADDRESS.finditer(text, max(0, start - 64), end + 164))
        yield Change(*next(((first, last) for first, last in near if first <= start and end <= last), (start, end)))


def is_titled_after(document: StoredDocument, subject: Name) -> bool:
    """The title is the name, with at most a note in brackets."""
    title = document.title.partition("(")[0]
    return len(name_of(title)) == len(subject) and any(occurrences(title, words_of(title), subject))


def person_mentions(document: StoredDocument, subject: Name) -> Findings:
    """The name, its short forms, and the spans that are said of that person alone."""
    text, reading = document.text, Reading(document.text, document.title, subject)
    cuts = list(_name_places(text, subject))
    if named := [one for one in reading.mentions if one.who == subject and not one.guessed]:
        cuts += [Change(one.start, one.end) for one in named]
        for fact in document.facts:
            others = [one for one in reading.between(fact.start, fact.end) if one.who != subject]
            acting = any(len(one.who) > 1 and reading.acts(one) for one in others)
            owners = reading.owners(fact.start, fact.end)
            stated = any(
                one.pronoun or reading.acts(one) or ": " in text[one.end : fact.start] for one in owners.mentions
            )
            if stated and not acting and owners.who == {subject}:
                cuts.append(Change(fact.start, fact.end))
    return Findings(merged(cuts), [], lambda label: changed_text(label, _name_places(label, subject)))


def _scrubbed(value: Any, scrub: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {scrub(name): _scrubbed(item, scrub) for name, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item, scrub) for item in value]
    return value if value is None or scrub(str(value)) == str(value) else scrub(str(value))


def erased(document: StoredDocument, findings: Findings, alias: Callable[[str], str]) -> StoredDocument:
    """The document without what was found. An id that gives it away is replaced by its `alias`."""
    scrub = findings.scrub if findings.scrub and findings.in_names else str
    title = scrub(document.title)
    result = rewritten(document, findings.cuts, title if title != document.title else None)
    result.metadata = _scrubbed(document.metadata, findings.scrub or str)
    # A row that came with no id has the hash of its text for one, which would confirm a guess.
    telling = scrub(document.id) != document.id or (
        findings.cuts and document.id == content_id(document.title, document.text)
    )
    return replace(result, id=alias(document.id)) if telling else result
