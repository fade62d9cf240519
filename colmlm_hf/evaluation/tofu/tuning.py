"""Fine-tuning on TOFU (the paper's Table 10), with the loss on the answers alone."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback

from colmlm_hf.corpus.documents import Document
from colmlm_hf.evaluation.runs import Result, Run
from colmlm_hf.evaluation.system import System
from colmlm_hf.evaluation.tofu.sets import answer_only
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.training.arguments import CoLMLMTrainingArguments
from colmlm_hf.training.collator import collate
from colmlm_hf.training.pieces import PieceEncoder
from colmlm_hf.training.trainer import CoLMLMTrainer

_LATE_KEY_WEIGHT = 0.5  # as the starter was trained


class _Advance(TrainerCallback):
    def __init__(self, advance: Any) -> None:
        self._advance = advance

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._advance(state.global_step, state.max_steps)


def reload(folder: Path, like: System, dtype: torch.dtype | None = None) -> System:
    return System(*load_model(folder, device=str(like.model.device), dtype=dtype or like.model.dtype, convert=True))


def fine_tuned(system: System, documents: Sequence[Document], name: str, run: Run) -> Path:
    """The folder of a copy of the system's model that has been trained on `documents`. It is made once."""
    folder, draft = run.folder / f"{name}-model", run.folder / "draft"
    if folder.exists():
        return folder
    shutil.rmtree(draft, ignore_errors=True)
    system.model.save_pretrained(draft / "start")
    system.tokenizer.save_pretrained(draft / "start")
    copy = reload(draft / "start", system, torch.float32)
    args = _arguments(system, run.settings, draft / "end")
    encode = PieceEncoder(copy.tokenizer, copy.model.config, args)

    def collator(batch: Sequence[Document]) -> dict[str, Any]:
        pieces = [(document, piece) for document in batch for piece in encode(document)]
        return collate(
            [piece._replace(passage=answer_only(piece.passage, one, copy.tokenizer)) for one, piece in pieces]
        )

    with run.progress(f"tofu: fine-tuning the {name} model") as advance:
        options = {"train_dataset": list(documents), "processing_class": copy.tokenizer}
        trainer = CoLMLMTrainer(copy.model, args, collator, callbacks=[_Advance(advance)], **options)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    if trainer.interrupted:
        raise KeyboardInterrupt
    trainer.save_model()
    (draft / "end").rename(folder)
    shutil.rmtree(draft)
    return folder


def _arguments(system: System, settings: Result, folder: Path) -> CoLMLMTrainingArguments:
    late = system.looks_up and system.model.config.key_recipe.get("late_weight")
    return CoLMLMTrainingArguments(
        output_dir=str(folder),
        method=system.kind if system.looks_up else "standard",
        late_key_weight=_LATE_KEY_WEIGHT if late else 0,
        num_train_epochs=settings["epochs"],
        learning_rate=settings["learning_rate"],
        per_device_train_batch_size=settings["train_batch_size"],
        warmup_steps=0.1,
        weight_decay=0.01,
        seed=settings["seed"],
        use_cpu=system.model.device.type == "cpu",
        bf16=system.model.dtype == torch.bfloat16,
        dataloader_pin_memory=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
