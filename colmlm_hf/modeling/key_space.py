"""Whether a model's queries can find a base's keys."""

import os
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.utils import logging

from colmlm_hf.errors import CoLMLMError, from_package
from colmlm_hf.knowledge.reader import KnowledgeBaseReader
from colmlm_hf.modeling.config import PAPER_THRESHOLD
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.states import question_queries

logger = logging.get_logger("transformers.colmlm")

PROBES = ("When was the old harbour bridge opened?", "Who leads the team?", "How much does a second copy cost?")
_IMPORTED_IN = os.getpid()
_MIN_PROBE_COSINE = 0.98  # leaves room for bf16

# model -> {a base and a state of the weights: the older starter that answers in the model's place, or None}
_checked: WeakKeyDictionary[Any, dict[tuple[Any, ...], Any]] = WeakKeyDictionary()


def recipe_of(base: KnowledgeBaseReader) -> KeyRecipe:
    return KeyRecipe(**base.manifest.key_recipe)


def default_threshold(model: Any, base: KnowledgeBaseReader) -> float:
    """A model's threshold is calibrated for its own key recipe; a base with the paper's keys gets the paper's."""
    same = recipe_of(base) == KeyRecipe(**model.config.key_recipe)
    return model.config.retrieval_threshold if same else PAPER_THRESHOLD


def model_for(model: Any, base: KnowledgeBaseReader) -> Any:
    """The model that may use `base`: `model` itself, or the base's own starter if `model` is a newer one."""
    if os.getpid() != _IMPORTED_IN:
        torch.set_num_threads(1)  # a forked child would wait for ever for its parent's OpenMP threads
    # A tensor's version counts its in-place changes, so training by any means makes the probes run again.
    changes = sum(weight._version for weight in model.parameters() if not weight.is_inference())
    state = base.manifest.id, base.allow_stale_keys, model.config.key_space, changes
    known = _checked.setdefault(model, {})
    if state not in known:
        older = _older_starter(model, base)
        _check(model if older is None else older, base)
        known[state] = older
    return model if known[state] is None else known[state]


def _older_starter(model: Any, base: KnowledgeBaseReader) -> Any:
    if not (model.config.is_starter and base.manifest.starter) or model.config.key_space == base.manifest.key_space:
        return None
    loading = from_package("modeling.loading", "A base that was made by an earlier starter")
    own, _ = loading.load_model(base._adapter, device=str(model.device), dtype=model.dtype)
    logger.warning(f"The base at {base.folder} was made by another version of the starter, which answers for it.")
    return own


def _check(model: Any, base: KnowledgeBaseReader) -> None:
    config, manifest, recipe = model.config, base.manifest, recipe_of(base)
    remedy = (
        "Use the base's own model (`kb.load_model()`, or no --model), or move the base to this one with `kb rekey`."
    )
    if manifest.method != config.method:
        raise CoLMLMError(
            f"The base at {base.folder} is for the method {manifest.method}, and this model's is {config.method}. "
            f"{remedy}"
        )
    own = KeyRecipe(**config.key_recipe)
    same = config.key_space == manifest.key_space or bool(recipe.encoded)  # such keys are the text encoder's alone
    related = same or manifest.key_space in config.earlier_key_spaces
    fits = manifest.dimension == recipe.dimension(config.text_config.hidden_size)
    fits &= (recipe.projection, recipe.encoded) == (own.projection, own.encoded)
    lacks = (recipe.pooled_weight and model.pooling is None) or (recipe.reranked and model.ranker is None)
    if not related or not fits or lacks:
        raise CoLMLMError(f"The base at {base.folder} was made by another model. {remedy}")
    texts, keys = base._probes()
    cosine = float((question_queries(model, base.tokenizer, recipe, texts) * keys).sum(1).min())
    if same and cosine >= _MIN_PROBE_COSINE:
        return
    if recipe.encoded:
        raise CoLMLMError(f"The base at {base.folder} was made with another text encoder. {remedy}")
    drift = f"This model has been trained or changed since it made the base at {base.folder}"
    drift += f" (its probe keys agree to a cosine of {cosine:.3f})."
    if not base.allow_stale_keys:
        raise CoLMLMError(f"{drift} {remedy} To go on regardless, open the base with allow_stale_keys=True.")
    logger.warning(f"{drift} Lookups will be less accurate.")
