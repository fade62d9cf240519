"""Bidirectional InfoNCE (the paper's equations 1 and 2) over the pairs of all ranks, a strip of scores at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_STRIP_SCORES = 1 << 23


class Contrast(NamedTuple):
    """The figures cover every rank. The gradients are those of `loss` for this rank's own keys and queries."""

    loss: Tensor
    right: Tensor  # how many queries score their own key above every other
    pairs: int
    key_gradients: Tensor
    query_gradients: Tensor


def summed(values: Tensor) -> Tensor:
    """Over the ranks, in place. Every rank has to call it."""
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(values)
    return values


def _by_rank(values: Tensor) -> tuple[Tensor, int]:
    """Every rank's `values`, stacked, and this rank's place among them."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    stacked = values.new_zeros(ranks, *values.shape)
    stacked[rank] = values
    return summed(stacked), rank


def _joined(values: Tensor, own: slice, total: int) -> Tensor:
    joined = values.new_zeros(total, *values.shape[1:])
    joined[own] = values
    return summed(joined)


def gathered(values: Tensor) -> tuple[Tensor, slice]:
    """Every rank's rows, end to end, and where this rank's are."""
    counts, rank = _by_rank(torch.tensor(len(values), device=values.device))
    own = slice(int(counts[:rank].sum()), int(counts[: rank + 1].sum()))
    return _joined(values, own, int(counts.sum())), own


def _directions(states: Tensor) -> tuple[Tensor, Tensor]:
    lengths = states.float().norm(dim=-1, keepdim=True).clamp_min(1e-12)
    return states / lengths, lengths


def _before_normalising(gradients: Tensor, directions: Tensor, lengths: Tensor) -> Tensor:
    along = torch.einsum("pd,pd->p", gradients, directions)[:, None]
    return gradients.addcmul_(directions, along, value=-1).div_(lengths)


@torch.no_grad()
def contrast(keys: Tensor, queries: Tensor, temperature: float, questions: Tensor | None = None) -> Contrast:
    """`keys[i]` and `queries[i]` are the states of this rank's pair i; a rank with none must still call this.

    Pairs with the same number in `questions` are not each other's negatives. The gradients are written out, since
    autograd would keep every score. Each rank scores its own keys against all queries.
    """
    # Dividing by a small temperature magnifies rounding, so this stays in fp32 under mixed precision.
    with torch.autocast(keys.device.type, enabled=False):
        (keys, key_lengths), (queries, query_lengths) = _directions(keys), _directions(queries)
        queries, own = gathered(queries)
        first, total = own.start, len(queries)
        questions = None if questions is None else _joined(questions, own, total)

        def strips() -> Iterator[tuple[slice, Tensor, Tensor]]:
            """Some of this rank's keys, their scores [keys, total], and a view of those of their own pairs."""
            height = max(1, _STRIP_SCORES // max(1, total))
            for start in range(0, len(keys), height):
                rows = slice(start, start + height)
                scores = (keys[rows] / temperature) @ queries.T
                if questions is not None:
                    same = questions[own][rows, None] == questions
                    same.diagonal(first + start).fill_(False)
                    scores.masked_fill_(same, -torch.inf)
                yield rows, scores, scores.diagonal(first + start)

        matched, key_sums = keys.new_zeros(len(keys)), keys.new_zeros(len(keys))  # the sums are log-sum-exps
        query_sums, rivals = keys.new_full((total,), -torch.inf), keys.new_full((total,), -torch.inf)
        for rows, scores, pairs in strips():
            matched[rows], key_sums[rows] = pairs, scores.logsumexp(1)
            query_sums = query_sums.logaddexp(scores.logsumexp(0))
            pairs.fill_(-torch.inf)
            rivals = rivals.maximum(scores.amax(0))
        query_sums, rivals = _by_rank(query_sums)[0].logsumexp(0), _by_rank(rivals)[0].amax(0)
        share = 1 / (2 * max(1, total))
        loss = summed((key_sums + query_sums[own] - 2 * matched).sum() * share)

        key_gradients, query_gradients = torch.zeros_like(keys), torch.zeros_like(queries)
        for rows, scores, pairs in strips():
            from_keys = (scores - key_sums[rows, None]).exp_()
            scores.sub_(query_sums).exp_().add_(from_keys)
            pairs.sub_(2)
            key_gradients[rows].addmm_(scores, queries, alpha=share / temperature)
            query_gradients.addmm_(scores.T, keys[rows], alpha=share / temperature)
        return Contrast(
            loss,
            summed((matched > rivals[own]).sum()),
            total,
            _before_normalising(key_gradients, keys, key_lengths),
            _before_normalising(summed(query_gradients)[own], queries[own], query_lengths),
        )
