"""The model: a plain decoder under its own weight names, with lookups in `generate`."""

import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Cache, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from colmlm_hf.errors import from_package
from colmlm_hf.modeling.config import CoLMLMConfig
from colmlm_hf.modeling.fusion import Fusion, Memory
from colmlm_hf.modeling.keys import KeyRecipe, Pooling
from colmlm_hf.modeling.lookups import LookupMixin
from colmlm_hf.modeling.ranker import Ranker
from colmlm_hf.modeling.saving import CoLMLMPreTrainedModel


@dataclass
class CoLMLMOutput(CausalLMOutputWithPast):
    """A causal LM's output, and the final states [batch, length, hidden] that keys and queries are made of."""

    last_hidden_state: Tensor | None = None
    scores: Tensor | None = None  # in place of the logits, when `forward` is given a `scorer`
    queries: Tensor | None = None  # beside `scores`: the final states, through the projection if there is one


class CoLMLMForCausalLM(CoLMLMPreTrainedModel, LookupMixin, GenerationMixin):
    """A causal language model that queries a knowledge base with its hidden state whenever it emits `<FACT>`."""

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: CoLMLMConfig) -> None:
        super().__init__(config)
        config.key_space = config.key_space or uuid.uuid4().hex
        self.model = AutoModel.from_config(config.text_config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self._set_key_recipe(KeyRecipe(**(config.key_recipe or {})))
        self._set_fusion()
        self.post_init()

    @classmethod
    def from_backbone(cls, backbone: Any, tokenizer: Any = None, **options: Any) -> tuple["CoLMLMForCausalLM", Any]:
        """Convert a plain causal LM, and return it with its tokenizer. It has to be trained before it looks facts up.

        `backbone` is a folder or Hub id, with `options` for its `from_pretrained`; or a loaded model, which is taken
        over together with its `tokenizer`, not copied.
        """
        return from_package("modeling.conversion", "Converting a model").from_backbone(backbone, tokenizer, **options)

    @classmethod
    def from_architecture(cls, name: str, tokenizer: Any = None, **overrides: Any) -> tuple["CoLMLMForCausalLM", Any]:
        """A model with random weights and its tokenizer, from a preset or a file like one in `modeling/`.

        `overrides` replace fields of the backbone's configuration.
        """
        return from_package("modeling.conversion", "Making a model").from_architecture(name, tokenizer, **overrides)

    def _set_key_recipe(self, recipe: KeyRecipe) -> None:
        self.config.key_recipe = asdict(recipe)
        vocab_size, hidden_size = self.lm_head.weight.shape
        self.pooling = Pooling(vocab_size, hidden_size).to(self.lm_head.weight) if recipe.pooled_weight else None
        self.ranker = Ranker().to(self.lm_head.weight) if recipe.reranked else None
        if not recipe.projection:
            self.projection: nn.Linear | None = None
        elif getattr(getattr(self, "projection", None), "out_features", 0) != recipe.projection:
            self.projection = nn.Linear(hidden_size, recipe.projection, bias=False).to(self.lm_head.weight)

    def _set_fusion(self) -> None:
        self.fusion: Fusion | None = None
        if self.config.method == "cross-attention":
            head = self.lm_head.weight
            self.fusion = Fusion(head.shape[1], self.config.frozen_encoder["dimension"]).to(head)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        embeddings = super().resize_token_embeddings(*args, **kwargs)
        if self.pooling is not None:  # a new token is as rare as any
            idf = self.pooling.idf
            self.pooling.idf = nn.functional.pad(idf, (0, embeddings.num_embeddings - len(idf)), value=float(idf.max()))
        return embeddings

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        scorer: Callable[[nn.Module, Tensor], Tensor] | None = None,
        memory: Memory | None = None,
        **kwargs: Any,
    ) -> CoLMLMOutput:
        """The backbone's forward pass. `logits_to_keep` also takes a boolean mask [batch, length].

        `scorer(lm_head, states)` replaces the logits, so that a loss need not hold them all. It is called in here
        because a sharded model's head is whole only during its forward pass. It scores states that have attended to
        `memory`, if there is one.
        """
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=kwargs.pop("past_key_values", cache),
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )
        states = outputs.last_hidden_state
        if scorer is not None:
            queries = states if self.projection is None else self.projection(states)
            fused = states if memory is None else memory.fused(self, states, queries)
            return CoLMLMOutput(last_hidden_state=states, scores=scorer(self.lm_head, fused), queries=queries)
        if isinstance(logits_to_keep, int):
            logits = self.lm_head(states[:, -logits_to_keep:])
        else:
            logits = self.lm_head(states[logits_to_keep] if logits_to_keep.ndim == 2 else states[:, logits_to_keep])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return CoLMLMOutput(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            last_hidden_state=states,
        )


# Also as remote code: for a model type that it does not know, `AutoTokenizer` stops to ask whether to trust the code.
AutoConfig.register(CoLMLMConfig.model_type, CoLMLMConfig, exist_ok=True)
AutoModelForCausalLM.register(CoLMLMConfig, CoLMLMForCausalLM, exist_ok=True)
