"""The engine for `compile_config`: short passes have fixed shapes and a cache that stays put, as CUDA graphs need."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation.engines.cache import RowCache
from colmlm_hf.generation.engines.flat import FlatEngine
from colmlm_hf.generation.llama import Llama, attention, is_llama

_WIDTHS = (1, 32)  # a step, and a splice with its draft; anything longer is not compiled
_LEAST_CAPACITY, _MOST_GRAPHS = 512, 64
_idle: WeakKeyDictionary[Any, dict[tuple[Any, ...], RowCache]] = WeakKeyDictionary()  # each model's last cache


def _step(llama: Llama, buffers: list[Tensor], ids: Tensor, starts: Tensor) -> Tensor:
    """Every row reads its `ids` [batch, width], over the whole cache. `buffers` are each layer's keys, then values."""
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    positions = starts[:, None] + torch.arange(ids.shape[1], device=ids.device)
    mask = llama.mask(torch.arange(buffers[0].shape[2], device=ids.device) <= positions[..., None])

    def attend(layer: int, queries: Tensor, *new: Tensor) -> Tensor:
        keys, values = buffers[2 * layer : 2 * layer + 2]
        keys[rows, :, positions], values[rows, :, positions] = (states.unflatten(0, ids.shape) for states in new)
        return attention(queries, keys, values, mask)

    return llama(ids.flatten(), positions.flatten(), attend).unflatten(0, ids.shape)


class _StaticCache(RowCache):
    def capacity_for(self, end: int) -> int:
        return max(_LEAST_CAPACITY, 1 << (end - 1).bit_length())  # few sizes, since each is compiled anew


class CompiledEngine(FlatEngine):
    def __init__(self, model: Any, batch_size: int, config: Any) -> None:
        if not is_llama(model.model):
            raise CoLMLMError(
                "With lookups, compile_config needs a Llama backbone with no hooks, biases, quantization or unmerged "
                "adapter. Leave it out."
            )
        super().__init__(model, batch_size)
        self._kind = batch_size, model.device, model.dtype, torch.is_inference_mode_enabled()
        self._cache = _idle.pop(model, {}).get(self._kind) or _StaticCache(batch_size)
        self._step = torch.compile(_step, **{**config.to_dict(), "dynamic": bool(config.dynamic)})

    def close(self) -> None:
        _idle[self._model] = {self._kind: self._cache}

    def _forward(self, rows: list[int], pieces: list[list[int]]) -> Sequence[Tensor]:
        width = next((width for width in _WIDTHS if max(map(len, pieces)) <= width), None)
        if width is None or not self._cache.buffers:
            return super()._forward(rows, pieces)
        end = max(self._lengths) + width
        buffers = [self._cache.buffer(name, buffer, end) for name, buffer in list(self._cache.buffers.items())]
        for buffer in buffers:
            torch._dynamo.mark_static_address(buffer)
        # Idle rows and short pieces write padding beyond their lengths.
        table = [[length, *[0] * width] for length in self._lengths]
        for row, piece in zip(rows, pieces, strict=True):
            table[row][1 : 1 + len(piece)] = piece
        both = torch.tensor(table, device=self._model.device)
        torch.compiler.cudagraph_mark_step_begin()
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            states = self._step(self._llama, buffers, both[:, 1:].contiguous(), both[:, 0].contiguous())
        states = states.clone()  # a graph writes to the same memory each time
        return [states[row, : len(piece)] for row, piece in zip(rows, pieces, strict=True)]
