"""Training a span annotator: the `main` of `training/train_span_annotator.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from peft import get_peft_model
from transformers import DataCollatorForTokenClassification, Trainer, TrainingArguments

from colmlm_hf.annotation.scores import span_scores
from colmlm_hf.annotation.spans import SpanAnnotator, open_tagger
from colmlm_hf.annotation.tagging import Tagged
from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import explain_failure
from colmlm_hf.modeling.conversion import load_tokenizer
from colmlm_hf.training.annotators import AnnotatorArguments, launch, train_and_save
from colmlm_hf.training.arguments import option

_BIASES = [step / 4 for step in range(-4, 9)]


@dataclass
class SpanArguments(AnnotatorArguments):
    max_length: int = option(4096, "Tokens in a window, in training and afterwards.")

    def __post_init__(self) -> None:
        if self.max_length < 16:
            raise CoLMLMError(f"max_length is {self.max_length}. Give 16 or more.")


class Examples:
    """Documents as the Trainer's rows, and its predictions as scores of spans."""

    def __init__(self, tokenizer: Any, documents: list[Document], max_length: int) -> None:
        self.tagged = [Tagged(tokenizer, document, max_length) for document in documents]
        self.spans = [[(fact.start, fact.end) for fact in document.facts or ()] for document in documents]
        self.rows = [
            {"input_ids": window.ids, "labels": labels}
            for tagged, spans in zip(self.tagged, self.spans, strict=True)
            for window, labels in zip(tagged.windows, tagged.labels(spans), strict=True)
        ]

    def best_scores(self, prediction: Any) -> dict[str, float]:
        """At the bias that gives the highest F1."""
        rows = iter(torch.from_numpy(np.asarray(prediction.predictions, np.float32)).log_softmax(-1).numpy())
        scores = [[next(rows) for _ in tagged.windows] for tagged in self.tagged]

        def at(bias: float) -> dict[str, float]:
            found = (tagged.spans(own, bias) for tagged, own in zip(self.tagged, scores, strict=True))
            return {**span_scores(zip(found, self.spans, strict=True)), "bias": bias}

        return max(map(at, sorted(_BIASES, key=abs)), key=lambda one: one["exact_f1"] + one["character_f1"])


class SpanTrainer(Trainer):
    def _get_eval_sampler(self, eval_dataset: Any) -> None:
        """Predictions are matched to windows by their order, which `group_by_length` would shuffle."""


def train(run: SpanArguments, args: TrainingArguments, documents: list[Document], held_out: list[Document]) -> None:
    tokenizer = load_tokenizer(run.backbone(), revision=run.model_revision)
    tokenizer.padding_side = "right"
    with explain_failure("model", run.backbone()):
        model = open_tagger(run.backbone(), backbone=True, **run.loading(args))
    if run.max_length > (limit := model.config.max_position_embeddings):
        raise CoLMLMError(f"max_length is {run.max_length}, and the backbone reads at most {limit} tokens. Lower it.")
    if run.lora_r:
        model = get_peft_model(
            model, run.lora(task_type="TOKEN_CLS", exclude_modules=["classifier"]), revision=run.model_revision
        )
        for parameter in model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    training, evaluation = (Examples(tokenizer, part, run.max_length) for part in (documents, held_out))
    trainer = SpanTrainer(
        model,
        args,
        data_collator=DataCollatorForTokenClassification(tokenizer),
        train_dataset=training.rows,
        eval_dataset=evaluation.rows or None,
        compute_metrics=evaluation.best_scores,
        processing_class=tokenizer,
    )
    train_and_save(
        trainer,
        run,
        SpanAnnotator.kind,
        lambda figures: {"max_length": run.max_length, "bias": figures.get("eval_bias", 0.0)},
    )


def main(argv: Sequence[str] | None = None) -> None:
    launch((SpanArguments, TrainingArguments), train, argv)
