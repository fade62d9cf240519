"""The model's configuration: a backbone's own, plus what makes it a Co-LMLM."""

from typing import Any, ClassVar

from transformers import AutoConfig, configuration_utils

from colmlm_hf.corpus.markup import ControlIds
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.versions import check_transformers

check_transformers()  # before any name that an older release lacks

FORMAT_VERSION = 1
PAPER_THRESHOLD = 0.7

# Decoders with full attention whose logits are a plain linear map of the final state. Each is tested against its
# own class; others scale or cap their logits, name their weights differently, or keep another kind of cache.
BACKBONES = ("gemma", "llama", "mistral", "olmo", "olmo2", "qwen2", "qwen3", "smollm3")


def check_backbone(config: Any) -> None:
    if config.model_type not in BACKBONES:
        raise CoLMLMError(
            f"A {config.model_type!r} model cannot be reproduced exactly as a Co-LMLM. "
            f"Use a backbone of one of these types: {', '.join(BACKBONES)}."
        )
    layers = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    if window < config.max_position_embeddings and (not layers or "sliding_attention" in layers):
        raise CoLMLMError(
            f"This {config.model_type!r} model uses sliding-window attention, which a Co-LMLM cannot reproduce "
            "exactly. Use a backbone with full attention."
        )


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise CoLMLMError(
            f"This model has format {version}, and this code reads up to {FORMAT_VERSION}. Upgrade colmlm-hf."
        )


class CoLMLMConfig(configuration_utils.PreTrainedConfig):
    """Configuration of `CoLMLMForCausalLM`.

    Args:
        text_config: The backbone's configuration. Its vocabulary includes the control tokens.
        fact_token_id, fact_end_token_id, question_token_id: `<FACT>`, `</FACT>` and `<FACT-q>`; by default the last
            three ids of the vocabulary.
        method: "colmlm", "asker", "relational", "cross-attention", or "standard", which looks nothing up.
        frozen_encoder: For the three in between: the `name`, `revision`, `dimension` and `task` of their encoder.
        query_token_ids, query_length: The tokens around a written query's parts, and the most that it may have.
        attended_facts: How many facts cross-attention retrieves at each step.
        key_recipe: The fields of a `KeyRecipe`; by default the paper's.
        key_space: Names the weights that make the keys. Training renews it, and a knowledge base records it.
        earlier_key_spaces: Those of the models that this one was trained from.
        starter_key_space: That of the bundled starter which this model is, or was trained from.
        retrieval_threshold: The score under which a lookup with this recipe's keys is a miss.
        provenance: What the model was made from and how it scored, for its card.
    """

    model_type = "colmlm"
    sub_configs_defaults: ClassVar = {"text_config": configuration_utils.SubConfigSpec(AutoConfig, model_type="llama")}
    keys_to_ignore_at_inference: ClassVar = ["cache", "last_hidden_state"]

    text_config: Any = None
    fact_token_id: int | None = None
    fact_end_token_id: int | None = None
    question_token_id: int | None = None
    method: str = "colmlm"
    frozen_encoder: dict[str, Any] | None = None
    query_token_ids: list[int] | None = None
    query_length: int | None = None
    attended_facts: int | None = None
    key_recipe: dict[str, Any] | None = None
    key_space: str | None = None
    earlier_key_spaces: list[str] | None = None
    starter_key_space: str | None = None
    retrieval_threshold: float = PAPER_THRESHOLD
    provenance: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        check_format(self.format_version)
        check_backbone(self.text_config)
        self.tie_word_embeddings = self.text_config.tie_word_embeddings
        self.key_recipe = self.key_recipe or {"name": "paper"}
        self.earlier_key_spaces = self.earlier_key_spaces or []
        if self.fact_token_id is None:
            size = self.text_config.vocab_size
            self.fact_token_id, self.fact_end_token_id, self.question_token_id = range(size - 3, size)

    @property
    def control_ids(self) -> ControlIds:
        """Where queries are written, their first token opens a block in place of `<FACT>`."""
        opening, fact_end, question = self.reserved_ids[:3]
        return ControlIds((self.query_token_ids or [opening])[0], fact_end, question)

    @property
    def reserved_ids(self) -> list[int]:
        """All that are never visible text."""
        return [*(getattr(self, f"{name}_token_id") for name in ControlIds._fields), *(self.query_token_ids or ())]

    @property
    def is_starter(self) -> bool:
        return self.starter_key_space == self.key_space

    @property
    def context_length(self) -> int:
        return self.text_config.max_position_embeddings
