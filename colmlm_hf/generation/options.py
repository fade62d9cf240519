"""The options of one `generate` call, and those that cannot be combined with lookups."""

import math
from typing import Any

from colmlm_hf.errors import CoLMLMError

LOOKUP_MODES = ("auto", "force", "off")

# Option: what it asks for, and the values at which it asks for nothing.
_UNSUPPORTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "num_beams": ("Beam search", (1,)),
    "force_words_ids": ("Constrained beam search", ()),
    "constraints": ("Constrained beam search", ()),
    "assistant_model": ("Assisted decoding", ()),
    "prompt_lookup_num_tokens": ("Assisted decoding", ()),
    "assistant_early_exit": ("Assisted decoding", ()),
    "penalty_alpha": ("Contrastive search", (0,)),
    "dola_layers": ("DoLa decoding", ()),
    "guidance_scale": ("Classifier-free guidance", (1,)),
    "watermarking_config": ("Watermarking", ()),
    "token_healing": ("Token healing", (False,)),
    "custom_generate": ("A custom decoding loop", ()),
    "synced_gpus": ("Decoding in step across GPUs", (False,)),
    "cache": ("Passing a cache", ()),
    "past_key_values": ("Passing a cache", ()),
    "cache_implementation": ("Choosing a cache", ("dynamic",)),
    "prefill_chunk_size": ("Choosing the prefill's chunks", ()),
    "inputs_embeds": ("A prompt of embeddings", ()),
    "position_ids": ("Passing positions", ()),
    "output_attentions": ("Returning attentions", (False,)),
    "output_hidden_states": ("Returning hidden states", (False,)),
}


def check_threshold(threshold: Any) -> float:
    if not isinstance(threshold, int | float) or math.isnan(threshold):
        raise CoLMLMError(f"retrieval_threshold is {threshold!r}. Give a number; scores run from -1 to 1.")
    return threshold


def check_top_k(k: Any) -> int | None:
    if k is not None and (type(k) is not int or k < 1):
        raise CoLMLMError(f"retrieval_top_k is {k!r}. Give a whole number of 1 or more.")
    return k


class Options:
    """Finds an option where stock `generate` does: in the call, its `generation_config`, then the model's own."""

    def __init__(self, model: Any, kwargs: dict[str, Any]) -> None:
        self._kwargs = dict(kwargs)
        self._configs = kwargs.get("generation_config"), model.generation_config

    def __getitem__(self, name: str) -> Any:
        if name in self._kwargs:
            return self._kwargs[name]
        values = (getattr(config, name, None) for config in self._configs)
        return next((value for value in values if value is not None), None)

    def token_ids(self, name: str) -> list[int]:
        value = self[name]
        value = value.tolist() if hasattr(value, "tolist") else value
        return [] if value is None else [value] if isinstance(value, int) else list(value)

    def lookup_mode(self, has_base: bool) -> str:
        mode = "auto" if self["lookup"] is None else self["lookup"]
        if mode not in LOOKUP_MODES:
            raise CoLMLMError(f"lookup is {mode!r}. Choose one of: {', '.join(LOOKUP_MODES)}.")
        if mode == "force" and not has_base:
            raise CoLMLMError('lookup="force" has nothing to look up in. Pass a knowledge base.')
        return mode if has_base else "off"

    def refuse_unsupported(self, where: str = "with lookups", remedy: str = 'set lookup="off"') -> None:
        for name, (feature, harmless) in _UNSUPPORTED.items():
            value = self[name]
            if value is not None and value not in harmless:
                raise CoLMLMError(f"{feature} ({name}) does not work {where}. Leave it out, or {remedy}.")
