"""The engine: the only code that runs the model during decoding, and the only code that touches its cache."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

_MAX_WIDTH = 512  # longer input is read in pieces, which bounds the attention mask


class _RowCache(Cache):
    """Keeps each token at its own position in its row, so rows differ in length with no holes and move separately."""

    def __init__(self, batch_size: int) -> None:
        super().__init__(layers=[])
        self._batch_size = batch_size
        self._buffers: dict[tuple[int, str], Tensor] = {}  # each [batch, heads, capacity, head size]

    def aim(self, rows: Tensor, positions: Tensor, end: int) -> None:
        """The next forward pass has these rows, in rising order, at `positions` [rows, width], all below `end`."""
        self._rows, self._positions, self._end = rows, positions, end

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._store((layer_idx, "keys"), keys), self._store((layer_idx, "values"), values)

    def copy(self, source: int, target: int, length: int) -> None:
        for buffer in self._buffers.values():
            buffer[target, :, :length] = buffer[source, :, :length]

    def _store(self, name: tuple[int, str], states: Tensor) -> Tensor:
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape[2] < self._end:
            grown = states.new_zeros(self._batch_size, states.shape[1], self._end * 5 // 4 + 32, states.shape[3])
            if buffer is not None:
                grown[:, :, : buffer.shape[2]] = buffer
            buffer = self._buffers[name] = grown
        rows = self._rows.to(buffer.device)
        buffer[rows[:, None], :, self._positions.to(buffer.device)] = states.transpose(1, 2)
        return buffer[:, :, : self._end] if len(rows) == self._batch_size else buffer[rows, :, : self._end]


class TorchEngine:
    """Runs any subset of a batch's rows, each by its own number of tokens, in one forward pass."""

    def __init__(self, model: Any, batch_size: int, use_cache: bool = True) -> None:
        self._model, self._use_cache = model, use_cache
        self._cache = _RowCache(batch_size)
        self._lengths = [0] * batch_size

    def extend(self, streams: Mapping[int, Sequence[int]]) -> Tensor:
        """Read what is new in each row's stream; returns the final states of their last tokens [rows, hidden]."""
        last = {row: states[-1] for row, states in self.read(streams)}
        return torch.stack([last[row] for row in streams])

    def read(self, streams: Mapping[int, Sequence[int]]) -> Iterator[tuple[int, Tensor]]:
        """As `extend`, but yields a row and all its new states [tokens, hidden], for each piece that is read."""
        if not self._use_cache:
            for row in streams:
                self.drop(row)
        while rows := [row for row in sorted(streams) if self._lengths[row] < len(streams[row])]:
            pieces = [list(streams[row][self._lengths[row] :][:_MAX_WIDTH]) for row in rows]
            for row, piece, states in zip(rows, pieces, self._forward(rows, pieces), strict=True):
                self._lengths[row] += len(piece)
                yield row, states[: len(piece)]

    def fork(self, source: int, target: int, length: int) -> None:
        """Row `target` has now read the first `length` tokens of row `source`."""
        self._cache.copy(source, target, length)
        self._lengths[target] = length

    def logits(self, states: Tensor) -> Tensor:
        return self._model.lm_head(states).float()

    def roll_back(self, row: int, count: int) -> None:
        self._lengths[row] -= count

    def drop(self, row: int) -> None:
        self._lengths[row] = 0

    def _forward(self, rows: list[int], pieces: list[list[int]]) -> Tensor:
        # Short pieces are padded on the right. What that writes lies beyond the row's length, where no token looks.
        device, dtype = self._model.device, self._model.dtype
        width, starts = max(map(len, pieces)), [self._lengths[row] for row in rows]
        end = max(starts) + width
        positions = torch.tensor(starts, device=device)[:, None] + torch.arange(width, device=device)
        future = torch.arange(end, device=device) > positions[:, None, :, None]  # [rows, 1, width, end]
        self._cache.aim(torch.tensor(rows, device=device), positions, end)
        return self._model.model(
            input_ids=torch.tensor([piece + [0] * (width - len(piece)) for piece in pieces], device=device),
            position_ids=positions.clamp_max(self._model.model.config.max_position_embeddings - 1),
            attention_mask=torch.zeros_like(future, dtype=dtype).masked_fill_(future, torch.finfo(dtype).min),
            cache=self._cache,
            use_cache=True,
        ).last_hidden_state
