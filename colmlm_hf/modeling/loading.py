"""Loading any Co-LMLM with the installed code, never with a repository's own."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import explain_failure
from colmlm_hf.modeling.adapters import is_adapter, merge_adapter, read_settings
from colmlm_hf.modeling.config import CoLMLMConfig
from colmlm_hf.modeling.conversion import from_backbone, has_control_tokens, load_tokenizer
from colmlm_hf.modeling.devices import choose_device, choose_dtype
from colmlm_hf.modeling.model import CoLMLMForCausalLM
from colmlm_hf.resources import STARTER


def load_model(
    source: str | Path,
    revision: str | None = None,
    device: str = "cpu",
    dtype: str | torch.dtype = "float32",
    convert: bool = False,
) -> tuple[CoLMLMForCausalLM, Any]:
    """Open an adapter folder, a Co-LMLM checkpoint, or a plain one with the control tokens (any, with `convert`)."""
    target = choose_device(device)
    precision = choose_dtype(dtype, target)
    with explain_failure("model", source):
        if is_adapter(source):
            settings = read_settings(Path(source))
            model, tokenizer = load_model(settings["backbone"], settings["backbone_revision"], convert=True)
            model = merge_adapter(model, Path(source))
            # The rotary frequencies must stay in fp32, as they do when transformers loads in a lower precision.
            for parameter in model.parameters():
                parameter.data = parameter.data.to(precision)
            model.config.dtype = model.config.text_config.dtype = precision
            return model.to(target), tokenizer
        config, _ = PreTrainedConfig.get_config_dict(source, revision=revision)
        if "model_type" not in config:
            raise FileNotFoundError("it has no config.json of a model")
        tokenizer = load_tokenizer(source, revision=revision)
        options = {"revision": revision, "dtype": precision, "use_safetensors": True}
        if config["model_type"] == CoLMLMConfig.model_type:
            model = CoLMLMForCausalLM.from_pretrained(source, **options)
        elif convert or has_control_tokens(tokenizer):
            model, tokenizer = from_backbone(source, tokenizer, **options)
        else:
            raise CoLMLMError(
                f"{source} is a plain language model, which has not learnt to look facts up. "
                "Give a Co-LMLM, or train one from it with training/pretrain.py."
            )
    return model.to(target), tokenizer


def load_starter(device: str = "cpu", dtype: str | torch.dtype = "float32") -> tuple[CoLMLMForCausalLM, Any]:
    """The bundled model and its tokenizer. Its backbone, SmolLM2-135M, comes from the Hub on first use.

    `device="auto"` takes a GPU if there is one, and `dtype="auto"` takes bf16 where the hardware has it.
    """
    return load_model(STARTER, device=device, dtype=dtype)
