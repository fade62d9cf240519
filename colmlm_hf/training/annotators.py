"""What the training runs of the annotators share."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from transformers import set_seed

from colmlm_hf.annotation.checkpoints import write_settings
from colmlm_hf.corpus.documents import INCOMPLETE, Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import ReadOptions, read_documents
from colmlm_hf.modeling.adapters import store_in_half_precision
from colmlm_hf.training.arguments import option
from colmlm_hf.training.checkpoints import check_output
from colmlm_hf.training.provenance import held_out_results, sources
from colmlm_hf.training.runs import cores_per_process, notice, parse_settings
from colmlm_hf.training.subjects import hold_out


@dataclass
class AnnotatorArguments:
    """The corpus and the backbone of an annotator."""

    dataset: str | None = option(None, "An annotated corpus: a file, a folder, or a Hub data set's id.")
    dataset_split: str = option("train", "The split of a Hub data set.")
    held_out_documents: int = option(0, "Documents kept out of training, to evaluate on.")
    model_name_or_path: str | None = option(None, "The backbone.")
    model_revision: str | None = option(None, "Its commit on the Hub.")
    lora_r: int = option(0, "The rank of a LoRA adapter on every linear layer; 0 trains all weights.")
    lora_alpha: int = option(32, "LoRA's scale.")
    lora_dropout: float = option(0.0, "Dropout before LoRA.")
    use_all_cores: bool = option(False, "Share all cores among the processes; `accelerate launch` gives each one.")

    def backbone(self) -> str:
        """Named so that an adapter finds it again from any folder."""
        path = Path(self.model_name_or_path or "")
        return str(path.resolve()) if path.exists() else self.model_name_or_path or ""

    def loading(self, args: Any) -> dict[str, Any]:
        """Frozen weights need no fp32 copy."""
        dtype = "bfloat16" if args.bf16 and self.lora_r else "float32"
        return {"revision": self.model_revision, "dtype": dtype, "use_safetensors": True, "trust_remote_code": False}

    def lora(self, **options: Any) -> LoraConfig:
        return LoraConfig(
            r=self.lora_r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules="all-linear",
            revision=self.model_revision,
            **options,
        )


def train_and_save(
    trainer: Any, run: AnnotatorArguments, kind: str, settings: Callable[[dict[str, float]], dict[str, Any]]
) -> None:
    """`settings` makes the annotator's own from the held-out figures, which may be none."""
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    figures = trainer.evaluate() if trainer.eval_dataset else {}
    trainer.save_model()
    folder = Path(trainer.args.output_dir)
    if trainer.is_world_process_zero():
        (folder / "training_args.bin").unlink(missing_ok=True)  # a pickle
        if run.lora_r:
            store_in_half_precision(folder)
        scores = {name: value for name, value in figures.items() if name.endswith(("loss", "f1"))}
        provenance = {**sources(run.model_name_or_path, [run.dataset]), "results": held_out_results(scores)}
        write_settings(folder, kind, **settings(figures), provenance=provenance)
        if figures:
            trainer.save_metrics("eval", figures, combined=False)


def load_corpus(source: str, split: str) -> list[Document]:
    documents = read_documents(source, ReadOptions(split=None if split == "train" else split))
    if unfinished := sum(bool(document.metadata.get(INCOMPLETE)) for document in documents):
        notice(f"Left out {unfinished} documents whose annotation is incomplete.")
        documents = [document for document in documents if not document.metadata.get(INCOMPLETE)]
    if not any(document.facts for document in documents):
        raise CoLMLMError(f"{source} has no facts. Make a corpus of it with `colmlm annotate`.")
    return documents


def launch(
    kinds: tuple[type, type],
    train: Callable[[Any, Any, list[Document], list[Document]], None],
    argv: Sequence[str] | None,
    bare_rows: bool = False,
) -> None:
    """With `bare_rows`, a row with no `facts` is a text that has none, as in a corpus of marked texts."""
    try:
        run, args = parse_settings(kinds, argv)
        if not run.model_name_or_path:
            raise CoLMLMError("No backbone is named. Give --model_name_or_path, or a recipe with --config.")
        if args.eval_strategy != "no" and not run.held_out_documents:
            raise CoLMLMError("There is nothing to evaluate on. Give --held_out_documents, or --eval_strategy no.")
        check_output(args)
        if run.use_all_cores:
            torch.set_num_threads(cores_per_process())
        set_seed(args.seed)
        corpus = load_corpus(run.dataset, run.dataset_split)
        if bare := next((document for document in corpus if document.facts is None and not bare_rows), None):
            raise CoLMLMError(f'Document {bare.id!r} has no "facts". Annotate it, or give [] if it has none.')
        train(run, args, *hold_out(corpus, run.held_out_documents, args.seed))
    except CoLMLMError as error:
        sys.exit(f"error: {error}")
