"""Adapter folders: PEFT's files, plus what a Co-LMLM needs on top of its backbone."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.modeling.config import FORMAT_VERSION, check_format
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.remote_code import AUTO_MAP, write_remote_code
from colmlm_hf.modeling.saving import ADAPTER_SETTINGS, Origin
from colmlm_hf.modeling.switching import add_query_tokens

_WEIGHTS = "adapter_model.safetensors"
_PARTS = {"pooling": "pooling.safetensors", "ranker": "ranker.safetensors"}  # of a model whose key recipe has them
FILES = (ADAPTER_SETTINGS, "adapter_config.json", _WEIGHTS, *_PARTS.values())
_METHOD = ("method", "frozen_encoder", "query_length", "attended_facts")
_FIELDS = (*_METHOD, "key_recipe", "key_space", "earlier_key_spaces", "retrieval_threshold", "provenance")


def read_settings(folder: Path) -> dict[str, Any]:
    settings = json.loads((folder / ADAPTER_SETTINGS).read_bytes())
    check_format(settings["format_version"])
    return settings


def trainable_rows(model: Any, ids: list[int]) -> Any:
    return ids if model.config.tie_word_embeddings else {"embed_tokens": ids, "lm_head": ids}


def add_lora(model: Any, rank: int, alpha: int, target_modules: list[str] | str) -> Any:
    """Wrap `model` for PEFT training of LoRA, of the control tokens' rows, and of all that we add to the backbone."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=target_modules,
        trainable_token_indices=trainable_rows(model, model.config.reserved_ids),
        modules_to_save=[name for name in ("projection", "fusion") if getattr(model, name) is not None] or None,
        task_type="CAUSAL_LM",
    )
    try:
        return get_peft_model(model, config, revision=model._origin and model._origin.revision)
    except ValueError as error:
        raise CoLMLMError(f"Cannot add LoRA: {first_line(error)}.") from error


def complete_adapter(peft_model: Any, backbone: Origin, folder: Path) -> None:
    """Add our files to a folder that PEFT has just saved."""
    model = peft_model.get_base_model()
    settings = {
        "format_version": FORMAT_VERSION,
        "backbone": backbone.source,
        "backbone_revision": backbone.revision,
        **{name: getattr(model.config, name) for name in _FIELDS},
    }
    (folder / ADAPTER_SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    # Without these the Auto classes would put the adapter on the plain backbone, which lacks the control tokens.
    model.config.auto_map = dict(AUTO_MAP)
    model.config.save_pretrained(folder)
    write_remote_code(folder)
    for part, path in _parts(model, folder):
        save_file({name: table.contiguous() for name, table in part.state_dict().items()}, path)


def _parts(model: Any, folder: Path) -> list[tuple[Any, Path]]:
    return [(part, folder / file) for name, file in _PARTS.items() if (part := getattr(model, name)) is not None]


def store_in_half_precision(folder: Path) -> None:
    for path in (folder / name for name in (_WEIGHTS, *_PARTS.values())):
        if path.exists():
            save_file({name: tensor.half() for name, tensor in load_file(path).items()}, path, {"format": "pt"})


@torch.no_grad()
def apply_adapter(model: Any, tokenizer: Any, folder: Path, trainable: bool = False) -> Any:
    """`model`, the adapter's backbone in fp32, in a PEFT wrapper with the adapter and its settings."""
    from peft import PeftModel

    if not (folder / _WEIGHTS).is_file():  # PEFT would fall back on a pickle
        raise CoLMLMError(f"The adapter in {folder} has no {_WEIGHTS}. Copy the whole folder again.")
    settings = read_settings(folder)
    new_parts = any(settings.get(name) != getattr(model.config, name) for name in ("method", "frozen_encoder"))
    model.config.update({name: settings.get(name) for name in _FIELDS})
    add_query_tokens(model, tokenizer, settings["method"])
    model._set_key_recipe(KeyRecipe(**settings["key_recipe"]))
    if new_parts:
        model._set_fusion()
    for part, path in _parts(model, folder):
        part.load_state_dict(load_file(path))
    return PeftModel.from_pretrained(model, str(folder), torch_device="cpu", is_trainable=trainable)
