"""The figures on held-out documents. None depends on how they are batched, but for cross-attention's."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.contrastive import summed
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.losses import next_tokens, token_scores
from colmlm_hf.modeling.packing import IGNORED
from colmlm_hf.training.arguments import CONTRASTIVE, CoLMLMTrainingArguments
from colmlm_hf.training.collator import collate
from colmlm_hf.training.mixture import fill_rows
from colmlm_hf.training.objective import States, contrastive_terms, forward
from colmlm_hf.training.pieces import PieceEncoder

_LOSSES = ("loss", "token_loss", "contrastive_loss", "late_key_loss")
FIGURES = (*_LOSSES, "static_perplexity", "retrieval_accuracy", "fact_precision", "fact_recall")


def held_out_batches(documents: Iterable[Document], encode: PieceEncoder, args: CoLMLMTrainingArguments) -> list[Any]:
    """This rank's. Every rank gets as many, and no piece is repeated to even them out."""
    pieces = [piece for document in documents for piece in encode(document)]
    if not pieces:
        raise CoLMLMError("The held-out data has no documents. Give some, or leave it out.")
    rows = [[index] for index in range(len(pieces))]
    if args.packing:
        rows = fill_rows([len(piece.passage) for piece in pieces], encode.length)
    size = args.per_device_eval_batch_size
    firsts = (first + args.process_index * size for first in range(0, len(rows), size * args.world_size))
    return [collate([pieces[index] for row in rows[first : first + size] for index in row]) for first in firsts]


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


class HeldOutFigures:
    def __init__(self, args: CoLMLMTrainingArguments, config: Any) -> None:
        self._args, self._fact_id, self._recipe = args, config.control_ids.fact, KeyRecipe(**config.key_recipe)
        self._config = config
        self._sums: list[Tensor] = []
        self._states: list[States] = []
        self._questions: list[dict[str, Tensor]] = []

    @torch.no_grad()
    def add(self, model: Any, batch: dict[str, Any]) -> None:
        targets = next_tokens(batch["labels"])
        scores, states = forward(model, self._config, batch, token_scores, targets)
        losses, chosen = scores[:, 0], scores[:, 1] == self._fact_id
        is_fact, ids = targets[targets != IGNORED] == self._fact_id, batch["input_ids"]
        # In a block, a written query is all that is predicted.
        in_block = (ids == self._fact_id).cumsum(1) > (ids == self._config.fact_end_token_id).cumsum(1)
        is_text = ~(is_fact | in_block[targets != IGNORED]) if self._config.query_token_ids else ~is_fact
        parts = losses[is_text], is_text, losses, losses.new_ones(len(losses)), is_fact, chosen, chosen & is_fact
        self._sums.append(torch.stack([*(part.sum().float() for part in parts), scores.new_tensor(batch["pieces"])]))
        self._states.append(states)
        self._questions.append({name: batch[name] for name in ("questions", "answers", "values", "keys")})

    def total(self) -> tuple[dict[str, float], int]:
        """The figures over all ranks, each of which has to call this, and the number of pieces."""
        sums = summed(torch.stack(self._sums).sum(0)).tolist()
        text_loss, text, loss, tokens, facts, chosen, chosen_well, pieces = sums
        figures = {"token_loss": _ratio(loss, tokens)}
        figures |= {"loss": figures["token_loss"], "static_perplexity": math.exp(min(_ratio(text_loss, text), 700))}
        if self._args.method in CONTRASTIVE:
            terms = contrastive_terms(self._states, self._questions, self._args, self._recipe)[0]
        if self._args.method in CONTRASTIVE and terms["pairs"]:
            figures["loss"] += terms["weighted"].item()
            figures |= {name: value.item() for name, value in terms.items() if name.endswith("_loss")}
            figures["retrieval_accuracy"] = (terms["right"] / terms["pairs"]).item()
        if facts:
            figures |= {"fact_precision": _ratio(chosen_well, chosen), "fact_recall": chosen_well / facts}
        return figures, int(pieces)
