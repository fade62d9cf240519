"""A training run from a recipe: the `main` of `training/pretrain.py`."""

import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import set_seed

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.adapters import add_lora, store_in_half_precision
from colmlm_hf.modeling.config import PAPER_THRESHOLD
from colmlm_hf.modeling.conversion import from_architecture
from colmlm_hf.modeling.keys import KeyRecipe, distinct_tokens
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.modeling.saving import is_adapter
from colmlm_hf.training.arguments import CoLMLMTrainingArguments, RunArguments
from colmlm_hf.training.calibration import calibrate
from colmlm_hf.training.collator import training_document
from colmlm_hf.training.runs import check_output, hold_out, load_corpus, parse_settings, use_all_cores
from colmlm_hf.training.trainer import CoLMLMTrainer

# Their defaults are the paper's.
_LOSS_SETTINGS = (
    "contrastive_weight",
    "contrastive_temperature",
    "late_key_weight",
    "paraphrase_probability",
    "token_loss_fraction",
)


def parse(argv: Sequence[str] | None) -> tuple[RunArguments, CoLMLMTrainingArguments]:
    run, args = parse_settings((RunArguments, CoLMLMTrainingArguments), argv)
    if bool(run.architecture) == bool(run.model_name_or_path):
        raise CoLMLMError("Give exactly one of --architecture and --model_name_or_path.")
    if run.lora_r and (run.architecture or is_adapter(run.model_name_or_path or "")):
        raise CoLMLMError("LoRA needs a whole saved model under it. Give one, such as `colmlm export` writes.")
    if not 0 < run.calibration_abstention < 1 or run.calibration_base_size < 1 or run.calibration_documents == 1:
        raise CoLMLMError("Calibration needs an abstention between 0 and 1, a base size, and 2 or more documents.")
    if run.preset == "paper":
        run.key_recipe, run.calibration_documents = "paper", 0
        for option in fields(args):
            if option.name in _LOSS_SETTINGS:
                setattr(args, option.name, option.default)
    check_output(args)
    return run, args


def fit_pooling(model: Any, tokenizer: Any, documents: list[Document]) -> None:
    if model.pooling is not None:
        texts = (f"{document.title} {document.text}" for document in documents)
        model.pooling.fit(model.get_input_embeddings(), (distinct_tokens(tokenizer, text) for text in texts))


def train(run: RunArguments, args: CoLMLMTrainingArguments) -> None:
    if run.use_all_cores:
        use_all_cores()
    set_seed(args.seed)
    corpus = [training_document(one, "The corpus") for one in load_corpus(run.dataset or "", run.dataset_split)]
    documents, held_out = hold_out(corpus, run.calibration_documents, args.seed)
    if run.architecture:
        model, tokenizer = from_architecture(run.architecture)
    else:
        model, tokenizer = load_model(run.model_name_or_path or "", run.model_revision, convert=True)
    if run.key_recipe and run.key_recipe != model.config.key_recipe["name"]:
        model._set_key_recipe(KeyRecipe.named(run.key_recipe))
        model.config.retrieval_threshold = PAPER_THRESHOLD
    if bool(model.config.key_recipe.get("late_weight")) != bool(args.late_key_weight):
        raise CoLMLMError(
            f"late_key_weight is {args.late_key_weight} and the key recipe is {model.config.key_recipe['name']}. "
            "It must be positive for a recipe with late keys, and 0 for one without."
        )
    fit_pooling(model, tokenizer, documents)
    trained = model
    if run.lora_r:
        trained = add_lora(model, run.lora_r, run.lora_alpha, run.lora_target_modules or "all-linear")

    trainer = CoLMLMTrainer(trained, args, train_dataset=documents, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    fit_pooling(model, tokenizer, documents)  # again, since training may have moved the embeddings
    if held_out and trainer.is_world_process_zero():
        figures = calibrate(model, tokenizer, held_out, run.calibration_abstention, run.calibration_base_size)
        model.config.retrieval_threshold = figures["threshold"]
        trainer.log_metrics("calibration", figures)
        trainer.save_metrics("calibration", figures, combined=False)
    trainer.save_model()
    if run.lora_r and trainer.is_world_process_zero():
        store_in_half_precision(Path(args.output_dir))


def main(argv: Sequence[str] | None = None) -> None:
    try:
        train(*parse(argv))
    except CoLMLMError as error:
        sys.exit(f"error: {error}")
