"""Passages end to end in one row with no padding, at a cost of attention that follows their own lengths.

Every layer but attention sees the flat row. For attention, passages of like length are regrouped into small padded
batches, which are plainly causal and need no mask. So PyTorch runs them with FlashAttention where the device has it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.modeling.packing import allowed_keys, lay_out

_NAME = "colmlm_grouped"
_SHORTEST_SHARE = 0.7  # of a group's width, for a passage in it
_NARROWEST = 16
# Not cuDNN's kernel, which is built anew for each shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Groups(NamedTuple):
    slots: Tensor  # [tokens]: each token's place in the groups, which lie end to end
    shapes: list[list[int]]  # each group's passages and width
    masks: list[Tensor | None]


def concatenate(passages: Sequence[Passage]) -> dict[str, Any]:
    """`lay_out` as one row [1, tokens], with the `slots` and `shapes` of its groups. `reach` is only for branches."""
    lengths = [len(passage) for passage in passages]
    *firsts, size = accumulate(lengths, initial=0)
    shapes: list[list[int]] = []
    places, filled = [0] * len(passages), 0
    for index in sorted(range(len(passages)), key=lambda index: -lengths[index]):
        if not shapes or (shapes[-1][1] > _NARROWEST and lengths[index] < _SHORTEST_SHARE * shapes[-1][1]):
            shapes.append([0, lengths[index]])
        places[index] = filled
        shapes[-1][0] += 1
        filled += shapes[-1][1]

    batch: dict[str, Any] = lay_out(passages, firsts, size)
    own_first = torch.from_numpy(np.repeat(firsts, lengths))
    slots = torch.arange(size) - own_first + torch.from_numpy(np.repeat(places, lengths))
    reach = batch.pop("reach") - own_first[:, None]
    if any(len(passage) > len(passage.ids) for passage in passages):
        batch["reach"] = reach.new_zeros(filled, 3).index_copy_(0, slots, reach)
    rows = {name: batch[name][None] for name in ("input_ids", "position_ids", "labels")}
    return {**batch, **rows, "slots": slots, "shapes": shapes}


def model_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a forward pass over `concatenate`'s row, inside `grouped_attention`."""
    shapes = batch["shapes"]
    masks: list[Tensor | None] = [None] * len(shapes)
    if "reach" in batch:
        parts = batch["reach"].split([count * width for count, width in shapes])
        masks = [allowed_keys(part.view(*shape, 3))[:, None] for part, shape in zip(parts, shapes, strict=True)]
    return {
        "input_ids": batch["input_ids"],
        "position_ids": batch["position_ids"],
        # A 4D mask keeps transformers from making its own. Being empty, it makes any other attention fail, not leak.
        "attention_mask": torch.empty(1, 1, 0, 0, device=batch["slots"].device),
        "use_cache": False,
        "groups": _Groups(batch["slots"], shapes, masks),
    }


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    groups: _Groups,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] to [1, tokens, heads, size]."""
    sizes = [count * width for count, width in groups.shapes]

    def regroup(states: Tensor) -> list[Tensor]:
        tokens = states.transpose(1, 2).squeeze(0).to(value.dtype)
        parts = tokens.new_zeros(sum(sizes), *tokens.shape[1:]).index_copy_(0, groups.slots, tokens).split(sizes)
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, groups.shapes, strict=True)]

    if groups.masks[0] is not None:  # the kernel that takes a mask needs a key for every head
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scaling, "enable_gqa": key.shape[1] != query.shape[1]}
    with sdpa_kernel(_KERNELS):
        outputs = [
            scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, **options).transpose(1, 2).flatten(0, 1)
            for q, k, v, mask in zip(regroup(query), regroup(key), regroup(value), groups.masks, strict=True)
        ]
    return torch.cat(outputs).index_select(0, groups.slots)[None], None


AttentionInterface.register(_NAME, _attend)


@contextmanager
def grouped_attention(config: Any) -> Iterator[None]:
    """With activation checkpointing this has to last through the backward pass, which attends again."""
    backbone = config.get_text_config()
    before, backbone._attn_implementation = backbone._attn_implementation, _NAME
    try:
        yield
    finally:
        backbone._attn_implementation = before
