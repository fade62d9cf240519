"""A training run from a recipe: the `main` of `training/pretrain.py` and `colmlm train`."""

import signal
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.creating import check_model
from colmlm_hf.indexing.spanning import checked_name
from colmlm_hf.modeling.adapters import add_lora, store_in_half_precision
from colmlm_hf.modeling.conversion import from_architecture
from colmlm_hf.modeling.keys import KeyRecipe, distinct_tokens
from colmlm_hf.modeling.loading import load_model, load_trainable_adapter
from colmlm_hf.modeling.saving import is_adapter
from colmlm_hf.modeling.switching import switch_method
from colmlm_hf.resources import STARTER
from colmlm_hf.training.arguments import CoLMLMTrainingArguments, RunArguments
from colmlm_hf.training.calibration import calibrate
from colmlm_hf.training.corpora import Corpus, MappedCorpus, StreamedCorpus
from colmlm_hf.training.feed import Feed
from colmlm_hf.training.mixture import Mixture
from colmlm_hf.training.pieces import PieceEncoder
from colmlm_hf.training.plan import describe, doubts
from colmlm_hf.training.runs import cores_per_process, notice
from colmlm_hf.training.settings import parse, try_out
from colmlm_hf.training.subjects import hold_out, subject_of
from colmlm_hf.training.trainer import CoLMLMTrainer

_SAMPLE_DOCUMENTS = 20_000  # the first of a corpus: held-out ones are drawn from them, and pooling is fitted on them


def start_model(run: RunArguments, args: CoLMLMTrainingArguments) -> tuple[Any, Any]:
    """The model to train, in its PEFT wrapper for LoRA, and its tokenizer."""
    source = run.model_name_or_path or ""
    source = str(STARTER) if source == "starter" and not Path(source).exists() else source
    adapted = bool(run.lora_r) and is_adapter(source)
    if run.architecture:
        model, tokenizer = from_architecture(run.architecture)
    elif adapted:
        model, tokenizer = load_trainable_adapter(Path(source), run.lora_r, run.lora_alpha, run.lora_target_modules)
    else:
        model, tokenizer = load_model(source, run.model_revision, convert=True)
    if (own := model.config.method) not in ("colmlm", args.method):
        notice(f"The model was trained with --method {own}, and this run turns it into {args.method}.")
    switch_method(check_model(model), tokenizer, args, run.key_recipe, adapted)
    if run.lora_r and not adapted:
        model = add_lora(model, run.lora_r, run.lora_alpha, run.lora_target_modules or "all-linear")
    if bool(model.config.key_recipe.get("late_weight")) != bool(args.late_key_weight):
        raise CoLMLMError(
            f"late_key_weight is {args.late_key_weight} and the key recipe is {model.config.key_recipe['name']}. "
            "Give a positive one, such as 0.5, for a recipe with late keys, and 0 for one without."
        )
    blocks = KeyRecipe(**model.config.key_recipe).blocks
    if args.language_share < 1 and blocks:
        raise CoLMLMError("language_share has no effect with keys that are read from blocks. Leave it at 1.")
    if args.mask_same_questions and not blocks:
        raise CoLMLMError("mask_same_questions has no effect with keys that are read from plain text. Leave it out.")
    return model, tokenizer


def open_data(
    run: RunArguments, args: CoLMLMTrainingArguments, encode: PieceEncoder, sample: bool
) -> tuple[Feed, list[Document], list[Document]]:
    """The feed, some of its documents if `sample` is set, and the held-out ones."""
    reading = {"split": None if run.dataset_split == "train" else run.dataset_split, "subset": run.dataset_subset}
    groups = [[name] for name in run.dataset or ()] if run.dataset_weights else [run.dataset or []]
    corpora = [(StreamedCorpus if run.streaming else MappedCorpus)(names, encode, **reading) for names in groups]
    documents: list[Document] = []
    held_out: list[Document] = []
    if sample or run.held_out_documents:
        documents = list(islice(corpora[0].documents(), _SAMPLE_DOCUMENTS))
        count = min(run.held_out_documents, len(set(map(subject_of, documents))) // 10)
        if count < run.held_out_documents:
            notice(f"{corpora[0].name} is small, so {count} subjects are held out and not {run.held_out_documents}.")
        if count:
            documents, held_out = hold_out(documents, count, args.seed)
    subjects = set(map(subject_of, held_out))
    for corpus in corpora:
        if isinstance(corpus, MappedCorpus):
            corpus.prepare(subjects, run.cache_dir, run.preprocessing_workers or cores_per_process())
        else:
            corpus.prepare(subjects)
    feed = Feed(Mixture(corpora, run.dataset_weights or [1], run.cooldown_weights, args.packing), args)
    return feed, documents, held_out


def calibration_documents(run: RunArguments, encode: PieceEncoder, held_out: list[Document]) -> list[Document]:
    """Checked before the run, so that it does not fail at its end."""
    documents = list(Corpus([run.calibration_dataset], encode).documents()) if run.calibration_dataset else held_out
    if len(set(map(subject_of, documents))) < 2:
        raise CoLMLMError("The corpus is too small to calibrate on. Give a larger one, or --calibration_abstention 0.")
    if run.calibration_unstated and not any(document.unanswerable for document in documents):
        raise CoLMLMError('No document to calibrate on has "unanswerable" questions. Give --calibration_unstated 0.')
    checked_name(run.calibration_spans)
    return documents


def fit_pooling(model: Any, tokenizer: Any, documents: list[Document]) -> None:
    if model.pooling is not None:
        # Questions count too, or "what" and "who" would pass for rare words.
        texts = (
            " ".join([one.title, one.text, *(fact.question or "" for fact in one.facts or ())]) for one in documents
        )
        model.pooling.fit(model.get_input_embeddings(), (distinct_tokens(tokenizer, text) for text in texts))


def train(run: RunArguments, args: CoLMLMTrainingArguments) -> None:
    if run.use_all_cores:
        torch.set_num_threads(cores_per_process())
    set_seed(args.seed)
    model, tokenizer = start_model(run, args)
    try_out(model, args)
    encode = PieceEncoder(tokenizer, model.config, args)
    feed, documents, held_out = open_data(run, args, encode, sample=model.pooling is not None)
    evaluated = list(Corpus([run.eval_dataset], encode).documents()) if run.eval_dataset else held_out
    if args.eval_strategy != "no" and not evaluated:
        if not run.held_out_documents or args.load_best_model_at_end:
            raise CoLMLMError("There is nothing to evaluate on. Give --held_out_documents or --eval_dataset.")
        args.eval_strategy = type(args.eval_strategy)("no")
    if run.calibration_abstention:
        held_out = calibration_documents(run, encode, held_out)
    if args.process_index == 0:
        print(describe(feed, model, len(evaluated)), file=sys.stdout if run.dry_run else sys.stderr, flush=True)
    for doubt in doubts(feed):
        notice(doubt)
    if run.dry_run:
        return

    trainer = CoLMLMTrainer(model, args, train_dataset=feed, eval_dataset=evaluated or None, processing_class=tokenizer)
    if trainer.is_fsdp_enabled and (run.calibration_abstention or model.pooling is not None):
        raise CoLMLMError("Calibration and pooled keys need the whole model on one device. Use DDP.")
    fit_pooling(model, tokenizer, documents)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    if trainer.interrupted:
        notice(f"Saved step {trainer.state.global_step} on SIGTERM. Go on with --resume_from_checkpoint last.")
        sys.exit(128 + signal.SIGTERM)
    finish(trainer, run, documents, held_out)


def finish(trainer: CoLMLMTrainer, run: RunArguments, documents: list[Document], held_out: list[Document]) -> None:
    model, tokenizer = trainer.model, trainer.processing_class
    if trainer.eval_dataset:
        latest: dict[str, Any] = next((logs for logs in reversed(trainer.state.log_history) if "eval_loss" in logs), {})
        current = latest.get("step") == trainer.state.global_step and not trainer.args.load_best_model_at_end
        trainer.save_metrics("eval", latest if current else trainer.evaluate(), combined=False)
    fit_pooling(model, tokenizer, documents)  # again, since training may have moved the embeddings
    if run.calibration_abstention and trainer.is_world_process_zero():
        figures = calibrate(model, tokenizer, held_out, run)
        trainer.log_metrics("calibration", figures)
        trainer.save_metrics("calibration", figures, combined=False)
    trainer.save_model()
    trainer.save_state()
    if run.lora_r and trainer.is_world_process_zero():
        store_in_half_precision(Path(trainer.args.output_dir))
    notice(f"The model is in {trainer.args.output_dir}.")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        train(*parse(argv))
    except CoLMLMError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}. Check the path, its permissions and the free disk space.")
