"""Giving a model the tokens and the parts of another method, before it is trained for that."""

import uuid
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from colmlm_hf.corpus.queries import QUERY_FORMS
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import pin
from colmlm_hf.modeling.config import PAPER_THRESHOLD
from colmlm_hf.modeling.conversion import give_tokens
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.text_encoder import TextEncoder

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_ATTENDED_FACTS = 5
_STAND_INS = (" (", ",", ")")  # for a query's first token, one inside it, and its last


def add_query_tokens(model: Any, tokenizer: Any, method: str) -> None:
    model.config.query_token_ids = None
    if method in QUERY_FORMS:
        names = QUERY_FORMS[method].tokens
        stand_ins = [*_STAND_INS[: len(names) - 1], _STAND_INS[-1]]
        model.config.query_token_ids = give_tokens(model, tokenizer, names, stand_ins)


def _text_encoder(own: dict[str, Any] | None, args: Any) -> dict[str, Any]:
    """The config's record of it: the model's own, with what the arguments change."""
    given = {"name": args.text_encoder, "dimension": args.text_encoder_dimension, "task": args.text_encoder_task}
    given = {key: value for key, value in given.items() if value}
    if own and pin(given.pop("name", own["name"]))[0] == own["name"]:
        settings = {**own, **given}
    else:
        settings = {"revision": None, "dimension": None, "task": None, **given}
        settings["name"] = args.text_encoder or DEFAULT_ENCODER
    if settings == own:
        return settings
    width = TextEncoder.of(SimpleNamespace(frozen_encoder=settings), torch.device("cpu")).dimension
    if width < (settings["dimension"] or 0):
        raise CoLMLMError(f"text_encoder_dimension is over the {width} of {settings['name']}. Lower it.")
    name, revision = pin(settings["name"], settings["revision"])
    return {**settings, "name": name, "revision": revision, "dimension": width}


def _recipe(model: Any, args: Any, encoder: dict[str, Any] | None, named: str | None) -> KeyRecipe:
    own, hidden = KeyRecipe(**model.config.key_recipe), model.config.text_config.hidden_size
    if (args.key_dimension or 0) > hidden:
        raise CoLMLMError(f"key_dimension is over the model's hidden size of {hidden}. Lower it.")
    if args.method == "standard":
        return KeyRecipe()
    if encoder and args.method in QUERY_FORMS:
        return KeyRecipe(args.method, encoded=encoder["dimension"])
    size = args.key_dimension or (own.projection if args.method == model.config.method and named != "paper" else 0)
    if args.method == "cross-attention":
        return KeyRecipe(args.method, projection=size or hidden, marked=False)
    recipe = KeyRecipe.named(named) if named else KeyRecipe() if model.config.frozen_encoder else own
    return replace(recipe, name="projected" if size and recipe.name == "paper" else recipe.name, projection=size)


def switch_method(model: Any, tokenizer: Any, args: Any, key_recipe: str | None = None, adapted: bool = False) -> None:
    """Make `model` one for the training arguments `args`. What they leave open stays as it is.

    `adapted` says that it has an adapter already, which could neither train nor save a new token or layer.
    """
    config, method = model.config, args.method
    if method == "colmlm" and config.frozen_encoder and not key_recipe:  # the default, and so perhaps an oversight
        raise CoLMLMError(
            f"This model's method is {config.method}. Give that as the method to train it further, or "
            "`colmlm train --key_recipe paper` to turn it into Co-LMLM."
        )
    encoder = _text_encoder(config.frozen_encoder, args) if method in (*QUERY_FORMS, "cross-attention") else None
    recipe, own = _recipe(model, args, encoder, key_recipe), KeyRecipe(**config.key_recipe)
    new_parts = encoder != config.frozen_encoder or (method != config.method and encoder is not None)
    reshaped = new_parts or recipe.projection != own.projection
    if adapted and reshaped:
        raise CoLMLMError(
            "An adapter cannot take on another method, text encoder or key_dimension. Start a new one with "
            "`colmlm train --lora_r`, from what `colmlm export` makes of this one."
        )
    if reshaped:  # it is no longer the model that it was loaded as
        config.key_space = uuid.uuid4().hex
    config.method, config.frozen_encoder = method, encoder
    config.query_length = args.max_question_length if method in QUERY_FORMS else None
    attended = args.attended_facts or config.attended_facts or _ATTENDED_FACTS
    config.attended_facts = attended if method == "cross-attention" else None
    add_query_tokens(model, tokenizer, method)
    if new_parts:
        model._set_fusion()
    if recipe != own:
        model._set_key_recipe(recipe)
        config.retrieval_threshold = PAPER_THRESHOLD
        if recipe.projection not in (0, own.projection):
            with torch.no_grad():  # so that it begins by keeping the states' cosines, as far as its size allows
                weight = model.projection.weight
                weight.copy_(torch.nn.init.orthogonal_(torch.empty(weight.shape)))
