"""Training a question generator: the `main` of `training/train_question_generator.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from peft import get_peft_model
from torch import Tensor
from trl import SFTConfig, SFTTrainer

from colmlm_hf.annotation.marking import FORMATS, Format
from colmlm_hf.annotation.questions import QuestionGenerator, open_generator
from colmlm_hf.corpus.documents import Document, check_facts
from colmlm_hf.corpus.encoding import Branch, Passage
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import explain_failure
from colmlm_hf.modeling.conversion import load_tokenizer
from colmlm_hf.modeling.packing import attention_mask, pack
from colmlm_hf.training.annotators import AnnotatorArguments, launch, train_and_save
from colmlm_hf.training.arguments import option


@dataclass
class QuestionArguments(AnnotatorArguments):
    format: str = option("paper", "How spans are marked and asked about.", choices=list(FORMATS))
    document_length: int = option(4096, "Tokens in a window of a document, in training and afterwards.")


@dataclass
class QuestionConfig(SFTConfig):
    """`max_length` bounds a window with its questions. Those that do not fit go in another sequence."""

    def __post_init__(self) -> None:
        for name in ("packing", "padding_free", "assistant_only_loss", "dataset_kwargs"):
            if getattr(self, name):
                raise CoLMLMError(f"A question generator builds its own sequences, and cannot use {name}. Turn it off.")
        super().__post_init__()
        self.dataset_kwargs, self.remove_unused_columns = {"skip_prepare_dataset": True}, False


def examples(form: Format, documents: list[Document], window: int, max_length: int | None) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for document in documents:
        check_facts(document, f"Document {document.id!r}")
        for marked in form.windows(document, window):
            for number, (prompt, fact) in enumerate(zip(marked.prompts, marked.facts, strict=True)):
                span = document.text[fact.start : fact.end]
                reply = form.reply(span, fact.question or "", fact.answer or span)
                if not number or (max_length and rows[-1]["length"] + len(prompt) + len(reply) > max_length):
                    rows.append({"input_ids": marked.ids, "prompts": [], "replies": [], "length": len(marked.ids)})
                rows[-1]["prompts"].append(prompt)
                rows[-1]["replies"].append(reply)
                rows[-1]["length"] += len(prompt) + len(reply)
    return rows


def collate(rows: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
    """All of a window's questions follow it in one sequence. Each sees the window and itself, as when decoding."""
    passages = []
    for row in rows:
        ids, pairs = row["input_ids"], zip(row["prompts"], row["replies"], strict=True)
        passages.append(Passage(ids, [False] * len(ids), branches=[Branch(len(ids), a + b) for a, b in pairs]))
    batch = pack(passages)
    replies = [reply for row in rows for reply in row["replies"]]
    for last, reply in zip(batch["late_keys"].tolist(), replies, strict=True):  # where each branch ends
        batch["labels"].view(-1)[last + 1 - len(reply) : last + 1] = torch.tensor(reply)
    return {name: batch[name] for name in ("input_ids", "position_ids", "labels", "reach")}


class QuestionTrainer(SFTTrainer):
    """SFTTrainer takes `attention_mask` for a count of tokens, so ours is made only as the model is called."""

    def __init__(self, model: Any, *arguments: Any, **options: Any) -> None:
        def with_mask(module: Any, arguments: Any, inputs: dict[str, Any]) -> Any:
            if "reach" in inputs:
                mask = attention_mask(inputs.pop("reach"), module.get_input_embeddings().weight.dtype)
                return arguments, {**inputs, "attention_mask": mask}

        model.register_forward_pre_hook(with_mask, with_kwargs=True)
        super().__init__(model, *arguments, data_collator=collate, **options)


def train(run: QuestionArguments, args: QuestionConfig, documents: list[Document], held_out: list[Document]) -> None:
    tokenizer = load_tokenizer(run.backbone(), revision=run.model_revision)
    form = FORMATS[run.format](tokenizer)
    if not 16 <= run.document_length < (args.max_length or float("inf")):
        raise CoLMLMError(f"document_length is {run.document_length}. Give 16 or more, and less than max_length.")
    training, evaluation = (
        examples(form, part, run.document_length, args.max_length) for part in (documents, held_out)
    )
    with explain_failure("model", run.backbone()):
        model = open_generator(run.backbone(), **run.loading(args))
    if run.lora_r:
        model = get_peft_model(model, run.lora(task_type="CAUSAL_LM"), revision=run.model_revision)
    trainer = QuestionTrainer(
        model,
        args,
        train_dataset=Dataset.from_list(training),
        eval_dataset=Dataset.from_list(evaluation) if evaluation else None,
        processing_class=tokenizer,
    )
    train_and_save(
        trainer, run, QuestionGenerator.kind, lambda _: {"format": run.format, "max_length": run.document_length}
    )


def main(argv: Sequence[str] | None = None) -> None:
    launch((QuestionArguments, QuestionConfig), train, argv)
