"""The model whose layers run in llama.cpp. Decoding, lookups and citations are those of the torch model."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, PreTrainedModel

from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation.engines.base import Engine
from colmlm_hf.generation.generate import caller_looks_up, generate_with_lookups
from colmlm_hf.generation.logits_processor import FactLogitsProcessor
from colmlm_hf.generation.methods.continuous import ContinuousQuery
from colmlm_hf.generation.options import Options
from colmlm_hf.hub.download import explain_failure
from colmlm_hf.modeling.config import CoLMLMConfig
from colmlm_hf.modeling.conversion import load_tokenizer
from colmlm_hf.modeling.keys import KeyRecipe, Pooling
from colmlm_hf.modeling.lookups import LookupMixin
from colmlm_hf.modeling.ranker import Ranker
from colmlm_hf.modeling.saving import GGUF, GGUF_PARTS, is_gguf
from colmlm_hf.native.engine import LlamaCppEngine, Weights
from colmlm_hf.native.folder import EMBEDDINGS, need, save_gguf

_QUESTIONS_AT_ONCE = 8  # each token attends to, and masks, those of all other rows


class LlamaCppModel(PreTrainedModel, LookupMixin, GenerationMixin):
    """Has `generate`, `ask` and `lookup`. Of the weights, torch holds the input embeddings alone, for pooling."""

    config_class = CoLMLMConfig
    serves_only = True

    def __init__(self, folder: Path) -> None:
        super().__init__(CoLMLMConfig.from_pretrained(folder, attn_implementation="eager"))
        self._weights, self._tokenizer = Weights(folder / GGUF), load_tokenizer(folder)
        self.generation_config = GenerationConfig.from_pretrained(folder)
        gguf, recipe = need("gguf"), KeyRecipe(**self.config.key_recipe)
        table = next(one for one in gguf.GGUFReader(folder / GGUF).tensors if one.name == EMBEDDINGS)
        self.embed_tokens = nn.Embedding.from_pretrained(torch.tensor(gguf.dequantize(table.data, table.tensor_type)))
        self.pooling = Pooling(*self.embed_tokens.weight.shape) if recipe.pooled_weight else None
        self.ranker = Ranker() if recipe.reranked else None
        if recipe.projection:
            self.projection = nn.Linear(self.embed_tokens.embedding_dim, recipe.projection, bias=False)
        self.load_state_dict({**load_file(folder / GGUF_PARTS), "embed_tokens.weight": self.embed_tokens.weight})

    def forward(self, input_ids: Any = None, attention_mask: Any = None, **kwargs: Any) -> NoReturn:
        raise CoLMLMError("A GGUF model only generates and answers. Load the model that it was exported from.")

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.forward()

    def _engine(self, batch_size: int, compile_config: Any = None) -> Engine:
        if compile_config:
            raise CoLMLMError("compile_config is for torch, and this model runs in llama.cpp. Leave it out.")
        return LlamaCppEngine(self._weights, batch_size)

    def _query_states(self, passages: Sequence[Passage]) -> Tensor:
        states = []
        for first in range(0, len(passages), _QUESTIONS_AT_ONCE):
            streams = dict(enumerate(passage.ids for passage in passages[first : first + _QUESTIONS_AT_ONCE]))
            with closing(self._engine(len(streams))) as engine:
                states += [own for (own,) in engine.outcomes(streams, dict.fromkeys(streams, 1), streams).values()]
        return torch.stack(states)

    def _generate_plain(self, options: Options, kwargs: dict[str, Any]) -> Any:
        """Stock decoding needs a forward pass, so this too runs in our loop, where no lookup can find a fact."""
        options.refuse_unsupported("on llama.cpp", "use the torch engine")
        if caller_looks_up(options):
            raise CoLMLMError("A FactLogitsProcessor of your own does not work on llama.cpp. Pass knowledge_base.")
        banned = LogitsProcessorList([*(options["logits_processor"] or []), FactLogitsProcessor(self.config, False)])
        method = ContinuousQuery(self.config, self._tokenizer, lambda states, _: [[] for _ in states], threshold=1)
        options = Options(self, {**kwargs, "lookup": "off", "logits_processor": banned})
        return generate_with_lookups(self, partial(GenerationMixin.generate, self), method, options, kwargs)


def load_gguf(folder: str | Path) -> tuple[LlamaCppModel, Any]:
    """What `colmlm export --gguf` wrote, and its tokenizer. It generates and answers on the CPU, with llama.cpp."""
    folder = Path(folder).expanduser()
    if not is_gguf(folder):
        raise CoLMLMError(
            f"{folder} is not a folder with {GGUF} and {GGUF_PARTS}. Write one with `colmlm export --gguf`."
        )
    with explain_failure("model", folder):
        model = LlamaCppModel(folder).eval()
    return model, model._tokenizer


def converted(model: Any, tokenizer: Any) -> tuple[LlamaCppModel, Any]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a mapped file
        save_gguf(model, tokenizer, Path(folder))
        return load_gguf(folder)
