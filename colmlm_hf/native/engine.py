"""The llama.cpp engine. A query is the final state of the live context, so no token is read again for it."""

import ctypes
import weakref
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation.engines.base import Engine
from colmlm_hf.native.folder import need

_AT_ONCE, _LEAST_CAPACITY, MOST_ROWS = 512, 1024, 256
_LONGEST_ASKING = 64  # when it gives states, llama.cpp computes logits for every token of the pass


class _Token(NamedTuple):
    id: int
    row: int
    position: int
    wanted: bool


class Weights:
    """A loaded GGUF file, and the context that was last used with it."""

    def __init__(self, path: Path) -> None:
        self.api = api = need("llama_cpp")
        api._logger.logger.setLevel("CRITICAL")
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.n_gpu_layers = 0
        self.handle = api.llama_model_load_from_file(bytes(path), options)
        if not self.handle:
            raise CoLMLMError(f"llama.cpp cannot read {path}. Export the model again.")
        weakref.finalize(self, api.llama_model_free, self.handle).atexit = False
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle))
        self.hidden_size = api.llama_model_n_embd(self.handle)
        self.idle: list[_Context] = []


class _Context:
    """Room for `capacity` tokens, which `rows` sequences share."""

    def __init__(self, weights: Weights, rows: int, capacity: int) -> None:
        api, options = weights.api, weights.api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.kv_unified = capacity, rows, True
        options.n_batch = options.n_ubatch = _AT_ONCE
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.pooling_type = api.LLAMA_POOLING_TYPE_NONE
        self.rows, self.capacity, self.handle = rows, capacity, api.llama_init_from_model(weights.handle, options)
        if not self.handle:
            raise CoLMLMError(f"llama.cpp has no room for {capacity} tokens. Lower the batch size.")
        self.memory, self.batch = api.llama_get_memory(self.handle), api.llama_batch_init(_AT_ONCE, 0, 1)
        weakref.finalize(self, api.llama_free, self.handle).atexit = False
        weakref.finalize(self, api.llama_batch_free, self.batch).atexit = False


class LlamaCppEngine(Engine):
    def __init__(self, weights: Weights, batch_size: int) -> None:
        if batch_size > MOST_ROWS:
            raise CoLMLMError(
                f"llama.cpp takes up to {MOST_ROWS} rows at once, not {batch_size}. Lower the batch size."
            )
        super().__init__(batch_size)
        self._weights, self._api = weights, weights.api
        try:
            context = weights.idle.pop()
        except IndexError:
            context = None
        self._context = (
            context if context and context.rows >= batch_size else _Context(weights, batch_size, _LEAST_CAPACITY)
        )

    def close(self) -> None:
        self._api.llama_memory_clear(self._context.memory, False)
        self._weights.idle[:] = [self._context]

    def roll_back(self, row: int, count: int) -> None:
        super().roll_back(row, count)
        if count:
            self._api.llama_memory_seq_rm(self._context.memory, row, self._lengths[row], -1)

    def outcomes(
        self, streams: Mapping[int, Sequence[int]], counts: Mapping[int, int], asking: Container[int] = ()
    ) -> dict[int, list[Tensor]]:
        tokens = [
            _Token(stream[position], row, position, position >= len(stream) - counts[row])
            for row, stream in streams.items()
            for position in range(self._lengths[row], len(stream))
        ]
        self._make_room(sum(self._lengths) + len(tokens))
        passes = [tokens]
        if len(tokens) > _LONGEST_ASKING and any(row in asking for row in streams):
            passes = [[token for token in tokens if token.wanted == wanted] for wanted in (False, True)]
        found: dict[int, list[Tensor]] = {row: [] for row in streams}
        for own in passes:
            for first in range(0, len(own), _AT_ONCE):
                self._decode(own[first : first + _AT_ONCE], asking, found)
        return found

    def _decode(self, tokens: list[_Token], asking: Container[int], found: dict[int, list[Tensor]]) -> None:
        api, handle, batch = self._api, self._context.handle, self._context.batch
        with_states = any(token.wanted and token.row in asking for token in tokens)
        batch.n_tokens = len(tokens)
        for place, token in enumerate(tokens):
            batch.token[place], batch.pos[place], batch.logits[place] = (
                token.id,
                token.position,
                token.wanted or with_states,
            )
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, token.row
            self._lengths[token.row] += 1
        api.llama_set_embeddings(handle, with_states)
        if status := api.llama_decode(handle, batch):
            raise CoLMLMError(
                f"llama.cpp could not read the text (status {status}). Check that the ids are this model's."
            )
        for place, token in enumerate(tokens):
            if token.wanted and token.row in asking:
                found[token.row].append(_copied(api.llama_get_embeddings_ith(handle, place), self._weights.hidden_size))
            elif token.wanted:
                found[token.row].append(_copied(api.llama_get_logits_ith(handle, place), self._weights.vocab_size))

    def _make_room(self, tokens: int) -> None:
        """A context cannot grow, so its rows move to a larger one."""
        api, old = self._api, self._context
        if tokens <= old.capacity:
            return
        self._context = _Context(self._weights, old.rows, 2 * tokens)
        for row in (row for row, length in enumerate(self._lengths) if length):
            saved = (ctypes.c_uint8 * api.llama_state_seq_get_size(old.handle, row))()
            size = api.llama_state_seq_get_data(old.handle, saved, len(saved), row)
            if not api.llama_state_seq_set_data(self._context.handle, saved, size, row):
                raise CoLMLMError("llama.cpp could not enlarge its context. Lower the batch size.")


def _copied(pointer: Any, size: int) -> Tensor:
    return torch.from_numpy(np.ctypeslib.as_array(pointer, (size,)).copy())
