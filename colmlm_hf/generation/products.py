"""Multiplying a few tokens' states by a weight. That is most of a decoding step, and is bound by memory."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

_FEW_TOKENS, _VERY_FEW_TOKENS = 128, 5
_BF16_TOKENS = 20  # for more, a processor that has bfloat16 is faster in that than with the copy


def _processor() -> dict[str, Any]:
    return getattr(torch.cpu, "get_capabilities", dict)()  # remote code may meet an older torch


@cache
def _leaves_threads_idle() -> bool:
    """On AMD's processors, MKL multiplies a few rows on one thread. It does share out a batch of products."""
    return torch.backends.mkl.is_available() and "AMD" in _processor().get("cpu_name", "")


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`linear`, for inputs [tokens, width]."""
    if torch.compiler.is_compiling() or not inputs.is_cpu or inputs.dtype != torch.float32:
        return linear(inputs, weight)
    parts = torch.get_num_threads()
    (tokens, _), (outputs, width) = inputs.shape, weight.shape
    if tokens > _FEW_TOKENS or outputs < parts or not _leaves_threads_idle():
        return linear(inputs, weight)
    if rest := outputs % parts:
        return torch.cat([product(inputs, weight[:-rest]), linear(inputs, weight[-rest:])], 1)
    shares, inputs = weight.reshape(parts, -1, width), inputs.contiguous().expand(parts, -1, -1)
    if tokens <= _VERY_FEW_TOKENS:  # then it is faster this way round
        return torch.bmm(shares, inputs.mT).view(outputs, tokens).T
    return torch.bmm(inputs, shares.mT).transpose(0, 1).reshape(tokens, outputs)


class Products:
    """By several weights that take the same inputs."""

    def __init__(self, *weights: Tensor) -> None:
        self._weights = weights

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        return [product(inputs, weight) for weight in self._weights]


def can_halve() -> bool:
    kernels = torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
        torch.ops.quantized, "linear_prepack_fp16"
    )
    return kernels and bool(_processor().get("avx2"))


class HalvedProducts(Products):
    """Reads a copy of the weights in fp16, and computes in fp32. For a processor that `can_halve`."""

    def __init__(self, *weights: Tensor) -> None:
        super().__init__(*weights)
        self._sizes = [len(weight) for weight in weights]
        self._packed = torch.ops.quantized.linear_prepack_fp16(torch.cat(weights).detach().float(), None)

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        if inputs.dtype == torch.bfloat16 and len(inputs) > _BF16_TOKENS:
            return super().__call__(inputs)
        outputs = torch.ops.quantized.linear_dynamic_fp16(inputs.float(), self._packed)
        return outputs.to(inputs.dtype).split(self._sizes, 1)
