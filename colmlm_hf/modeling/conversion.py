"""Making a Co-LMLM: from a plain causal LM, or from an architecture preset with random weights."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast

from colmlm_hf.corpus.markup import CONTROL_TOKENS, text_ids
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import explain_failure, hub_options, is_hub_id
from colmlm_hf.modeling.config import CoLMLMConfig, check_backbone
from colmlm_hf.modeling.model import CoLMLMForCausalLM
from colmlm_hf.resources import find_preset

# New rows start as copies of tokens with a like role; mean-initialised rows would be nearly identical.
_STAND_INS = (" [", "]", ":")


def load_tokenizer(source: str | Path, **options: Any) -> Any:
    with explain_failure("tokenizer", source):
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub_options(options))


def _has_control_tokens(tokenizer: Any) -> bool:
    return set(CONTROL_TOKENS) <= tokenizer.get_added_vocab().keys()


def _add_tokens(tokenizer: Any, names: Sequence[str]) -> list[int]:
    tokenizer.add_special_tokens({"extra_special_tokens": list(names)}, replace_extra_special_tokens=False)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer.convert_tokens_to_ids(list(names))


def give_tokens(model: Any, tokenizer: Any, names: Sequence[str], stand_ins: Sequence[str]) -> list[int]:
    """The ids of these special tokens. If the model lacks them, each starts as its stand-in's last token."""
    trained = set(names) <= tokenizer.get_added_vocab().keys()
    ids = _add_tokens(tokenizer, names)
    if max(ids) >= model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
        trained = False
    if not trained:
        sources = [text_ids(tokenizer, text)[-1] for text in stand_ins]
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[ids] = table.weight.data[sources]
    return ids


def _config(text_config: Any, ids: list[int], **fields: Any) -> CoLMLMConfig:
    fact, fact_end, question = ids
    return CoLMLMConfig(
        text_config=text_config, fact_token_id=fact, fact_end_token_id=fact_end, question_token_id=question, **fields
    )


def _fingerprint(plain: PreTrainedModel) -> str:
    """A key space that is the same whenever the same weights are converted, in fp32 or in bf16."""
    digest = hashlib.sha256()
    for weight in plain.parameters():
        sample = weight.detach().flatten()[:: max(1, weight.numel() // 256)]
        digest.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def from_backbone(backbone: Any, tokenizer: Any = None, **options: Any) -> tuple[CoLMLMForCausalLM, Any]:
    if isinstance(backbone, PreTrainedModel):
        if tokenizer is None or options:
            raise CoLMLMError("Converting a loaded model takes its tokenizer and no loading options.")
        check_backbone(backbone.config)
        plain = backbone
    else:
        with explain_failure("model", backbone):
            check_backbone(AutoConfig.from_pretrained(backbone, trust_remote_code=False, **hub_options(options)))
            plain = AutoModelForCausalLM.from_pretrained(backbone, **{**options, "trust_remote_code": False})
        if tokenizer is None:
            tokenizer = load_tokenizer(backbone, **options)

    ids = give_tokens(plain, tokenizer, CONTROL_TOKENS, _STAND_INS)
    config = _config(
        plain.config,
        ids,
        key_space=_fingerprint(plain),
        dtype=plain.dtype,
        name_or_path=plain.name_or_path,
        attn_implementation=plain.config._attn_implementation,
    )
    with torch.device("meta"):
        model = CoLMLMForCausalLM(config)
    model.model, model.lm_head = plain.model, plain.lm_head
    model.generation_config = plain.generation_config
    model.generation_config.update(pad_token_id=tokenizer.pad_token_id, defaults_only=True)
    model._tokenizer = tokenizer
    if plain is not backbone:
        model._remember_origin(backbone, **options)
    if is_hub_id(plain.name_or_path):
        config.provenance = {"base_model": plain.name_or_path}
    return model.eval(), tokenizer


def from_trained_backbone(source: str | Path, **options: Any) -> tuple[CoLMLMForCausalLM, Any]:
    """A plain checkpoint that was trained as a Co-LMLM, such as the paper's own release."""
    tokenizer = load_tokenizer(source, **options)
    if not _has_control_tokens(tokenizer):
        raise CoLMLMError(
            f"{source} is a plain language model, which has not learnt to look facts up. Give a Co-LMLM, or make one "
            "from it with CoLMLMForCausalLM.from_backbone and train it."
        )
    return from_backbone(source, tokenizer, **options)


def byte_tokenizer() -> Any:
    """One token per byte: it needs no download, and encodes any text."""
    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def from_architecture(architecture: str, tokenizer: Any = None, **overrides: Any) -> tuple[CoLMLMForCausalLM, Any]:
    preset = json.loads(find_preset("modeling", architecture, ".json").read_bytes())
    if tokenizer is None:
        tokenizer = load_tokenizer(preset["tokenizer"]) if preset.get("tokenizer") else byte_tokenizer()
    ids = _add_tokens(tokenizer, CONTROL_TOKENS)
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    size = max(len(tokenizer), preset["text_config"].get("vocab_size", 0))
    text_config = AutoConfig.for_model(**{**preset["text_config"], **special, "vocab_size": size, **overrides})
    model = CoLMLMForCausalLM(_config(text_config, ids))
    text_config.pad_token_id = tokenizer.pad_token_id  # only now, or that token's embedding would start as zeros
    model.generation_config.update(**special, pad_token_id=tokenizer.pad_token_id)
    model._tokenizer = tokenizer
    return model.eval(), tokenizer
