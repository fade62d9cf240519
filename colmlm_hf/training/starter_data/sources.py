"""The sources as documents with questions, in the form in which a base would hold them."""

import random
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from colmlm_hf.annotation.gaps import fill_gaps
from colmlm_hf.annotation.rules import find_spans, with_rules
from colmlm_hf.corpus.documents import UNANSWERABLE, Document, Fact
from colmlm_hf.indexing.readers.markdown import from_markdown

_OPEN, _CLOSE = 0xF0000, "\ue000"  # private-use characters; a fact's number is added to the first
_MARKED = re.compile(f"([{chr(_OPEN)}-{chr(_OPEN + 0xFFF)}])(.*?){_CLOSE}", re.DOTALL)
_ANSWER_WORDS = 8
_WRAPPER = textwrap.TextWrapper(76, break_long_words=False, break_on_hyphens=False)


def disjoint(facts: Iterable[Fact]) -> tuple[Fact, ...]:
    """In order. Of two that meet, the one that was given first stays."""
    kept: list[Fact] = []
    for fact in facts:
        if all(fact.end <= other.start or other.end <= fact.start for other in kept):
            kept.append(fact)
    return tuple(sorted(kept, key=lambda fact: fact.start))


def rewritten(document: Document, rewrite: Callable[[str], str]) -> Document:
    """With another text, in which the facts are found again."""
    facts, marked = dict(enumerate(document.facts or ())), document.text
    for number, fact in reversed(facts.items()):
        marked = (
            f"{marked[: fact.start]}{chr(_OPEN + number)}{marked[fact.start : fact.end]}{_CLOSE}{marked[fact.end :]}"
        )
    text, *parts = _MARKED.split(rewrite(marked))
    moved = []
    for mark, value, following in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if own := facts.pop(ord(mark) - _OPEN, None):  # a column's name is repeated in each row
            moved.append(replace(own, start=len(text), end=len(text) + len(value)))
        text += value + following
    return replace(document, text=text, facts=tuple(moved))


def as_indexed(document: Document, rng: random.Random) -> Document:
    """A Markdown document as its reader gives it, and now and then hard-wrapped."""

    def wrap(text: str) -> str:
        return "\n".join(_WRAPPER.fill(line) if line[:1].isalpha() else line for line in text.split("\n"))

    document = rewritten(document, lambda text: from_markdown(text).text)
    return rewritten(document, wrap) if rng.random() < 0.3 else document


def crude_spans(document: Document, taken: Iterable[Fact] = ()) -> list[tuple[int, int]]:
    """The spans that indexing finds without a tagger, beside those that are `taken`."""
    own = [(fact.start, fact.end) for fact in taken]
    return [span for span in fill_gaps(document.text, with_rules(document, own)) if span not in own]


def squad_paragraphs(path: Path) -> dict[str, list[Document]]:
    """By article. Long answers are left out, and so are those whose place in the paragraph is in doubt."""
    import pyarrow.parquet as pq

    asked: dict[tuple[str, str], list[Fact]] = defaultdict(list)
    for row in pq.read_table(path, columns=["title", "context", "question", "answers"]).to_pylist():
        value, start = row["answers"]["text"][0], row["answers"]["answer_start"][0]
        if value == value.strip() and len(value.split()) <= _ANSWER_WORDS and row["context"].count(value) == 1:
            asked[row["title"], row["context"]].append(Fact(start, start + len(value), row["question"].strip()))
    articles = defaultdict(list)
    for number, ((title, text), facts) in enumerate(asked.items()):
        articles[title].append(Document(f"squad-{number}", title.replace("_", " "), text, disjoint(facts)))
    return articles


def loosened(document: Document, rng: random.Random) -> Document:
    """Half of the answers become the crude span that holds them, since a base will have such spans."""
    crude = fill_gaps(document.text, find_spans(document.text, document.title))

    def loosen(fact: Fact) -> Fact:
        around = next((span for span in crude if span[0] <= fact.start and fact.end <= span[1]), None)
        return replace(fact, start=around[0], end=around[1]) if around and rng.random() < 0.5 else fact

    return replace(document, facts=disjoint(map(loosen, document.facts or ())))


def with_unanswerable(document: Document, siblings: list[Document], rng: random.Random) -> Document:
    """With a question on another paragraph of the same article, whose answer this one lacks."""
    foreign = [
        fact.question
        for other in siblings
        for fact in other.facts or ()
        if other.text[fact.start : fact.end].casefold() not in document.text.casefold()
    ]
    return replace(document, metadata={UNANSWERABLE: [rng.choice(foreign)]}) if foreign else document
