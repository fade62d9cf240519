"""What is measured: a Co-LMLM with or without its base, or a plain causal LM."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from colmlm_hf.annotation.questions import QuestionGenerator
from colmlm_hf.corpus.encoding import Encoder
from colmlm_hf.corpus.markup import CONTROL_TOKENS, ControlIds, start_ids, texts_ids
from colmlm_hf.corpus.queries import QUERY_FORMS
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation.completion import complete
from colmlm_hf.generation.methods.base import Method
from colmlm_hf.generation.prompts import left_padded
from colmlm_hf.generation.rows import continuation
from colmlm_hf.hub.download import explain_failure
from colmlm_hf.knowledge.records import Record
from colmlm_hf.modeling.config import CoLMLMConfig
from colmlm_hf.modeling.conversion import load_tokenizer
from colmlm_hf.modeling.devices import choose_device, choose_dtype
from colmlm_hf.modeling.key_space import recipe_of
from colmlm_hf.modeling.loading import load_model, load_starter
from colmlm_hf.modeling.lookups import method_of, prepare
from colmlm_hf.modeling.saving import is_adapter, saved_model_type
from colmlm_hf.modeling.states import question_queries

_NO_TOKENS = ControlIds(-1, -2, -3)  # marks blocks for a plain model, which never reads them
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
_SAMPLED_WEIGHTS, _NEAREST = 4096, 50


def brief(lookup: Record) -> dict[str, Any]:
    """For the thousands of lookups that are made while a text is scored."""
    return {name: lookup[name] for name in ("hit", "score", "fact_id", "value", "document_id")}


def load_any(source: str, device: str, dtype: str) -> tuple[Any, Any]:
    """A Co-LMLM, or a plain causal LM as it is."""
    if source == "starter" and not Path(source).exists():
        return load_starter(device, dtype)
    if is_adapter(source) or saved_model_type(source) == CoLMLMConfig.model_type:
        return load_model(source, device=device, dtype=dtype)
    tokenizer = load_tokenizer(source)
    if set(CONTROL_TOKENS) <= tokenizer.get_added_vocab().keys():
        return load_model(source, device=device, dtype=dtype)
    target = choose_device(device)
    with explain_failure("model", source):
        options = {"dtype": choose_dtype(dtype, target), "use_safetensors": True, "trust_remote_code": False}
        return AutoModelForCausalLM.from_pretrained(source, **options).to(target).eval(), tokenizer


@dataclass(frozen=True)
class System:
    """Lookups are off unless it comes from `with_base`."""

    model: Any
    tokenizer: Any
    base: Any = None
    lookup: str = "off"
    threshold: float | None = None

    def with_base(self, base: Any, lookup: str = "auto", threshold: float | None = None) -> "System":
        """Checks that the base is this model's."""
        if not self.looks_up:
            raise CoLMLMError("A plain or Standard model looks nothing up. Leave the knowledge base out.")
        model, base, threshold = prepare(self.model, base, threshold)
        return System(model, self.tokenizer, base, lookup, threshold)

    def without_base(self) -> "System":
        return System(self.model, self.tokenizer)

    def at(self, threshold: float) -> "System":
        return replace(self, threshold=threshold)

    @property
    def is_plain(self) -> bool:
        return self.model.config.model_type != CoLMLMConfig.model_type

    @property
    def kind(self) -> str:
        return "plain" if self.is_plain else self.model.config.method

    @property
    def looks_up(self) -> bool:
        return self.kind not in ("plain", "standard")

    @property
    def writes_queries(self) -> bool:
        return self.kind in QUERY_FORMS

    @property
    def fuses(self) -> bool:
        return self.kind == "cross-attention"

    @property
    def control(self) -> ControlIds:
        return _NO_TOKENS if self.is_plain else self.model.config.control_ids

    @property
    def dtype(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")

    @property
    def context_length(self) -> int:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 4096

    @cached_property
    def method(self) -> Method:
        assert self.threshold is not None
        return method_of(self.model, self.base, self.threshold)

    def encoder(self, window: int | None = None) -> Encoder:
        return Encoder(self.tokenizer, self.control, window or self.context_length)

    def question_generator(self, source: str) -> QuestionGenerator:
        """It runs where the model does."""
        return QuestionGenerator(source, device=str(self.model.device), dtype=self.dtype)

    def nearest(self, questions: Sequence[str]) -> list[list[Record]]:
        """Enough of the base's facts to tell whether it holds an answer at all."""
        queries = question_queries(self.model, self.base.tokenizer, recipe_of(self.base), questions)
        return self.base._search(queries, _NEAREST)

    def check_prompts(self, prompts: Sequence[str], max_new_tokens: int) -> list[list[int]]:
        start = start_ids(self.tokenizer)
        rows = [start + ids for ids in texts_ids(self.tokenizer, list(prompts))]
        if (longest := max(map(len, rows))) + max_new_tokens > self.context_length:
            raise CoLMLMError(
                f"A prompt of {longest} tokens and {max_new_tokens} new ones do not fit the model's context of "
                f"{self.context_length}. Lower --max-new-tokens, or shorten it."
            )
        return rows

    def fingerprint(self) -> str:
        """Of the weights as loaded, so that a folder which has been trained further is another system."""
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            sample = weight.detach().flatten()[:: max(1, weight.numel() // _SAMPLED_WEIGHTS)]
            digest.update(sample.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def complete(self, prompts: Sequence[str], max_new_tokens: int, **options: Any) -> list[Record]:
        """Greedy continuations of one batch, each with its `text` and `lookups`."""
        options = {**_GREEDY, "max_new_tokens": max_new_tokens, **options}
        if not prompts:
            return []
        if self.is_plain:
            return self._complete_plainly(prompts, options)
        if self.base is not None:
            options |= {"knowledge_base": self.base, "retrieval_threshold": self.threshold}
        return list(complete(self.model, self.tokenizer, prompts, len(prompts), lookup=self.lookup, **options))

    def _complete_plainly(self, prompts: Sequence[str], options: dict[str, Any]) -> list[Record]:
        rows = self.check_prompts(prompts, options["max_new_tokens"])
        ids, mask = (tensor.to(self.model.device) for tensor in left_padded(rows, 0).values())
        # A row is padded with a token that it has anyway, so a repetition penalty does not depend on the batch.
        ids = torch.where(mask.bool(), ids, ids[:, -1:])
        output = self.model.generate(ids, attention_mask=mask, pad_token_id=self.tokenizer.eos_token_id, **options)
        return [
            Record(prompt=prompt, text=continuation(self.tokenizer, row, new), lookups=[])
            for prompt, row, new in zip(prompts, rows, output[:, ids.shape[1] :].tolist(), strict=True)
        ]
