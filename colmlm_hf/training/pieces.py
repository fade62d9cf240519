"""Documents as the pieces that training packs, caches and counts."""

import hashlib
import json
import random
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.encoding import Encoder, Passage
from colmlm_hf.training.arguments import CoLMLMTrainingArguments

_ENCODING_VERSION = 1  # raise it with any change to a document's ids, or older caches would be read as current


class Piece(NamedTuple):
    """A document, or one window of a long one, and the ids of a question for each of its keys."""

    passage: Passage
    questions: list[list[int]]


class PieceEncoder:
    def __init__(self, tokenizer: Any, config: Any, args: CoLMLMTrainingArguments) -> None:
        self.length = min(args.max_length, config.context_length)
        self.has_blocks = args.method != "standard"
        self._encoder = Encoder(tokenizer, config.control_ids, self.length, late_keys=args.late_key_weight > 0)
        self._question_length, self._paraphrases = args.max_question_length, args.paraphrase_probability
        self._seed = args.seed if 0 < self._paraphrases < 1 else 0

    @cached_property
    def fingerprint(self) -> str:
        """Of everything but the documents that decides the pieces."""
        encoder, tokenizer = self._encoder, self._encoder.tokenizer
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules.update(truncation=None, padding=None)  # left behind by the last call
        settings = [_ENCODING_VERSION, rules, encoder.start, tokenizer.eos_token_id, encoder.control, self.length]
        settings += [self.has_blocks, encoder.late_keys, self._question_length, self._paraphrases, self._seed]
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
        questions = iter(self._encoder.questions([fact.question or "" for fact in facts], self._question_length))
        passages = self._encoder.document(document, values, eos=True)
        return [Piece(passage, list(islice(questions, len(passage.keys)))) for passage in passages]
