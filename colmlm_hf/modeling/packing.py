"""Several passages in one forward pass, each attending to itself alone."""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from colmlm_hf.corpus.encoding import Passage

IGNORED = -100


def _balance(lengths: Sequence[int], count: int) -> tuple[int, list[tuple[int, int]]]:
    """Deal passages to `count` rows, longest first. Returns the rows' width and each passage's (row, column)."""
    rows = [(0, row) for row in range(count)]
    places = [(0, 0)] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        column, row = rows[0]
        places[index] = row, column
        heapq.heapreplace(rows, (column + lengths[index], row))
    return max(rows)[0], places


def lay_out(passages: Sequence[Passage], firsts: Sequence[int], size: int) -> dict[str, Tensor]:
    """One row of `size` tokens, in which each passage begins at its place in `firsts`.

    Returns `input_ids`, `position_ids` and `labels` [size]; `reach` [size, 3] for `attention_mask`; and `keys` and
    `late_keys`, which index the row in the order of the passages.
    """
    input_ids, position_ids, predicted = np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros(size, bool)
    # A token attends from column reach[0] up to itself, and to the columns reach[1]:reach[2]. Padding sees itself.
    reach = np.arange(size).repeat(3).reshape(size, 3)
    keys, late_keys = [], []
    for passage, first in zip(passages, firsts, strict=True):
        column = first
        lasts = []
        for after, ids in [(0, passage.ids), *passage.branches, *passage.key_branches()]:
            run = slice(column, column + len(ids))
            input_ids[run], position_ids[run] = ids, np.arange(after, after + len(ids))
            reach[run] = column, first, first + after
            column = run.stop
            lasts.append(column - 1)
        late_keys += lasts[1 : 1 + len(passage.branches)]
        predicted[first + 1 : first + len(passage.ids)] = passage.predicted[1:]
        keys += lasts[1 + len(passage.branches) :] or [first + key for key in passage.keys]
    arrays = {"input_ids": input_ids, "position_ids": position_ids, "labels": np.where(predicted, input_ids, IGNORED)}
    arrays |= {"reach": reach, "keys": np.array(keys, np.int64), "late_keys": np.array(late_keys, np.int64)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def pack(passages: Sequence[Passage]) -> dict[str, Tensor]:
    """Fill rows about as wide as the longest passage, which keeps both padding and attention small.

    Returns what `lay_out` does, cut into [rows, width]. `keys` and `late_keys` index the flattened rows.
    """
    lengths = [len(passage) for passage in passages]
    fewest = sum(lengths) // max(lengths)
    layouts = {count: _balance(lengths, count) for count in (fewest, fewest + 1)}
    count = min(layouts, key=lambda count: count * layouts[count][0])
    width, places = layouts[count]
    batch = lay_out(passages, [row * width + column for row, column in places], count * width)
    for name in ("input_ids", "position_ids", "labels", "reach"):
        batch[name] = batch[name].unflatten(0, (count, width))
    batch["reach"] -= width * torch.arange(count)[:, None, None]
    return batch


def masked_inputs(batch: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of a forward pass over `pack`'s rows."""
    rows = {name: batch[name] for name in ("input_ids", "position_ids")}
    return {**rows, "attention_mask": attention_mask(batch["reach"], dtype), "use_cache": False}


def allowed_keys(reach: Tensor) -> Tensor:
    """What each token of packed rows attends to: [rows, width, width]."""
    columns = torch.arange(reach.shape[1], device=reach.device)
    own, first, last = reach[..., None].unbind(2)
    return ((columns >= own) & (columns <= columns[:, None])) | ((columns >= first) & (columns < last))


def attention_mask(reach: Tensor, dtype: torch.dtype) -> Tensor:
    """The additive mask of packed rows: [rows, 1, width, width]."""
    allowed = allowed_keys(reach)
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)[:, None]
