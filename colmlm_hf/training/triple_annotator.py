"""Training Rel-LMLM's annotator: the `main` of `training/train_triple_annotator.py`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset
from peft import get_peft_model
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from colmlm_hf.annotation.triples import CHUNK_TOKENS, TAGS, TripleAnnotator, prompt_ids, reply_ids, windows
from colmlm_hf.corpus.documents import TRIPLE, Document, check_facts
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import explain_failure
from colmlm_hf.modeling.adapters import trainable_rows
from colmlm_hf.modeling.conversion import give_tokens, load_tokenizer
from colmlm_hf.training.annotators import AnnotatorArguments, launch, train_and_save
from colmlm_hf.training.arguments import check_at_least, option
from colmlm_hf.training.runs import notice

_STAND_INS = (" [", ",", ":", "]")


@dataclass
class TripleArguments(AnnotatorArguments):
    chunk_tokens: int = option(CHUNK_TOKENS, "About how much text one reply copies, in training and afterwards.")


def examples(tokenizer: Any, documents: list[Document], chunk_tokens: int, max_length: int | None) -> Dataset:
    rows = []
    for document in documents:
        check_facts(document, f"Document {document.id!r}", TRIPLE)
        for offset, chunk in windows(document, chunk_tokens):
            moved = (replace(fact, start=fact.start - offset, end=fact.end - offset) for fact in document.facts or ())
            prompt = prompt_ids(tokenizer, document.title, chunk)
            reply = reply_ids(tokenizer, chunk, [fact for fact in moved if 0 <= fact.start < fact.end <= len(chunk)])
            rows.append({"input_ids": prompt + reply, "completion_mask": [0] * len(prompt) + [1] * len(reply)})
    kept = [row for row in rows if len(row["input_ids"]) <= (max_length or float("inf"))]
    if rows and not kept:
        raise CoLMLMError(f"No chunk and its reply fit into {max_length} tokens. Lower chunk_tokens.")
    if len(kept) < len(rows):  # a reply that is cut off would teach the model never to end
        notice(f"Left out {len(rows) - len(kept)} of {len(rows)} chunks, which are over max_length with their replies.")
    return Dataset.from_list(kept)


def train(run: TripleArguments, args: SFTConfig, documents: list[Document], held_out: list[Document]) -> None:
    check_at_least(run, chunk_tokens=16)
    tokenizer = load_tokenizer(run.backbone(), revision=run.model_revision)
    with explain_failure("model", run.backbone()):
        model = AutoModelForCausalLM.from_pretrained(run.backbone(), **run.loading(args))
    tags = give_tokens(model, tokenizer, TAGS, _STAND_INS)
    training, evaluation = (
        examples(tokenizer, one, run.chunk_tokens, args.max_length) for one in (documents, held_out)
    )
    if run.lora_r:
        lora = run.lora(task_type="CAUSAL_LM", trainable_token_indices=trainable_rows(model, tags))
        model = get_peft_model(model, lora, revision=run.model_revision)
    args.completion_only_loss = True
    trainer = SFTTrainer(
        model, args, train_dataset=training, eval_dataset=evaluation or None, processing_class=tokenizer
    )
    train_and_save(trainer, run, TripleAnnotator.kind, lambda _: {"chunk_tokens": run.chunk_tokens})


def main(argv: Sequence[str] | None = None) -> None:
    launch((TripleArguments, SFTConfig), train, argv, bare_rows=True)
