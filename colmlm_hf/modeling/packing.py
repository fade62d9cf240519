"""Several passages in one forward pass, each attending to itself alone."""

import heapq
from collections.abc import Sequence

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


def pack(passages: Sequence[Passage]) -> dict[str, Tensor]:
    """Fill rows about as wide as the longest passage, which keeps both padding and attention small.

    Returns `input_ids`, `position_ids` and `labels` [rows, width]; `reach` [rows, width, 3] for `attention_mask`; and
    `keys` and `late_keys`, which index the flattened rows in the order of the passages.
    """
    lengths = [len(passage) for passage in passages]
    fewest = sum(lengths) // max(lengths)
    layouts = {count: _balance(lengths, count) for count in (fewest, fewest + 1)}
    count = min(layouts, key=lambda count: count * layouts[count][0])
    width, places = layouts[count]

    input_ids = torch.zeros(count, width, dtype=torch.long)
    position_ids = torch.zeros_like(input_ids)
    labels = torch.full_like(input_ids, IGNORED)
    # A token attends from column reach[0] up to itself, and to the columns reach[1]:reach[2]. Padding sees itself.
    reach = torch.zeros(count, width, 3, dtype=torch.long)
    reach[..., 0] = torch.arange(width)
    keys, late_keys = [], []
    for passage, (row, first) in zip(passages, places, strict=True):
        column = first
        for after, ids in [(0, passage.ids), *passage.branches]:
            run = slice(column, column + len(ids))
            input_ids[row, run] = torch.tensor(ids)
            position_ids[row, run] = torch.arange(after, after + len(ids))
            reach[row, run] = torch.tensor([column, first, first + after])
            column = run.stop
            if after:
                late_keys.append(row * width + column - 1)
        targets = slice(first + 1, first + len(passage.ids))
        predicted = torch.tensor(passage.predicted[1:], dtype=torch.bool)
        labels[row, targets] = input_ids[row, targets].where(predicted, IGNORED)
        keys += [row * width + first + key for key in passage.keys]
    return {
        "input_ids": input_ids,
        "position_ids": position_ids,
        "labels": labels,
        "reach": reach,
        "keys": torch.tensor(keys, dtype=torch.long),
        "late_keys": torch.tensor(late_keys, dtype=torch.long),
    }


def attention_mask(reach: Tensor, dtype: torch.dtype) -> Tensor:
    """The additive mask of packed rows: [rows, 1, width, width]."""
    columns = torch.arange(reach.shape[1], device=reach.device)
    own, first, last = reach[..., None].unbind(2)
    allowed = ((columns >= own) & (columns <= columns[:, None])) | ((columns >= first) & (columns < last))
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)[:, None]
