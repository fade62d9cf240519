"""Loading any Co-LMLM with the installed code, never with a repository's own."""

from pathlib import Path
from typing import Any

import torch

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import explain_failure
from colmlm_hf.modeling.adapters import apply_adapter, read_settings
from colmlm_hf.modeling.config import CoLMLMConfig
from colmlm_hf.modeling.conversion import from_backbone, load_tokenizer
from colmlm_hf.modeling.devices import choose_device, choose_dtype
from colmlm_hf.modeling.model import CoLMLMForCausalLM
from colmlm_hf.modeling.saving import is_adapter, saved_model_type
from colmlm_hf.resources import STARTER


def load_model(
    source: str | Path,
    revision: str | None = None,
    device: str = "cpu",
    dtype: str | torch.dtype = "float32",
    convert: bool = False,
    **access: Any,
) -> tuple[CoLMLMForCausalLM, Any]:
    """Open an adapter folder, a Co-LMLM checkpoint, or a plain one with the control tokens (any, with `convert`)."""
    target = choose_device(device)
    precision = choose_dtype(dtype, target)
    options = {"revision": revision, "dtype": precision, "use_safetensors": True, **access}
    with explain_failure("model", source):
        if is_adapter(source):
            model, tokenizer = _load_adapter(Path(source), precision, **access)
        elif convert and saved_model_type(source, revision=revision, **access) != CoLMLMConfig.model_type:
            model, tokenizer = from_backbone(source, **options)
        else:
            model = CoLMLMForCausalLM.from_pretrained(source, **options)
            tokenizer = model._tokenizer = model._tokenizer or load_tokenizer(source, revision=revision, **access)
    model._may_round = dtype == "auto"
    return model.to(target), tokenizer


def _load_backbone(adapter: Path, **access: Any) -> tuple[CoLMLMForCausalLM, Any]:
    settings = read_settings(adapter)
    return load_model(settings["backbone"], settings["backbone_revision"], convert=True, **access)


def load_trainable_adapter(folder: Path, rank: int, alpha: int, target_modules: list[str] | None) -> tuple[Any, Any]:
    """An adapter in its PEFT wrapper, to be trained further. It keeps its shape, which the arguments have to match."""
    with explain_failure("model", folder):
        model, tokenizer = _load_backbone(folder)
        wrapped = apply_adapter(model, tokenizer, folder, trainable=True)
    own = wrapped.active_peft_config
    modules = {name.rpartition(".")[2] for name in own.target_modules}
    if (own.r, own.lora_alpha) != (rank, alpha) or set(target_modules or modules) != modules:
        raise CoLMLMError(
            f"The adapter in {folder} has lora_r {own.r} and lora_alpha {own.lora_alpha} on "
            f"{' '.join(sorted(modules))}. Give those, or start a new adapter from what `colmlm export` makes of it."
        )
    return wrapped, tokenizer


def _load_adapter(folder: Path, dtype: torch.dtype, **access: Any) -> tuple[CoLMLMForCausalLM, Any]:
    model, tokenizer = _load_backbone(folder, **access)
    model = apply_adapter(model, tokenizer, folder).merge_and_unload().requires_grad_(True).eval()
    model.name_or_path = model.config.name_or_path = str(folder)
    model._remember_origin(folder)
    # Not `model.to(dtype)`: the rotary frequencies stay in fp32, as when transformers loads in a lower precision.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.config.dtype = model.config.text_config.dtype = dtype
    return model, tokenizer


def load_starter(device: str = "cpu", dtype: str | torch.dtype = "float32") -> tuple[CoLMLMForCausalLM, Any]:
    """The bundled model and its tokenizer. Its backbone, SmolLM2-135M, comes from the Hub on first use.

    `device="auto"` takes a GPU if there is one, and `dtype="auto"` takes bf16 where the hardware has it.
    """
    model, tokenizer = load_model(STARTER, device=device, dtype=dtype)
    model.config.starter_key_space = model.config.key_space
    return model, tokenizer
