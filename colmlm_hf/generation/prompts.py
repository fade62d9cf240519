"""Prompts as padded tensors and as lists of ids, and the check of their length."""

from collections.abc import Sequence

import torch
from torch import Tensor

from colmlm_hf.errors import CoLMLMError


def check_length(length: int, context_length: int, what: str = "prompt") -> None:
    if not length:
        raise CoLMLMError(f"A {what} is empty. Give at least one token.")
    if length >= context_length:
        raise CoLMLMError(
            f"A {what} of {length} tokens leaves no room in the model's context of {context_length}. Shorten it."
        )


def unpadded(input_ids: Tensor, mask: Tensor | None, context_length: int) -> list[list[int]]:
    if input_ids.ndim != 2 or (mask is not None and mask.shape != input_ids.shape):
        raise CoLMLMError("input_ids and attention_mask must both have the shape [batch, length].")
    rows = input_ids if mask is None else [ids[keep.bool()] for ids, keep in zip(input_ids, mask, strict=True)]
    for ids in rows:
        check_length(len(ids), context_length)
    return [ids.tolist() for ids in rows]


def left_padded(rows: Sequence[list[int]], pad: int, width: int = 0) -> dict[str, Tensor]:
    width = max(width, *map(len, rows))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(ids)) + ids for ids in rows]),
        "attention_mask": torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in rows]),
    }
