"""The cross-attention method: every state is a query, and takes in the nearest values before it predicts a token."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, groupby, repeat
from typing import Any

import torch
from torch import Tensor

from colmlm_hf.generation.lookahead import Lookahead
from colmlm_hf.generation.methods.base import Method
from colmlm_hf.generation.rows import Row
from colmlm_hf.knowledge.records import Record, lookup_record

# From states and each one's facts: the fused states, and the weights of attention [states, most facts].
Fuse = Callable[[Tensor, list[list[Record]]], tuple[Tensor, Tensor]]


class _Fusing(Lookahead):
    """Fusion comes after the last layer, so the cache holds plain text, whatever was found."""

    guesses = False
    _method: "FusedValues"
    _engine: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        for path in self._paths:
            path.row.opens_with_lookup = False  # as every step does

    def _wants_state(self, index: int, read: list[int]) -> bool:
        return True

    def logits(self, indices: Sequence[int], splices: Mapping[int, list[int]] = {}) -> Tensor:
        states, lookups = self._method.fused(super().logits(indices))
        for index, lookup in zip(indices, lookups, strict=True):
            if lookup:
                self._paths[index].row.record(lookup, [])
        return self._engine.logits(states)


class FusedValues(Method):
    """A lookup is the fact that a step attended to most, with its share of all facts' `attention`, and its rivals."""

    reader = _Fusing

    def __init__(self, fuse: Fuse, *args: Any) -> None:
        super().__init__(*args)
        self._fuse = fuse

    @torch.no_grad()
    def fused(self, states: Tensor) -> tuple[Tensor, list[Record | None]]:
        """A fact under the threshold gets no attention."""
        found = self._search(states, [""] * len(states))
        states, weights = self._fuse(states, [[one for one in own if one.score >= self._threshold] for own in found])
        lookups: list[Record | None] = []
        for own, shares in zip(found, weights.tolist(), strict=True):
            if not (total := sum(shares)):
                lookups.append(None)
                continue
            pairs = sorted(zip(own, chain(shares, repeat(0.0)), strict=False), key=lambda pair: -pair[1])
            facts = [Record(fact, attention=share / total) for fact, share in pairs]
            lookups.append(Record(lookup_record(facts, self._threshold, listed=True), attention=facts[0].attention))
        return states, lookups

    def citations(self, row: Row) -> list[Record]:
        """Of the steps that attended to one fact in a row: the one at which its value begins, or else the first."""
        lookups = super().citations(row)
        gaps = [step - number for number, step in enumerate(row.lookup_steps())]
        groups = groupby(zip(gaps, lookups, strict=True), lambda pair: (pair[0], pair[1].fact_id))
        runs = ([lookup for _, lookup in run] for _, run in groups)
        return [next((lookup for lookup in reversed(run) if lookup.used), run[0]) for run in runs]
