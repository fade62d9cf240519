"""Negative Preference Optimization (the paper's Table 11), with open-unlearning's term for the retained set."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import get_linear_schedule_with_warmup

from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.modeling.losses import next_tokens
from colmlm_hf.modeling.packing import IGNORED, masked_inputs, pack
from colmlm_hf.modeling.states import batches

BETA, LEARNING_RATE, BATCH_SIZE, EPOCHS = 0.1, 6e-5, 32, 8
SEEDS = (0, 42, 69, 420, 4497)


def _row_losses(head: Any, states: Tensor, targets: Tensor, owners: Tensor, count: int) -> Tensor:
    scored = targets != IGNORED
    losses = cross_entropy(head(states[scored]).float(), targets[scored], reduction="none")
    return losses.new_zeros(count).index_add(0, owners, losses)


def answer_losses(model: Any, passages: Sequence[Passage]) -> Tensor:
    """Each passage's summed negative log-likelihood: [passages]."""
    # With a key on each passage's first token, `pack` tells where it has put them.
    batch = pack([Passage(one.ids, one.predicted, keys=[0]) for one in passages])
    batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
    targets, (firsts, order) = next_tokens(batch["labels"]), batch["keys"].sort()
    places = (targets != IGNORED).flatten().nonzero()[:, 0]
    owners = order[torch.searchsorted(firsts, places, right=True) - 1]
    scorer = partial(_row_losses, targets=targets, owners=owners, count=len(passages))
    return model(**masked_inputs(batch, model.dtype), scorer=scorer).scores


def forget_loss(losses: Tensor, reference: Tensor) -> Tensor:
    """For each answer, from its negative log-likelihood now and before unlearning."""
    return -2 / BETA * logsigmoid(BETA * (losses - reference))


def steps_of(forget: int, epochs: int) -> int:
    return epochs * -(-forget // BATCH_SIZE)


def unlearn(model: Any, forget: Sequence[Passage], retain: Sequence[Passage], epochs: int, seed: int) -> Iterator[int]:
    """Trains `model` in place, and yields the number of each step after it, with the model ready to be measured."""
    reference = torch.zeros(len(forget), device=model.device)
    with torch.no_grad():
        for part in batches(forget, model.device):
            reference[part] = answer_losses(model, [forget[index] for index in part])
    rng, total = random.Random(seed), steps_of(len(forget), epochs)
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.01, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, total // 10, total)
    orders = (rng.sample(range(len(forget)), len(forget)) for _ in range(epochs))
    chosen = (order[first : first + BATCH_SIZE] for order in orders for first in range(0, len(forget), BATCH_SIZE))
    for step, indices in enumerate(chosen, 1):
        model.train()
        lost, kept = [forget[index] for index in indices], rng.choices(retain, k=len(indices))
        for part in batches(lost, model.device):
            losses = answer_losses(model, [lost[at] for at in part])
            (forget_loss(losses, reference[[indices[at] for at in part]]).sum() / len(lost)).backward()
        tokens = sum(sum(passage.predicted) for passage in kept)
        for part in batches(kept, model.device):
            (answer_losses(model, [kept[at] for at in part]).sum() / tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        model.eval()
        yield step
