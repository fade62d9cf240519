"""Annotated biographies of invented people: a corpus that needs no download, and whose facts no model has seen."""

import random
from itertools import product
from typing import NamedTuple

from colmlm_hf.corpus.documents import Document, Fact
from colmlm_hf.errors import CoLMLMError

SYLLABLES = tuple(map("".join, product("bdfklmnrstvz", "aeiou")))
VALUES_PER_RELATION = 100
MOST_PEOPLE = 1_000_000
_INDEXED_WORDINGS = 3  # a relation's first wordings are for indexed text, and the others for probes


class Relation(NamedTuple):
    name: str
    starts: tuple[str, ...]  # a value and a full stop complete each
    questions: tuple[str, ...]
    paraphrase: str
    values: tuple[str, ...]


def _values(endings: str) -> tuple[str, ...]:
    stems = ["Ald", "Brack", "Corn", "Dun", "Elm", "Fen", "Gram", "Holl", "Ing", "Jarr"]
    return tuple(map("".join, product(stems, endings.split())))


RELATIONS = (
    Relation(
        "birthplace",
        (
            "{} was born in",
            "The birthplace of {} is",
            "{} is a native of",
            "{} came into the world in",
            "The home town of {} is",
            "By birth, {} is from",
        ),
        ("Where was {} born?", "Which town is {} from?"),
        "the town of {}",
        _values("by ford wick ham ton mouth stead bury field dale"),
    ),
    Relation(
        "employer",
        (
            "{} works for",
            "The employer of {} is",
            "{} has a job at",
            "{} earns a living with",
            "The firm that pays {} is",
            "By day, {} is employed by",
        ),
        ("Who employs {}?", "Which firm does {} work for?"),
        "a firm called {}",
        _values("ex ico ana ix ora tec via ion ara ova"),
    ),
    Relation(
        "teacher",
        (
            "{} studied under",
            "The teacher of {} was",
            "{} was taught by",
            "{} took lessons from",
            "The mentor of {} was",
            "When young, {} was a pupil of",
        ),
        ("Who taught {}?", "Whose pupil was {}?"),
        "Professor {}",
        _values("sen man ski ard ell ett ini berg er ow"),
    ),
    Relation(
        "last working year",
        (
            "{} retired in",
            "The last working year of {} was",
            "{} gave up work in",
            "{} has drawn a pension since",
            "The career of {} ended in",
            "After a long career, {} stepped down in",
        ),
        ("When did {} retire?", "In which year did {} stop working?"),
        "the year {}",
        tuple(map(str, range(1920, 1920 + VALUES_PER_RELATION))),
    ),
)


class Person(NamedTuple):
    """`texts` all state the same `values`, one for each relation. The first is the one to index.

    No sentence of `unseen` is worded like this person's `texts`, or like anyone's first text.
    """

    name: str
    values: tuple[str, ...]
    texts: tuple[Document, ...]
    unseen: Document


def _biography(id: str, name: str, values: tuple[str, ...], wordings: list[int], rng: random.Random) -> Document:
    text, facts = "", []
    sentences = list(zip(RELATIONS, values, wordings, strict=True))
    for relation, value, wording in rng.sample(sentences, len(sentences)):
        text += relation.starts[wording].format(name) + " "
        answer = rng.choice([value, relation.paraphrase.format(value)])
        question = rng.choice(relation.questions).format(name)
        facts.append(Fact(len(text), len(text) + len(value), question, answer, name, relation.name))
        text += value + ". "
    return Document(id, name, text.rstrip(), tuple(facts))


def _wordings(count: int, rng: random.Random) -> list[int]:
    """All of a relation's wordings: first one to index, and last one to probe with."""
    ends = rng.randrange(_INDEXED_WORDINGS), rng.randrange(_INDEXED_WORDINGS, count)
    return [ends[0], *rng.sample([wording for wording in range(count) if wording not in ends], count - 2), ends[1]]


def invent_people(count: int, seed: int = 0) -> list[Person]:
    """Values are drawn evenly and independently, so nothing but the person predicts one."""
    if not 0 < count <= MOST_PEOPLE:
        raise CoLMLMError(f"Cannot invent {count} people. Give a number from 1 to {MOST_PEOPLE}.")
    rng = random.Random(seed)
    words = [(one + other).title() for one, other in product(SYLLABLES, repeat=2)]
    people = []
    for number in rng.sample(range(len(words) ** 2), count):
        name = " ".join(words[index] for index in divmod(number, len(words)))
        values = tuple(rng.choice(relation.values) for relation in RELATIONS)
        wordings = zip(*(_wordings(len(relation.starts), rng) for relation in RELATIONS), strict=True)
        *texts, unseen = (_biography(f"{name} {n}", name, values, list(row), rng) for n, row in enumerate(wordings))
        people.append(Person(name, values, tuple(texts), unseen))
    return people
