"""A GGUF folder: the backbone for llama.cpp, beside the config, the tokenizer and the parts that lookups need."""

import importlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation.llama import is_llama
from colmlm_hf.modeling.saving import GGUF, GGUF_PARTS

EMBEDDINGS = "token_embd.weight"
_PARTS = ("pooling.", "projection.", "ranker.")
_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def need(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise CoLMLMError(f'llama.cpp needs {module}. Run `pip install "colmlm-hf[llama]"`.') from None


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    backbone = model.model
    yield EMBEDDINGS, backbone.embed_tokens.weight
    yield "output_norm.weight", backbone.norm.weight
    if model.lm_head.weight is not backbone.embed_tokens.weight:
        yield "output.weight", model.lm_head.weight
    for number, layer in enumerate(backbone.layers):
        for ours, theirs in _NAMES.items():
            weight = layer.get_submodule(ours).weight
            if theirs in ("attn_q", "attn_k"):  # llama.cpp rotates neighbours, and transformers a head's two halves
                weight = weight.unflatten(0, (-1, 2, backbone.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            yield f"blk.{number}.{theirs}.weight", weight


@torch.no_grad()
def save_gguf(model: Any, tokenizer: Any, folder: Path, quantized: bool = True) -> None:
    """Matrices become Q8_0, if their rows divide into its blocks. The file has no vocabulary: llama.cpp gets ids."""
    gguf, config = need("gguf"), model.config.text_config
    if model.config.method == "cross-attention":
        raise CoLMLMError("A cross-attention model does not run on llama.cpp. Use the torch engine.")
    if not is_llama(model.model) or config.rope_parameters["rope_type"] != "default":
        raise CoLMLMError(
            "Only a Llama backbone with no biases and plain rotary positions runs on llama.cpp. Use the torch engine."
        )
    folder.mkdir(parents=True, exist_ok=True)
    writer, eight_bit = gguf.GGUFWriter(folder / GGUF, "llama"), gguf.GGMLQuantizationType.Q8_0
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if quantized else gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, weight in _tensors(model):
        array = weight.detach().float().cpu().numpy()
        if quantized and array.ndim == 2 and array.shape[1] % gguf.GGML_QUANT_SIZES[eight_bit][0] == 0:
            writer.add_tensor(name, gguf.quantize(array, eight_bit), raw_dtype=eight_bit)
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    parts = {name: table for name, table in model.state_dict().items() if name.startswith(_PARTS)}
    save_file({name: table.float().contiguous() for name, table in parts.items()}, folder / GGUF_PARTS)
    shutil.copymode(folder / GGUF, folder / GGUF_PARTS)
    for part in (model.generation_config, tokenizer, model.config):
        part.save_pretrained(folder)
