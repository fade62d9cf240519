"""Invented facts for the benchmark of `forget`: each target's is stated three times, and a bystander shares its value.

The templates in `forgetting_wordings/` are model-written, without sight of the code of `forget`. They were written in
twos of the same construction, and each two dealt at random to the pools: `development` to work with, and `report` for
the reported figures.
"""

import json
import random
import re
import unicodedata
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any

FIRST_NAMES = {
    "she": "Mira Élodie Anouk Sunniva Priya Noor Inés Keiko Amara Zofia Maren Leila Anna-Lise Ruth Chiara Thandi Zoë",
    "he": "Tomas Joaquín Idris Henrik Ravi Kenji Emeka Pavel Anselm Farid Jean-Luc Declan Mateo Sören Walter Kofi Ivo",
}
HEADS = "Tar Vel Brom Kes Dral Fen Gor Hal Jor Lud Mav Nor Os Pel Quen Ros Sel Thal Ul Wen Yar Zab Crev Ald Isk Em"
TAILS = "vik ley dano wick ström berg mont etti ova ker holt ani dal quist ton esco mere ard uri by"
ROLES = "surveyor bookkeeper translator designer technician draughtsperson buyer chemist photographer mechanic"
STATES = (
    "Montana:MT Vermont:VT Nevada:NV Arizona:AZ Texas:TX Utah:UT Wyoming:WY Nebraska:NE Kentucky:KY Tennessee:TN "
    "Florida:FL Michigan:MI Minnesota:MN Wisconsin:WI Illinois:IL Iowa:IA Alaska:AK Colorado:CO Connecticut:CT "
    "California:CA Missouri:MO Maryland:MD Pennsylvania:PA Ohio:OH Idaho:ID Oregon:OR Alabama:AL Oklahoma:OK"
)


@dataclass(frozen=True)
class Copy:
    """Where one statement has the value: `text[start:end]` of that document."""

    document_id: str
    start: int
    end: int


@dataclass
class Claim:
    subject: str
    relation: str
    spellings: list[str]  # the usual one first
    copies: list[Copy]
    question: str
    new_questions: list[str]
    prompts: list[str]


@dataclass
class Cases:
    documents: list[dict[str, str]]
    targets: list[Claim]
    bystanders: list[Claim]  # in the order of their targets


@dataclass
class _Person:
    case: int  # the same for a target and its bystander
    claim: Claim
    slots: dict[str, str]


@dataclass
class _Passage:
    """Statements that stay together. Each `{value}` still in the text stands for the next mention's spelling."""

    text: str
    mentions: list[tuple[_Person, str]]


class _Inventor:
    def __init__(self, rng: random.Random, wordings: dict[str, Any]) -> None:
        self.rng, self.wordings = rng, wordings
        words = [a + b + c for a in HEADS.split() for b in ("", "a", "en", "i", "or", "el") for c in TAILS.split()]
        self.words = rng.sample(words, len(words))
        self.years = rng.sample(range(1992, 2024), 32)
        self.states = rng.sample(STATES.split(), len(STATES.split()))
        self.days = rng.sample(range(12_000), 200)
        self.amounts = rng.sample(range(2_150, 40_000, 50), 200)

    def word(self, accent: bool = False) -> str:
        """A proper name that is never given out again."""
        word = self.words.pop()
        return re.sub("[aeiou]", lambda m: "áéíöü"["aeiou".index(m[0])], word, count=1) if accent else word

    def value(self, relation: str, turn: int) -> tuple[str, list[str]]:
        """The relation's `turn`-th value, and other ways to write it. Years and states repeat once they run out."""
        if relation == "birth_date":
            day = date(1940, 1, 1) + timedelta(self.days[turn])
            return f"{day.day} {day:%B %Y}", [f"{day:%B} {day.day}, {day.year}", day.isoformat()]
        if relation == "year_joined":
            year = str(self.years[turn % len(self.years)])
            return year, [f"'{year[2:]}"]
        if relation == "donation":
            return f"${self.amounts[turn]:,}", [f"${self.amounts[turn]}", f"{self.amounts[turn]:,} dollars"]
        if relation == "home_state":
            state, code = self.states[turn % len(self.states)].split(":")
            return state, [code] if state.endswith("s") else [code, code, f"{state}'s"]
        form = {
            "birthplace": ["{}", "{}", "{}", "Port {}", "Upper {}"],
            "employer": ["{} Freight", "{} Engineering", "{} Publishing", "{} Insurance", "{} Marine"],
            "school": ["{} Academy", "{} College", "{} High School"],
            "teacher": [f"{first} {{}}" for first in " ".join(FIRST_NAMES.values()).split()],
        }[relation]
        value = self.rng.choice(form).format(self.word(accent=self.rng.random() < 0.35))
        plain = unicodedata.normalize("NFKD", value).encode("ascii", "ignore").decode()
        return value, [value.upper(), f"{value}'s"] + [plain] * (3 if plain != value else 0)

    def person(self, case: int, relation: str, value: str, like: _Person | None = None, shared: str = "") -> _Person:
        """A new person, who may have the "first" name or the "surname" of another."""
        rng = self.rng
        he = like.slots["he"] if like and shared == "first" else rng.choice(list(FIRST_NAMES))
        first = rng.choice([name for name in FIRST_NAMES[he].split() if not like or name != like.slots["first"]])
        surname = self.word(accent=rng.random() < 0.15)
        if rng.random() < 0.2:
            surname = rng.choice(["van ", "de ", "von ", "O'", f"{self.word()}-", f"{self.word()}-"]) + surname
        slots = {"first": first, "surname": surname, "he": he, "his": "his" if he == "he" else "her"}
        if like and shared:
            slots[shared] = like.slots[shared]
        slots |= {key.title(): text[0].upper() + text[1:] for key, text in slots.items()}
        name = f"{slots['first']} {slots['surname']}"
        wordings = self.wordings["relations"][relation]
        question, *others = (text.format(name=name) for text in rng.sample(wordings["questions"], 3))
        claim = Claim(name, relation, [value], [], question, others, [p.format(name=name) for p in wordings["prompts"]])
        return _Person(case, claim, slots | {"name": name, "role": rng.choice(ROLES.split())})

    def state(self, template: str, *mentions: tuple[_Person, str]) -> _Passage:
        slots = mentions[0][0].slots | {"name2": mentions[-1][0].claim.subject, "value": "{value}", "value2": "{value}"}
        introduction = self.rng.choice(self.wordings["introductions"]).format(**slots)
        return _Passage(template.format(introduction=introduction, **slots), list(mentions))

    def passages(self, facts: int, cases: Cases) -> list[_Passage]:
        """Add the claims to `cases`, and return all their statements."""
        rng, relations, passages = self.rng, list(self.wordings["relations"]), []
        respelled, together, namesakes = (set(rng.sample(range(facts), facts // share)) for share in (4, 3, 10))
        waiting: dict[str, _Passage] = {}  # a statement that is to share a sentence with the next such one
        for case in range(facts):
            relation = relations[case % len(relations)]
            wordings = self.wordings["relations"][relation]
            value, variants = self.value(relation, case // len(relations))
            shared = rng.choice(["first", "surname"]) if case in namesakes else ""
            target = self.person(case, relation, value)
            bystander = self.person(case, relation, value, target, shared)
            cases.targets.append(target.claim)
            cases.bystanders.append(bystander.claim)
            ambiguous = "surname" if shared == "surname" and case in together else ""
            templates = [text for style, text in wordings["statements"].items() if style != ambiguous]
            first, second, third = rng.sample(templates, 3)

            spelling = rng.choice(variants) if case in respelled else value
            target.claim.spellings = list(dict.fromkeys([value, spelling]))
            passages.append(
                self.state(wordings["possessive"] if spelling.endswith("'s") else first, (target, spelling))
            )

            own = self.state(second, (target, value))
            theirs = self.state(rng.choice(templates), (bystander, value))
            one, other = rng.sample([own, theirs], 2)
            paired = case in together and rng.random() < 0.4
            if paired:
                passages.append(self.state(rng.choice(wordings["pairs"]), *one.mentions, *other.mentions))
            elif case in together:
                passages.append(_Passage(f"{one.text} {other.text}", one.mentions + other.mentions))
            else:
                passages += [own, theirs]

            last = self.state(third, (target, value))
            if paired or rng.random() < 0.65:
                passages.append(last)
            elif relation in waiting:
                pair = waiting.pop(relation).mentions + last.mentions
                passages.append(self.state(rng.choice(wordings["pairs"]), *pair))
            else:
                waiting[relation] = last
        return passages + list(waiting.values())


def _deal(passages: list[_Passage], count: int, rng: random.Random) -> list[list[_Passage]]:
    """Deal the passages into `count` documents of three to five statements, no two passages of one case together."""
    for _ in range(100):  # with few documents, a deal can reach a dead end
        groups: list[list[_Passage]] = [[] for _ in range(count)]
        held: list[list[int]] = [[] for _ in range(count)]
        for passage in rng.sample(passages, len(passages)):
            new = [person.case for person, _ in passage.mentions]
            free = [i for i in range(count) if len(held[i]) + len(new) <= 5 and set(new).isdisjoint(held[i])]
            if not free:
                break
            chosen = rng.choice([i for i in free if len(held[i]) < 3] or free)
            groups[chosen].append(passage)
            held[chosen] += new
        else:
            if min(map(len, held)) >= 3:
                return [rng.sample(group, len(group)) for group in groups]
    raise ValueError("The statements do not fit into documents; try another seed.")


def make_cases(pool: str, facts: int = 200, seed: int = 0) -> Cases:
    """Invent `facts` targets, their bystanders and the documents, in the wordings of "development" or "report"."""
    if pool not in ("development", "report"):
        raise ValueError(f'pool must be "development" or "report", not {pool!r}.')
    if not 8 <= facts <= 800:
        raise ValueError(f"facts must be from 8 to 800, not {facts}.")
    wordings = json.loads((Path(__file__).parent / "forgetting_wordings" / f"{pool}.json").read_text("utf-8"))
    rng, cases = random.Random(f"{pool}-{seed}"), Cases([], [], [])
    passages = _Inventor(rng, wordings).passages(facts, cases)
    rng.shuffle(passages)
    half = facts * 4 // 5  # of four statements a fact, about one in each titled document and four in each other
    drafts = []
    for passage in passages[:half]:
        text = f"{passage.text} {rng.choice(wordings['closings'])}"
        drafts.append((passage.mentions[0][0].claim.subject, text, passage.mentions))
    for group in _deal(passages[half:], half, rng):
        text = rng.choice([" ", " ", "\n"]).join([rng.choice(wordings["openings"]), *(part.text for part in group)])
        drafts.append((rng.choice(wordings["titles"]), text, [mention for part in group for mention in part.mentions]))
    rng.shuffle(drafts)

    for number, (title, draft, mentions) in enumerate(drafts):
        document_id = f"doc-{number:03}"
        text, *rest = draft.split("{value}")
        for (person, spelling), following in zip(mentions, rest, strict=True):
            person.claim.copies.append(Copy(document_id, len(text), len(text) + len(spelling)))
            text += spelling + following
        cases.documents.append({"id": document_id, "title": title, "text": text})

    texts = {document["id"]: document["text"] for document in cases.documents}
    for claims, copies in ((cases.targets, 3), (cases.bystanders, 1)):
        for claim in claims:
            assert len(claim.copies) == len({copy.document_id for copy in claim.copies}) == copies, claim
            assert {texts[c.document_id][c.start : c.end] for c in claim.copies} == set(claim.spellings), claim
    return cases
