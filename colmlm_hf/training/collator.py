"""Corpus rows, or pieces, to a training batch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from colmlm_hf.corpus.documents import check_facts, parse_document
from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.modeling.attention import concatenate
from colmlm_hf.training.arguments import CoLMLMTrainingArguments
from colmlm_hf.training.pieces import NO_ANSWER, Piece, PieceEncoder

_NOTHING = Passage([0], [False])  # a rank with no pieces still has to run a forward pass with the others


def collate(pieces: Sequence[Piece]) -> dict[str, Any]:
    """`concatenate`'s row of the pieces and their questions. The key `answers[i]` goes with the query i.

    Equal questions have equal numbers in `questions`, and late keys of equal spans in `values`. For cross-attention,
    `memory` has the queries' places and `texts` their values, and a query is repeated for each of its keys.
    """
    questions = [question for piece in pieces for question in piece.questions]
    batch = concatenate([*(piece.passage for piece in pieces), *map(Passage.prompt, questions)] or [_NOTHING])
    *firsts, keys = accumulate((len(piece.passage.keys) for piece in pieces), initial=0)
    batch["keys"], batch["queries"] = batch["keys"].split([keys, len(questions)])
    numbers = {
        "questions": [hash(tuple(question)) for question in questions],
        "values": [hash(tuple(branch.ids)) for piece in pieces for branch in piece.passage.branches],
        "answers": [
            NO_ANSWER if key == NO_ANSWER else first + key
            for piece, first in zip(pieces, firsts, strict=True)
            for key in piece.answers
        ],
    }
    batch |= {name: torch.tensor(row, dtype=torch.long) for name, row in numbers.items()}
    batch |= {"memory": batch["queries"], "texts": [value for piece in pieces for value in piece.values]}
    if batch["texts"]:
        counts = batch["answers"].diff(append=torch.tensor([keys]))
        batch |= {name: batch[name].repeat_interleave(counts) for name in ("queries", "questions")}
    return {**batch, "pieces": len(pieces)}


class CoLMLMCollator:
    """Puts corpus rows with their blocks, and their facts' questions, into one forward pass of `CoLMLMTrainer`."""

    def __init__(self, tokenizer: Any, config: Any, args: CoLMLMTrainingArguments) -> None:
        self._encode = PieceEncoder(tokenizer, config, args)

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        documents = [parse_document(row, "A training row") for row in rows]
        for document in documents:
            check_facts(document, f"Document {document.id!r}", self._encode.needs)
        return collate([piece for document in documents for piece in self._encode(document)])
