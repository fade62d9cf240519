"""Corpus rows to a training batch."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from colmlm_hf.corpus.documents import Document, parse_document
from colmlm_hf.corpus.encoding import Encoder
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.packing import IGNORED, pack
from colmlm_hf.training.arguments import CoLMLMTrainingArguments


def training_document(row: Any, where: str) -> Document:
    document = parse_document(row, where)
    for fact in document.facts or ():
        if not fact.question:
            raise CoLMLMError(
                f'Document {document.id!r}: the fact at {fact.start}:{fact.end} has no "question". '
                "Training needs one for every fact."
            )
    return document


class CoLMLMCollator:
    """Packs documents with their blocks, and their facts' questions, into the rows of one forward pass.

    A batch is what `pack` returns, with `queries` beside `keys`: pair i is the states at keys[i] and queries[i].
    """

    def __init__(self, tokenizer: Any, config: Any, args: CoLMLMTrainingArguments) -> None:
        window = min(args.max_length, config.context_length)
        self.encoder = Encoder(tokenizer, config.control_ids, window, late_keys=args.late_key_weight > 0)
        self.max_question_length = args.max_question_length
        self.paraphrase_probability = args.paraphrase_probability
        self.token_loss_fraction = args.token_loss_fraction

    def __call__(self, rows: Sequence[Any]) -> dict[str, Tensor]:
        windows, questions = [], []
        for row in rows:
            document = training_document(row, "A training row")
            facts = document.facts or ()
            values = [
                fact.answer
                if fact.answer and random.random() < self.paraphrase_probability
                else document.text[fact.start : fact.end]
                for fact in facts
            ]
            windows += self.encoder.document(document, values, eos=True)
            questions += [self.encoder.question(fact.question or "", self.max_question_length) for fact in facts]
        batch = pack(windows + questions)
        batch["keys"], batch["queries"] = batch["keys"].split([len(questions)] * 2)
        if self.token_loss_fraction < 1:
            labels = batch["labels"]
            sampled = torch.rand(labels.shape) < self.token_loss_fraction
            batch["labels"] = labels.where(sampled | (labels == self.encoder.control.fact), IGNORED)
        return batch
