"""Questions as people type them, and the prompts and sentences that can be made of them."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from colmlm_hf.corpus.documents import START, UNANSWERABLE, Document, Fact
from colmlm_hf.corpus.sentences import Sentences

_BE = "(is|was|are|were)"
_STATEMENTS = [
    (re.compile(pattern), template)
    for pattern, template in [
        (rf"What {_BE} (.+) (called|known as|known for|named|made of|used for|based on)\?", r"\2 \1 \3"),
        (rf"(?:When|Where|In wh\w+ year|What year) {_BE} (.+) (\w+ed|born|built|held|written)\?", r"\2 \1 \3 in"),
        (rf"(?:What|Who) {_BE} ((?:the|\w+(?: \w+)?'s) .+(?<!ed)(?<! to| in| of| by| as| on)(?<! for))\?", r"\2 \1"),
        (r"Who (\w+ed|wrote|won|led|built|made) (.+)\?", r"The one who \1 \2 was"),
    ]
]
_ANSWER_LINES = ["\nThe answer is", "\nThe answer is", "\nAnswer:", " It is"]


def start_of(question: str) -> str | None:
    """The sentence start that a question is, or that a rule can turn it into."""
    if question.endswith(START):
        return question.removesuffix(START)
    for pattern, template in _STATEMENTS:
        if match := pattern.fullmatch(question):
            start = match.expand(template)
            return start[0].upper() + start[1:]
    return None


def varied(document: Document, rng: random.Random) -> Document:
    """Some questions become sentence starts, prompts or lower case. Some starts follow a sentence, as in a reply."""
    opening = document.text[slice(*Sentences(document.text).around(0, 1))]

    def vary(question: str, value: str = "") -> str:
        draw, start = rng.random(), start_of(question)
        if start and (question.endswith(START) or rng.random() < 0.5):
            follows = draw < 0.12 and len(opening) < 200 and opening.endswith(".") and value not in opening
            return f"{opening} {start}{START}" if follows else start + START
        if draw < 0.08:
            return question + rng.choice(_ANSWER_LINES) + START
        return question.lower().rstrip("?") if draw < 0.22 else question

    facts = tuple(
        replace(fact, question=vary(fact.question, document.text[fact.start : fact.end]), answer=None)
        for fact in document.facts or ()
        if fact.question
    )
    return replace(document, facts=facts, metadata={UNANSWERABLE: [vary(one) for one in document.unanswerable]})


def shape_of(value: str) -> str:
    return re.sub(r"[a-z]+", "a", re.sub(r"[A-Z]\w*", "A", re.sub(r"\d", "0", value)))


def replies(documents: Sequence[Document], rng: random.Random) -> Iterator[Document]:
    """For each document, up to three prompts with their values, which teach when to look up and to copy the result.

    Some values are swapped for others of their shape, so that they contradict what the backbone believes. A few blocks
    hold a number where a name is due, and go unused.
    """
    by_shape = defaultdict(list)
    for document in documents:
        for fact in document.facts or ():
            value = document.text[fact.start : fact.end]
            by_shape[shape_of(value)].append(value)
    for document in documents:
        asked = [fact for fact in document.facts or () if fact.question]
        starts = [fact for fact in asked if start_of(fact.question or "")]
        chosen = starts if starts and rng.random() < 0.85 else asked
        text, facts = "", []
        for fact in rng.sample(chosen, min(3, len(chosen))):
            question, value = fact.question or "", document.text[fact.start : fact.end]
            start = start_of(question) if chosen is starts or question.endswith(START) else None
            text += f"{start or question + rng.choice(_ANSWER_LINES)} "
            value = rng.choice(by_shape[shape_of(value)]) if rng.random() < 0.4 else value
            unused = rng.choice(by_shape["00"] or [None]) if value.istitle() and rng.random() < 0.05 else None
            facts.append(Fact(len(text), len(text) + len(value), answer=unused))
            text += f"{value}.{' ' if start else chr(10)}"
        if facts:
            yield Document(f"{document.id}-reply", "", text.rstrip(), tuple(facts))
