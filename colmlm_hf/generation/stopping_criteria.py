"""When decoding has to pause for a lookup."""

from typing import Any

from torch import Tensor
from transformers import StoppingCriteria


class FactStoppingCriteria(StoppingCriteria):
    """True for each row whose last token opens a lookup, as `<FACT>` does. `config` is the model's `CoLMLMConfig`."""

    def __init__(self, config: Any) -> None:
        self.fact_token_id = config.control_ids.fact

    def __call__(self, input_ids: Tensor, scores: Any = None, **kwargs: Any) -> Tensor:
        return input_ids[:, -1] == self.fact_token_id
