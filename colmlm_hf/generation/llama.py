"""A Llama's forward pass for inference, on its own weights, over tokens that lie end to end with no padding.

transformers' pass takes rectangles, copies the whole cache for each group of heads, and spends a third of a small
model's step between its operations.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from colmlm_hf.generation.products import Products

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # a layer's queries, keys and values [tokens, heads, size]
_PARTS = {"LlamaAttention", "LlamaDecoderLayer", "LlamaMLP", "LlamaRMSNorm", "ModuleList", "SiLU", "SiLUActivation"}
_CAPTURING = "transformers.utils.output_capturing"


def _is_untouched(module: nn.Module) -> bool:
    # transformers leaves its own hooks behind after a call that returned hidden states.
    hooks = (getattr(hook, "__module__", None) != _CAPTURING for hook in module._forward_hooks.values())
    return not (any(hooks) or module._forward_pre_hooks or "forward" in vars(module))


def is_plain(module: nn.Module) -> bool:
    """Whether it does only what this file knows: no hook, adapter, bias, quantization or sharding."""
    if type(module) is nn.Linear:
        return _is_untouched(module) and module.bias is None and type(module.weight) is nn.Parameter
    return _is_untouched(module) and type(module).__name__ in _PARTS


def is_llama(backbone: Any) -> bool:
    return (
        type(backbone).__name__ == "LlamaModel"
        and _is_untouched(backbone)
        and all(map(is_plain, (backbone.norm, *backbone.layers.modules())))
        and not torch.is_autocast_enabled(backbone.norm.weight.device.type)
    )


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Queries [rows * width, heads, size] over keys and values [rows, key heads, length, size]: [tokens, all heads].

    The heads that share a key count as further queries, so no key is copied. `mask` is `Llama.mask`'s.
    """
    rows, key_heads, _, size = keys.shape
    grouped = queries.reshape(rows, -1, key_heads, queries.shape[1] // key_heads * size).transpose(1, 2)
    mixed = scaled_dot_product_attention(grouped.reshape(rows, key_heads, -1, size), keys, values, mask)
    return mixed.reshape(grouped.shape).transpose(1, 2).reshape(len(queries), -1)


class Llama:
    """For a backbone that `is_llama`."""

    def __init__(self, backbone: Any, products: type[Products] = Products) -> None:
        config, self._backbone = backbone.config, backbone
        self._size, self._epsilon = config.head_dim, config.rms_norm_eps
        self._group = config.num_attention_heads // config.num_key_value_heads
        self._layers = [
            (
                layer.input_layernorm.weight,
                products(heads.q_proj.weight, heads.k_proj.weight, heads.v_proj.weight),
                products(heads.o_proj.weight),
                layer.post_attention_layernorm.weight,
                products(mlp.gate_proj.weight, mlp.up_proj.weight),
                products(mlp.down_proj.weight),
            )
            for layer in backbone.layers
            for heads, mlp in [(layer.self_attn, layer.mlp)]
        ]

    def mask(self, allowed: Tensor) -> Tensor:
        """For `attention`, from the keys that each query may see [rows, width, length]."""
        mask = torch.zeros_like(allowed, dtype=self._layers[0][0].dtype).masked_fill_(~allowed, -torch.inf)
        return mask.repeat_interleave(self._group, 1)[:, None]

    def _normed(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, weight.shape, weight, self._epsilon)

    def __call__(self, ids: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None) -> Tensor:
        """The final states of `ids` [tokens], or only of those at the places `wanted`."""
        hidden, half = self._backbone.embed_tokens(ids), self._size // 2
        cos, sin = (part[0, :, None] for part in self._backbone.rotary_emb(hidden, positions[None]))
        sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)

        def turned(states: Tensor) -> Tensor:
            return states.roll(half, -1).mul_(sin).addcmul_(states, cos)

        for number, (first, to_heads, from_heads, second, widen, narrow) in enumerate(self._layers):
            parts = to_heads(self._normed(hidden, first))
            queries, keys, values = (part.contiguous().view(ids.shape[0], -1, self._size) for part in parts)
            mixed = attend(number, turned(queries), turned(keys), values)
            if wanted is not None and number == len(self._layers) - 1:
                hidden, mixed = hidden[wanted], mixed[wanted]
            hidden = hidden + from_heads(mixed)[0]
            gate, up = widen(self._normed(hidden, second))
            hidden = hidden.add_(narrow(silu(gate).mul_(up))[0])
        return self._normed(hidden, self._backbone.norm.weight)
