"""Documents as the pieces that training packs, caches and counts."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, NamedTuple

from colmlm_hf.corpus.documents import Document, Fact
from colmlm_hf.corpus.encoding import Encoder, Passage
from colmlm_hf.corpus.markup import texts_ids
from colmlm_hf.corpus.queries import QUERY_FORMS, query_parts
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.training.arguments import CoLMLMTrainingArguments

_ENCODING_VERSION = 4  # raise it with any change to a document's ids, or older caches would be read as current
NO_ANSWER = -1


class Piece(NamedTuple):
    """A document, or one window of a long one, and the ids of its questions."""

    passage: Passage
    questions: list[list[int]]
    answers: list[int]  # for each question, which of the passage's keys answers it, or NO_ANSWER
    values: Sequence[str] = ()  # for cross-attention: each question's. It answers all keys up to the next question's

    @property
    def pairs(self) -> int:
        """Or, where the queries are written into the passage, their number."""
        return len(self.questions or self.passage.keys)


def _likeliest(passages: list[Passage], questions: list[list[int]]) -> list[int]:
    """For each question, the passage that has most of its tokens, the rarer ones counting for more."""
    bags = [set(passage.ids) for passage in passages]
    counts = Counter(token for bag in bags for token in bag)
    shares = ([sum(counts[token] ** -2 for token in bag.intersection(ids)) for bag in bags] for ids in questions)
    return [own.index(max(own)) if own else 0 for own in shares]


class PieceEncoder:
    """For a key recipe without blocks, a document is read twice: plain for its keys, and with blocks as language."""

    def __init__(self, tokenizer: Any, config: Any, args: CoLMLMTrainingArguments) -> None:
        self.length = min(args.max_length, config.context_length)
        self.has_blocks = args.method != "standard"
        recipe = KeyRecipe(**config.key_recipe)
        apart = self.has_blocks and not recipe.blocks
        self._method, self._marks = args.method, config.query_token_ids
        asks = ("question",) * (self.has_blocks and not apart)
        self.needs = QUERY_FORMS[args.method].fields if self._marks else asks  # of every fact
        late = args.late_key_weight > 0 and not apart
        self._encoder = Encoder(tokenizer, config.control_ids, self.length, late, marked=recipe.marked)
        window = min(recipe.window or self.length, self.length)
        self._plain = Encoder(tokenizer, config.control_ids, window, late_keys=True, blocks=False) if apart else None
        self._language_share = args.language_share
        self._question_length, self._paraphrases = args.max_question_length, args.paraphrase_probability
        self._seed = args.seed if 0 < self._paraphrases < 1 or 0 < args.language_share < 1 else 0

    @cached_property
    def fingerprint(self) -> str:
        """Of everything but the documents that decides the pieces."""
        encoder, tokenizer = self._encoder, self._encoder.tokenizer
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules.update(truncation=None, padding=None)  # left behind by the last call
        settings = [_ENCODING_VERSION, rules, encoder.start, tokenizer.eos_token_id, encoder.control, self.length]
        settings += [self._method, encoder.late_keys, self._question_length, self._paraphrases, self._seed]
        settings += [self._plain and self._plain.window, self._language_share]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

    @property
    def vocabulary_size(self) -> int:
        return len(self._encoder.tokenizer)

    def __call__(self, document: Document) -> list[Piece]:
        """The same on every call, so that neither a cache nor the number of ranks changes what the model reads."""
        if not self.has_blocks:
            document = replace(document, facts=())
        facts, rng = document.facts or (), random.Random(f"{self._seed} {document.id}")
        values = [
            fact.answer if fact.answer and rng.random() < self._paraphrases else document.text[fact.start : fact.end]
            for fact in facts
        ]
        if self._marks:
            passages = self._encoder.document(document, values, True, [self._written(fact) for fact in facts])
            return [Piece(passage, [], []) for passage in passages]
        if self._plain is None:
            questions = iter(self._encoder.probes([fact.question or "" for fact in facts], self._question_length))
            pieces = [
                Piece(passage, list(islice(questions, len(passage.keys))), list(range(len(passage.keys))))
                for passage in self._encoder.document(document, values, eos=True)
            ]
            return pieces if self._encoder.marked else self._attending(document, pieces, values)
        asked = document.unanswerable or any(fact.question for fact in facts)
        pieces = self._keyed(self._plain, document) if asked else []
        if not asked or rng.random() < self._language_share:
            passages = self._encoder.document(document, values, eos=True)
            pieces += [Piece(replace(passage, keys=[]), [], []) for passage in passages]
        return pieces

    def _written(self, fact: Fact) -> list[int]:
        parts = texts_ids(self._encoder.tokenizer, query_parts(fact, self._method))
        room = max(1, self._question_length // len(parts) - 1)
        return [token for part, mark in zip(parts, self._marks[1:], strict=True) for token in [*part[:room], mark]]

    def _attending(self, document: Document, pieces: list[Piece], values: list[str]) -> list[Piece]:
        """Each token of a span has to find the fact anew, so each state that predicts one is a key in training."""
        spans = [f" {document.text[fact.start : fact.end]}" for fact in document.facts or ()]
        facts, attending = zip(values, map(len, texts_ids(self._encoder.tokenizer, spans)), strict=True), []
        for passage, questions, _, _ in pieces:
            keys, firsts, own = list[int](), [], []
            for key, limit in pairwise([*passage.keys, len(passage.ids) - 1]):
                value, length = next(facts)
                firsts.append(len(keys))
                own.append(value)
                keys += range(key, max(key + 1, min(key + length, limit)))
            attending.append(Piece(replace(passage, keys=keys), questions, firsts, tuple(own)))
        return attending

    def _keyed(self, encoder: Encoder, document: Document) -> list[Piece]:
        """Facts with no question are wrong answers to the others. An unanswerable one goes to the likeliest window."""
        passages = [passage for passage in encoder.document(document) if passage.keys]
        pieces, facts = [], iter(document.facts or ())
        homes = _likeliest(passages, texts_ids(encoder.tokenizer, [f" {one}" for one in document.unanswerable]))
        for number, passage in enumerate(passages):
            own = enumerate(islice(facts, len(passage.keys)))
            asked = [(fact.question, key) for key, fact in own if fact.question]
            asked += [
                (question, NO_ANSWER)
                for question, home in zip(document.unanswerable, homes, strict=True)
                if home == number
            ]
            if asked:
                questions = encoder.probes([question for question, _ in asked], self._question_length)
                passage.predicted = [False] * len(passage.ids)
                pieces.append(Piece(passage, questions, [key for _, key in asked]))
        return pieces
