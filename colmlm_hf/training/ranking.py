"""Fitting a model's ranker on lookups whose right facts are known."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from colmlm_hf.modeling.matching import Matches
from colmlm_hf.modeling.ranker import LAYERS, Ranker, logits_of

_EPOCHS, _BATCH, _RATE, _DECAY = 20, 32, 6e-3, 0.1  # more epochs overfit a few thousand lookups


class Choice(NamedTuple):
    """A lookup's nearest facts. If none is right, it should get no answer."""

    matches: Matches
    right: Tensor  # [facts]
    wrong: Tensor  # one that is neither, such as half of the answer, does not count
    weight: float = 1.0


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    sizes = torch.tensor([one.shape for one in tensors]).amax(0).tolist()
    stacked = tensors[0].new_zeros(len(tensors), *sizes)
    for row, one in zip(stacked, tensors, strict=True):
        row[tuple(map(slice, one.shape))] = one
    return stacked


def _batch(choices: Sequence[Choice]) -> tuple[Matches, Tensor, Tensor, Tensor]:
    """The masks have a first column for the choice of no answer."""
    matches = Matches(*map(_stacked, zip(*(one.matches for one in choices), strict=True)))
    right, wrong = _stacked([one.right for one in choices]), _stacked([one.wrong for one in choices])
    wanted = torch.cat([~right.any(1, keepdim=True), right], 1)
    return matches, wanted, pad(right | wrong, (1, 0), value=True), torch.tensor([one.weight for one in choices])


@torch.enable_grad()
def fit(ranker: Ranker, choices: Sequence[Choice], seed: int = 0) -> None:
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: (torch.randn(rows, columns + 1, generator=generator) / (2 * columns**0.5)).requires_grad_()
        for name, (rows, columns) in LAYERS.items()
    }
    seen = torch.cat([one.matches.facts for one in choices])
    layers = {**weights, "mean": seen.mean(0), "spread": seen.std(0, correction=0).clamp_min(0.05)}
    optimizer = torch.optim.AdamW(weights.values(), _RATE, weight_decay=_DECAY)
    order = sorted(choices, key=lambda one: len(one.matches.weights))  # little padding
    batches = [_batch(order[first : first + _BATCH]) for first in range(0, len(order), _BATCH)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _EPOCHS * len(batches))
    for _ in range(_EPOCHS):
        for index in torch.randperm(len(batches), generator=generator).tolist():
            matches, wanted, counted, weight = batches[index]
            logits = pad(logits_of(layers, matches), (1, 0))
            total, own = (logits.masked_fill(~mask, -torch.inf).logsumexp(1) for mask in (counted, wanted))
            optimizer.zero_grad()
            ((total - own) @ weight / _BATCH).backward()
            optimizer.step()
            schedule.step()
    ranker.load_state_dict({name: table.detach() for name, table in layers.items()})
