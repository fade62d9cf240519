"""Greedy decoding of many prompts that continue one document, whose keys and values are computed and held once.

Each document has one row of the cache. Its prompts all write into that row, and a mask keeps them apart: a token sees
its document, and the earlier tokens of its own prompt.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from colmlm_hf.annotation.marking import Marked
from colmlm_hf.errors import CoLMLMError

_DOCUMENT, _PADDING = -1, -2  # in place of a prompt's number
_CPU_TOKENS, _GPU_TOKENS = 8192, 131072  # in the cache, about
_REPLY_TOKENS = 16  # usually

Token = tuple[int, int, int]  # its id, its position, and whose it is


def check_attention(config: Any) -> None:
    kinds = getattr(config, "layer_types", None) or ["sliding" if getattr(config, "sliding_window", None) else "full"]
    if any(not kind.startswith("full") for kind in kinds):
        raise CoLMLMError("A question generator needs full attention in every layer. Choose another backbone.")


class _Rows:
    def __init__(self, model: Any, count: int) -> None:
        self.model, self.cache = model, DynamicCache(config=model.config)
        self.owners = torch.zeros(count, 0, dtype=torch.long, device=model.device)

    def extend(self, rows: list[list[Token]]) -> Tensor:
        """The final states of the new tokens: [rows, longest, hidden]."""
        width = max(map(len, rows))
        padded = [row + [(0, 0, _PADDING)] * (width - len(row)) for row in rows]
        ids, positions, owners = torch.tensor(padded, device=self.model.device).unbind(-1)
        self.owners = torch.cat([self.owners, owners], 1)
        columns, seen = torch.arange(self.owners.shape[1], device=ids.device), self.owners[:, None]
        allowed = ((seen == _DOCUMENT) | (seen == owners[..., None])) & (columns <= columns[-width:, None])
        mask = torch.zeros_like(allowed, dtype=self.model.dtype).masked_fill_(
            ~allowed, torch.finfo(self.model.dtype).min
        )
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask[:, None], "use_cache": True}
        return self.model.get_decoder()(**inputs, cache=self.cache).last_hidden_state

    def keep(self, rows: list[int]) -> None:
        if len(rows) < len(self.owners):
            indices = torch.tensor(rows, device=self.owners.device)
            self.cache.batch_select_indices(indices)
            self.owners = self.owners[indices]


def _batches(windows: Sequence[Marked], device: torch.device) -> Iterator[list[int]]:
    """Windows with like numbers of prompts, so that few of a step's tokens are padding."""
    budget, batch, widest = _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS, list[int](), 0
    for index in sorted(range(len(windows)), key=lambda index: (len(windows[index].prompts), len(windows[index].ids))):
        width = len(windows[index].ids) + sum(len(prompt) + _REPLY_TOKENS for prompt in windows[index].prompts)
        if batch and (len(batch) + 1) * max(widest, width) > budget // 2:
            yield batch
            batch, widest = [], 0
        batch, widest = [*batch, index], max(widest, width)
    if batch:
        yield batch


@torch.inference_mode()
def decode(
    model: Any, windows: Sequence[Marked], max_new_tokens: int, is_done: Callable[[list[int]], bool]
) -> list[list[list[int]]]:
    """For each window, the reply to each of its prompts."""
    replies: list[list[list[int]]] = [[[] for _ in window.prompts] for window in windows]
    for batch in _batches(windows, model.device):
        rows, waiting = _Rows(model, len(batch)), {}
        for index in batch:
            ids, prompts, _ = windows[index]
            waiting[index] = [(token, place, _DOCUMENT) for place, token in enumerate(ids)] + [
                (token, place, number)
                for number, prompt in enumerate(prompts)
                for place, token in enumerate(prompt, len(ids))
            ]
        while waiting:
            states, order = rows.extend(list(waiting.values())), list(waiting)
            lasts = {  # each prompt's newest token
                (index, number): (row, column, place)
                for row, index in enumerate(order)
                for column, (_, place, number) in enumerate(waiting[index])
                if number != _DOCUMENT
            }
            at_rows, at_columns, places = map(list, zip(*lasts.values(), strict=True))
            chosen = model.get_output_embeddings()(states[at_rows, at_columns]).argmax(-1).tolist()
            waiting = {}
            for (index, number), place, token in zip(lasts, places, chosen, strict=True):
                reply = replies[index][number]
                reply.append(token)
                if len(reply) < max_new_tokens and not is_done(reply):
                    waiting.setdefault(index, []).append((token, place + 1, number))
            if waiting:
                rows.keep([order.index(index) for index in waiting])
    return replies
