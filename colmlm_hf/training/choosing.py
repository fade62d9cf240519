"""The loss for keys without blocks: each query chooses among all keys of the step, or chooses none."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, pad

from colmlm_hf.modeling.contrastive import gathered
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.training.arguments import CoLMLMTrainingArguments
from colmlm_hf.training.pieces import NO_ANSWER

_BAR = 0.6  # the cosine of the choice "none"
_HIDDEN_ANSWER_WEIGHT = 0.25


def choice_loss(logits: Tensor, answers: Tensor, none: float) -> Tensor:
    """Summed over the rows of `logits` [queries, keys]. `none` is the logit of giving no answer.

    A question that has an answer is asked a second time with its key hidden, and should then get none.
    """
    logits = pad(logits, (1, 0), value=none)
    answers = answers - NO_ANSWER
    hidden = logits.scatter(1, answers[:, None], -torch.inf)[answers > 0]
    second = cross_entropy(hidden, answers.new_zeros(len(hidden)), reduction="sum")
    return cross_entropy(logits, answers, reduction="sum") + _HIDDEN_ANSWER_WEIGHT * second


def rivals_hidden(logits: Tensor, answers: Tensor, values: Tensor) -> Tensor:
    """Another key with the answer's own value is not a wrong choice."""
    own = torch.arange(len(values), device=values.device) == answers[:, None]
    same = (pad(values, (0, 1))[answers, None] == values) & (answers != NO_ANSWER)[:, None]
    return logits.masked_fill(same & ~own, -torch.inf)


def choice_terms(
    states: dict[str, Tensor], batches: Sequence[dict[str, Any]], args: CoLMLMTrainingArguments, recipe: KeyRecipe
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The figures over all ranks, and the gradients of `weighted` for this rank's `states`. Each rank holds all scores.

    The loss is on the blended key that a base stores. At `late_key_weight`, each of its halves has to choose alone too.
    """
    everyone = {name: gathered(part.float()) for name, part in states.items()}
    firsts = accumulate((len(batch["keys"]) for batch in batches), initial=everyone["keys"][1].start)
    shifted = [
        batch["answers"].where(batch["answers"] == NO_ANSWER, batch["answers"] + first)
        for batch, first in zip(batches, firsts, strict=False)
    ]
    answers, values = gathered(torch.cat(shifted))[0], gathered(torch.cat([batch["values"] for batch in batches]))[0]
    answerable, temperature = answers != NO_ANSWER, args.contrastive_temperature
    with torch.enable_grad(), torch.autocast(answers.device.type, enabled=False):
        leaves = {name: whole.requires_grad_() for name, (whole, _) in everyone.items()}
        queries = normalize(leaves["queries"], dim=-1) / temperature

        def logits_of(keys: Tensor) -> Tensor:
            return rivals_hidden(queries @ normalize(keys, dim=-1).T, answers, values)

        logits = logits_of(recipe.vectors(leaves["keys"], leaves["late_keys"]))
        loss = choice_loss(logits, answers, _BAR / temperature) / max(1, len(answers))
        early, late = (
            cross_entropy(logits_of(leaves[name]), answers, ignore_index=NO_ANSWER, reduction="sum")
            / answerable.sum().clamp_min(1)
            for name in ("keys", "late_keys")
        )
        weighted = args.contrastive_weight * loss + args.late_key_weight * (early + late)
        gradients = torch.autograd.grad(weighted, list(leaves.values()))
    right = (pad(logits, (0, 1), value=-torch.inf).argmax(1) == answers).sum()
    figures = {"contrastive_loss": loss, "late_key_loss": late, "weighted": weighted}
    figures = {name: value.detach() for name, value in figures.items()} | {"right": right, "pairs": answerable.sum()}
    return figures, {name: whole[everyone[name][1]] for name, whole in zip(leaves, gradients, strict=True)}
