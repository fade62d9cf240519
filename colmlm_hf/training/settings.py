"""The settings of a pretraining run: how flags change a recipe, and which settings exclude each other."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import Trainer, get_scheduler
from transformers.integrations import get_available_reporting_integrations

from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.training.arguments import METHODS_OF, CoLMLMTrainingArguments, RunArguments
from colmlm_hf.training.checkpoints import check_output
from colmlm_hf.training.held_out import FIGURES
from colmlm_hf.training.runs import Recipe, notice, parse_settings

# The defaults of these are the paper's.
_CALIBRATION = ("calibration_unstated", "calibration_dataset", "calibration_spans")
_ADDITIONS = (
    "late_key_weight",
    "language_share",
    "backbone_weight",
    "mask_same_questions",
    "token_loss_fraction",
    "calibration_abstention",
    *_CALIBRATION,
)
_CONTRAST = ("contrastive_weight", "contrastive_temperature", "gradient_caching")
_LOSS = (*_CONTRAST, "paraphrase_probability")
_OWN = (*(name for name in _ADDITIONS if name != "token_loss_fraction"), "key_recipe", "calibration_base_size")
_UNUSED = {
    "standard": (*_OWN, *_LOSS, "token_loss_fraction", "max_question_length"),
    "asker": (*_OWN, *_CONTRAST),
    "relational": (*_OWN, *_CONTRAST),
    "cross-attention": _OWN,
}


def _drop(recipe: Recipe, names: Sequence[str], reason: str) -> None:
    if dropped := [name for name in names if recipe.pop(name, None) is not None]:
        notice(f"{reason}, so the recipe's {', '.join(dropped)} do{'es' * (len(dropped) == 1)} not apply.")


def _shorten_schedule(recipe: Recipe, flags: Recipe) -> None:
    """A trial of a few steps would otherwise end inside its warm-up, at a rate of nearly zero."""
    decay = recipe.get("lr_scheduler_kwargs") or {}
    steps, planned = flags.get("max_steps", 0), recipe.get("max_steps", 0)
    if not isinstance(decay, dict) or not 0 < steps < planned or {"warmup_steps", "lr_scheduler_kwargs"} & flags.keys():
        return
    warmup, cooldown = recipe.get("warmup_steps", 0), decay.get("num_decay_steps", 0)
    if warmup + cooldown >= steps:
        recipe["warmup_steps"] = warmup if warmup < 1 else warmup * steps // planned
        if cooldown:
            decay["num_decay_steps"] = cooldown * steps // planned
        notice(f"The recipe's warm-up and cooldown do not fit into {steps} steps, so they shrink in proportion.")


def _reconcile(recipe: Recipe, flags: Recipe) -> None:
    settings = {**recipe, **flags}
    method = str(settings.get("method", "colmlm"))
    unused = [*_UNUSED.get(method, ()), *(name for name, methods in METHODS_OF.items() if method not in methods)]
    for cause, names in (
        (f"method {method}", unused),
        ("preset paper", (*_ADDITIONS, *_LOSS, "key_recipe", "key_dimension") if settings.get("preset") else ()),
    ):
        if given := [name for name in names if name in flags]:
            raise CoLMLMError(f"--{given[0]} has no effect with --{cause}. Leave one of them out.")
        _drop(recipe, names, f"This is --{cause}")
    if not settings.get("lora_r") and flags.keys() & {"lora_alpha", "lora_target_modules"}:
        raise CoLMLMError("LoRA's settings have no effect without a rank. Give --lora_r.")
    if settings.get("preset"):
        recipe["key_recipe"] = "paper"
    if "dataset" in flags and len(flags["dataset"]) != len(recipe.get("dataset") or flags["dataset"]):
        _drop(recipe, ["dataset_weights", "cooldown_weights"], "--dataset names another number of corpora")
    for flag, replaced in (
        ("gradient_accumulation_steps", ["global_batch_size"]),
        ("global_batch_size", ["gradient_accumulation_steps"]),
        ("num_train_epochs", ["max_steps"]),
        ("text_encoder", ["text_encoder_dimension", "text_encoder_task"]),
        ("architecture", ["model_name_or_path", "model_revision"]),
        ("model_name_or_path", ["architecture", "model_revision"]),
    ):
        if flag in flags and flags[flag] != recipe.get(flag):
            _drop(recipe, [name for name in replaced if name not in flags], f"--{flag} is given")
    if flags.get("calibration_abstention") == 0:
        _drop(recipe, _CALIBRATION, "--calibration_abstention is 0")
    if settings.get("eval_dataset") and not settings.get("calibration_abstention"):
        _drop(recipe, ["held_out_documents"], "There is an eval_dataset")
    _shorten_schedule(recipe, flags)


def try_out(model: Any, args: CoLMLMTrainingArguments) -> None:
    """Meet now what `Trainer` would meet only after the corpus has been tokenized."""
    if missing := [name for name in args.report_to if name not in get_available_reporting_integrations()]:
        raise CoLMLMError(
            f"report_to names {missing[0]}, which is not installed or not known. Install it, or give none."
        )
    best = (args.metric_for_best_model or "loss").removeprefix("eval_")
    if best not in FIGURES:
        raise CoLMLMError(f"There is no figure {best!r} to choose the best model by. Give one of {', '.join(FIGURES)}.")
    try:
        kind, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
        weights = [torch.zeros(1, requires_grad=True)]
        optimizer = kind(weights, **options) if isinstance(kind, type) and "params" not in options else None
        if optimizer is not None:
            steps = max(1, args.max_steps)
            get_scheduler(args.lr_scheduler_type, optimizer, 0, steps, args.lr_scheduler_kwargs)
    except (ImportError, TypeError, ValueError) as error:
        raise CoLMLMError(f"Cannot make this optimizer and schedule: {first_line(error)}. See --help.") from error
    if args.torch_compile and args.torch_compile_backend not in (backends := torch.compiler.list_backends(())):
        raise CoLMLMError(f"There is no such torch_compile_backend. Give one of {', '.join(backends[:12])}.")


def parse(argv: Sequence[str] | None) -> tuple[RunArguments, CoLMLMTrainingArguments]:
    run, args = parse_settings((RunArguments, CoLMLMTrainingArguments), argv, _reconcile)
    if bool(run.architecture) == bool(run.model_name_or_path):
        raise CoLMLMError("Give exactly one of --architecture and --model_name_or_path.")
    if run.architecture and (run.lora_r or run.model_revision):
        raise CoLMLMError("LoRA and model_revision need a saved model. Give --model_name_or_path.")
    if run.calibration_abstention and not run.calibration_dataset and run.held_out_documents < 2:
        raise CoLMLMError("Calibration needs documents that are not trained on. Give 2 or more held_out_documents.")
    if run.streaming and (run.cache_dir or run.preprocessing_workers):
        raise CoLMLMError("A stream is not cached. Leave out cache_dir and preprocessing_workers.")
    if run.cooldown_weights and not (
        run.dataset_weights and args.max_steps > 0 and "num_decay_steps" in (args.lr_scheduler_kwargs or {})
    ):
        raise CoLMLMError("cooldown_weights needs dataset_weights, max_steps, and a schedule with num_decay_steps.")
    if not run.dry_run:
        check_output(args)
    return run, args
