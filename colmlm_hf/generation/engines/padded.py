"""The engine for any backbone: transformers' own forward pass, over rows that are padded to one width."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from colmlm_hf.generation.engines.base import Engine
from colmlm_hf.generation.engines.cache import RowCache
from colmlm_hf.generation.llama import is_plain
from colmlm_hf.generation.products import product

_MAX_WIDTH = 512  # longer input is read in pieces, which bounds the attention mask


class _Pass(Cache):
    """One forward pass's view of the cache: `rows`, at `positions` [rows, width], all below `end`."""

    def __init__(self, cache: RowCache, rows: Tensor, positions: Tensor, end: int) -> None:
        super().__init__(layers=[])
        self._cache, self._rows, self._positions, self._end = cache, rows, positions, end

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._store((layer_idx, "keys"), keys), self._store((layer_idx, "values"), values)

    def _store(self, name: tuple[int, str], states: Tensor) -> Tensor:
        buffer, rows = self._cache.buffer(name, states, self._end), self._rows.to(states.device)
        buffer[rows[:, None], :, self._positions.to(states.device)] = states.transpose(1, 2)
        return buffer[:, :, : self._end] if len(rows) == len(buffer) else buffer[rows, :, : self._end]


class PaddedEngine(Engine):
    pads = True

    def __init__(self, model: Any, batch_size: int) -> None:
        super().__init__(batch_size)
        self._model, self._cache = model, RowCache(batch_size)

    def read(self, streams: Mapping[int, Sequence[int]]) -> Iterator[tuple[int, Tensor]]:
        """Read what is new in each row's stream. For each piece, yields its row and final states [tokens, hidden]."""
        while rows := [row for row in sorted(streams) if self._lengths[row] < len(streams[row])]:
            pieces = [list(streams[row][self._lengths[row] :][:_MAX_WIDTH]) for row in rows]
            for row, piece, states in zip(rows, pieces, self._forward(rows, pieces), strict=True):
                self._lengths[row] += len(piece)
                yield row, states

    def outcomes(
        self, streams: Mapping[int, Sequence[int]], counts: Mapping[int, int], asking: Container[int] = ()
    ) -> dict[int, list[Tensor]]:
        last: dict[int, list[Tensor]] = {row: [] for row in streams}
        for row, states in self.read(streams):
            last[row] = [*last[row], *states[-counts[row] :]][-counts[row] :]
        if rows := [row for row in streams if row not in asking]:
            logits = self.logits(torch.stack([state for row in rows for state in last[row]]))
            last.update(zip(rows, map(list, logits.split([counts[row] for row in rows])), strict=True))
        return last

    def fork(self, source: int, target: int, length: int) -> None:
        """Row `target` has now read the first `length` tokens of row `source`."""
        self._cache.copy(source, target, length)
        self._lengths[target] = length

    def logits(self, states: Tensor) -> Tensor:
        head = self._model.lm_head
        return (product(states, head.weight) if is_plain(head) else head(states)).float().contiguous()

    def _forward(self, rows: list[int], pieces: list[list[int]]) -> Sequence[Tensor]:
        """The states of each piece, which follows its row's length. `rows` rise."""
        # Short pieces are padded on the right. What that writes lies beyond the row's length, where no token looks.
        device, dtype = self._model.device, self._model.dtype
        width, starts = max(map(len, pieces)), [self._lengths[row] for row in rows]
        end = max(starts) + width
        positions = torch.tensor(starts, device=device)[:, None] + torch.arange(width, device=device)
        future = torch.arange(end, device=device) > positions[:, None, :, None]  # [rows, 1, width, end]
        states = self._model.model(
            input_ids=torch.tensor([piece + [0] * (width - len(piece)) for piece in pieces], device=device),
            position_ids=positions.clamp_max(self._model.model.config.max_position_embeddings - 1),
            attention_mask=torch.zeros_like(future, dtype=dtype).masked_fill_(future, torch.finfo(dtype).min),
            cache=_Pass(self._cache, torch.tensor(rows, device=device), positions, end),
            use_cache=True,
        ).last_hidden_state
        return [own[: len(piece)] for own, piece in zip(states, pieces, strict=True)]
