"""A trial base in memory: held-out documents indexed as plain text, and their questions as lookups in it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from colmlm_hf.corpus.documents import START, Document, Fact
from colmlm_hf.corpus.encoding import Encoder, Passage
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.corpus.surroundings import Surroundings
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.keys import document_keys
from colmlm_hf.indexing.spanning import SpanFinder
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.matching import match
from colmlm_hf.modeling.ranker import cosines
from colmlm_hf.modeling.states import make_queries, read_states
from colmlm_hf.training.ranking import Choice
from colmlm_hf.training.subjects import subject_of

_QUESTION_TOKENS, _PROBES_AT_ONCE = 128, 256
FOREIGN_DEPTH = 8  # of a lookup without its subject; its best fact is nearly always among so many


class Probe(NamedTuple):
    document: Document
    question: str
    fact: Fact | None  # None if the document does not answer it


class Trial:
    def __init__(self, model: Any, tokenizer: Any, documents: Sequence[Document], spans: str) -> None:
        self.model, self.tokenizer, self.recipe = model, tokenizer, KeyRecipe(**model.config.key_recipe)
        indexed = SpanFinder()(spans, documents, lambda: model, gaps=not self.recipe.blocks)
        self.stored = [(document, fact) for document in indexed for fact in document.facts or ()]
        self.probes = [
            Probe(one, fact.question, fact) for one in documents for fact in one.facts or () if fact.question
        ]
        self.subjects = np.array([subject_of(document) for document, _ in self.stored])
        if not self.probes or len(set(self.subjects)) < 2:
            raise CoLMLMError("The held-out documents have too few facts to calibrate on. Raise held_out_documents.")
        self.probes += [Probe(one, question, None) for one in documents for question in one.unanswerable]
        self.keys = np.concatenate(document_keys(model, tokenizer, self.recipe, indexed))

        questions, context = [probe.question for probe in self.probes], model.config.context_length
        rows = Encoder(tokenizer, model.config.control_ids, context).probes(questions, min(_QUESTION_TOKENS, context))
        states = read_states(model, [Passage.prompt(ids) for ids in rows])[0]
        self.queries = make_queries(model, tokenizer, self.recipe, states, questions)
        self.around = [
            Surroundings.of(one.title, one.text, (fact.start, fact.end), sentences.around(fact.start, fact.end))
            for one in indexed
            for sentences in [Sentences(one.text)]
            for fact in one.facts or ()
        ]

    @cached_property
    def _nearest(self) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        """By probe: the best places and their scores, first without its subject and then with it."""
        found = []
        for first in range(0, len(self.probes), _PROBES_AT_ONCE):
            part = slice(first, first + _PROBES_AT_ONCE)
            for probe, scores in zip(self.probes[part], self.queries[part] @ self.keys.T, strict=True):
                order = np.argsort(-scores, kind="stable")
                foreign = order[(self.subjects != subject_of(probe.document))[order]]
                kept = (places[: max(self.recipe.reranked, FOREIGN_DEPTH)].copy() for places in (foreign, order))
                found.append([(places, scores[places]) for places in kept])
        return found

    def nearest(self, number: int, k: int, own_subject: bool = True) -> tuple[list[int], np.ndarray]:
        """A probe's nearest facts and their scores, with or without its subject in the base."""
        places, scores = self._nearest[number][own_subject]
        return places[:k].tolist(), scores[:k]

    def is_right(self, number: int, place: int) -> bool:
        """By the paper's rule: the value holds the answer."""
        (document, _, fact), value = self.probes[number], self.around[place].value.casefold()
        answers = (document.text[fact.start : fact.end], fact.answer) if fact else ()
        return any(answer and answer.casefold() in value for answer in answers)

    def choice(self, number: int, places: list[int]) -> Choice:
        """Only a fact of the probe's own document is right, but another that has the answer is not wrong."""
        (document, question, fact), query = self.probes[number], self.queries[number]
        right, wrong = [], []
        for place in places:
            (source, span), holds = self.stored[place], self.is_right(number, place)
            own = source.id == document.id
            right.append(own and holds)
            wrong.append(not holds and not (own and fact and fact.start < span.end and span.start < fact.end))
        around, parts = [self.around[place] for place in places], cosines(self.recipe, query, self.keys[places])
        is_question = not question.endswith(START)
        matches = match(self.model, self.tokenizer, question.removesuffix(START), is_question, around, parts)
        return Choice(matches, torch.tensor(right), torch.tensor(wrong))
