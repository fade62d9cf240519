"""The engine for a plain Llama: a pass costs what its tokens do, however they are spread over the rows."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colmlm_hf.generation.engines.padded import PaddedEngine
from colmlm_hf.generation.llama import Llama, attention, is_llama


class _Run(NamedTuple):
    """Neighbouring rows with pieces of one width. They attend together, to a slice of the cache."""

    rows: slice
    tokens: slice
    end: int
    mask: Tensor | None


class FlatEngine(PaddedEngine):
    pads = False

    def __init__(self, model: Any, batch_size: int) -> None:
        super().__init__(model, batch_size)
        self._llama = Llama(model.model)

    def _runs(self, rows: list[int], widths: list[int], positions: Tensor) -> list[_Run]:
        runs, first = [], 0
        for (_, width), places in groupby(range(len(rows)), lambda place: (rows[place] - place, widths[place])):
            own = [rows[place] for place in places]
            starts, tokens = {self._lengths[row] for row in own}, slice(first, first := first + len(own) * width)
            end, mask = max(starts) + width, None
            if width > 1 or len(starts) > 1:
                mask = self._llama.mask(torch.arange(end).to(positions) <= positions[tokens].view(-1, width, 1))
            runs.append(_Run(slice(own[0], own[-1] + 1), tokens, end, mask))
        return runs

    def _forward(self, rows: list[int], pieces: list[list[int]]) -> Sequence[Tensor]:
        table = [
            (token, row, position)
            for row, piece in zip(rows, pieces, strict=True)
            for position, token in enumerate(piece, self._lengths[row])
        ]
        ids, owners, positions = torch.tensor(table, device=self._model.device).T.contiguous()
        widths = list(map(len, pieces))
        runs = self._runs(rows, widths, positions)
        end = max(run.end for run in runs)

        def stored(layer: int, kind: str, states: Tensor) -> Tensor:
            buffer = self._cache.buffer((layer, kind), states, end)
            buffer[owners, :, positions] = states
            return buffer

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys, values = stored(layer, "keys", keys), stored(layer, "values", values)
            parts = [
                attention(queries[tokens], keys[own, :, :last], values[own, :, :last], mask)
                for own, tokens, last, mask in runs
            ]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return self._llama(ids, positions, attend).split(widths)


def torch_engine(model: Any, batch_size: int) -> PaddedEngine:
    return (FlatEngine if is_llama(model.model) else PaddedEngine)(model, batch_size)
