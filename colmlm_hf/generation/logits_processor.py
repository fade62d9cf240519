"""Which control tokens may be sampled."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor


class FactLogitsProcessor(LogitsProcessor):
    """Bans `</FACT>` and `<FACT-q>` always, and `<FACT>` straight after a block or a miss.

    For a model that writes its queries, their first token stands for `<FACT>`, and the others are always banned.

    Args:
        config: The model's `CoLMLMConfig`.
        lookups: False bans `<FACT>` everywhere.
    """

    def __init__(self, config: Any, lookups: bool = True) -> None:
        self.control, self.lookups = config.control_ids, lookups and config.method != "cross-attention"
        self._never = [token for token in config.reserved_ids if token != self.control.fact]
        self._bans: dict[int, Tensor | bool] = {}  # by the length of the ids that they follow

    def ban(self, input_ids: Tensor, rows: Tensor | None = None) -> None:
        """Ban `<FACT>` for the one token that follows `input_ids`, in all rows or in those of the mask `rows`."""
        length = input_ids.shape[1]
        self._bans[length] = True if rows is None else rows | self._bans.get(length, False)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        length = input_ids.shape[1]
        self._bans = {length: self._bans.get(length, False)}
        banned = (input_ids[:, -1:] == self.control.fact_end).any(1) | self._bans[length] | (not self.lookups)
        scores = scores.clone()
        scores[:, self._never] = -torch.inf
        scores[:, self.control.fact].masked_fill_(banned.to(scores.device), -torch.inf)
        return scores
