"""Co-LMLM: a language model that keeps its facts in a knowledge base, looks them up and cites them."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that commands which need no model start without importing torch.
_PUBLIC = {
    "CoLMLMCollator": "training.collator",
    "CoLMLMConfig": "modeling.config",
    "CoLMLMForCausalLM": "modeling.model",
    "CoLMLMTrainer": "training.trainer",
    "CoLMLMTrainingArguments": "training.arguments",
    "FactLogitsProcessor": "generation.logits_processor",
    "FactStoppingCriteria": "generation.stopping_criteria",
    "KnowledgeBase": "indexing.knowledge_base",
    "QuestionGenerator": "annotation.questions",
    "SeedAnnotator": "annotation.seed.annotator",
    "SpanAnnotator": "annotation.spans",
    "load_gguf": "native.model",
    "load_metric": "evaluation.modules",
    "load_starter": "modeling.loading",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
