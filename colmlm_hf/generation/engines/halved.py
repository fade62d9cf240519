"""The engine for dtype "auto" on x86: a step reads the weights in fp16, and multiplies in fp32.

That is half the bytes of fp32. It also beats torch's bfloat16 products, which are slow for a few tokens.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from colmlm_hf.generation.engines.flat import FlatEngine
from colmlm_hf.generation.llama import Llama, is_llama, is_plain
from colmlm_hf.generation.products import HalvedProducts, can_halve

_DTYPES = torch.float32, torch.bfloat16
_MOST_PARAMETERS = 10**9  # the copy takes two bytes for each
_copies: WeakKeyDictionary[Any, tuple[Any, Llama, HalvedProducts]] = WeakKeyDictionary()


class HalvedEngine(FlatEngine):
    @staticmethod
    def suits(model: Any) -> bool:
        plain = model.device.type == "cpu" and model.dtype in _DTYPES and is_plain(model.lm_head)
        return plain and can_halve() and is_llama(model.model) and model.num_parameters() <= _MOST_PARAMETERS

    def __init__(self, model: Any, batch_size: int) -> None:
        super().__init__(model, batch_size)
        state = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in model.parameters()]
        if _copies.get(model, [None])[0] != state:
            _copies[model] = state, Llama(model.model, HalvedProducts), HalvedProducts(model.lm_head.weight)
        _, self._llama, self._head = _copies[model]

    def logits(self, states: Tensor) -> Tensor:
        return self._head(states)[0].float()
