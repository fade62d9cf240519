"""What every training run does first: read its settings and its corpus."""

import logging
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from trl import TrlParser

from colmlm_hf.corpus.documents import INCOMPLETE, Document
from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.indexing.readers import ReadOptions, read_documents
from colmlm_hf.training.calibration import subject_of

logger = logging.getLogger(__name__)


def parse_settings(kinds: tuple[type, type], argv: Sequence[str] | None) -> tuple[Any, Any]:
    """A run's own arguments and its Trainer's, from flags over a recipe."""
    try:
        run, args = TrlParser(kinds).parse_args_and_config(argv)
    except (OSError, ValueError) as error:
        raise CoLMLMError(f"Cannot use these settings: {first_line(error)}. See --help.") from error
    if not run.dataset:
        raise CoLMLMError("No corpus is named. Give --dataset, or a recipe with --config.")
    return run, args


def check_output(args: Any) -> None:
    output = Path(args.output_dir)
    if (checkpoint := args.resume_from_checkpoint) and not (Path(checkpoint) / "trainer_state.json").is_file():
        raise CoLMLMError(f"There is no checkpoint at {checkpoint}. Give a folder such as {output / 'checkpoint-500'}.")
    if output.is_file() or (output.exists() and any(output.iterdir()) and not checkpoint):
        raise CoLMLMError(f"{output} is not empty. Give another --output_dir, or --resume_from_checkpoint.")


def use_all_cores() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def load_corpus(source: str, split: str) -> list[Document]:
    documents = read_documents(source, ReadOptions(split=None if split == "train" else split))
    if unfinished := sum(bool(document.metadata.get(INCOMPLETE)) for document in documents):
        logger.warning(f"Left out {unfinished} documents whose annotation is incomplete.")
        documents = [document for document in documents if not document.metadata.get(INCOMPLETE)]
    if not any(document.facts for document in documents):
        raise CoLMLMError(f"{source} has no facts. Make a corpus of it with `colmlm annotate`.")
    return documents


def hold_out(documents: list[Document], count: int, seed: int) -> tuple[list[Document], list[Document]]:
    """(training, held out). Documents that share a title stay together, since they may share facts."""
    subjects = sorted({subject_of(document) for document in documents})
    if count < 0:
        raise CoLMLMError(f"Cannot hold out {count} documents. Give 0 or more.")
    if count >= len(subjects):
        raise CoLMLMError(f"Cannot hold out {count} documents, since the corpus has only {len(subjects)}. Lower that.")
    held = set(random.Random(seed).sample(subjects, count))
    return (
        [document for document in documents if subject_of(document) not in held],
        [document for document in documents if subject_of(document) in held],
    )
