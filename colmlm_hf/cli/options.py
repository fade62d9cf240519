"""Options that several commands share, and opening what they name."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from colmlm_hf.cli.output import working
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.indexing.readers import read_items


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"
    mps = "mps"


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Preset(StrEnum):
    paper = "paper"


KbOption = Annotated[str, typer.Option("--kb", help="The knowledge base: a folder or a Hub id.")]
ModelOption = Annotated[
    str | None, typer.Option("--model", help="A folder or Hub id. By default the base's own model, else the starter.")
]
DeviceOption = Annotated[Device, typer.Option("--device", help="auto takes a GPU if there is one.")]
DtypeOption = Annotated[Dtype, typer.Option("--dtype", help="auto takes bfloat16 only where the hardware has it.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object per result and line.")]
PresetOption = Annotated[Preset | None, typer.Option("--preset", help="paper: the paper's keys and threshold.")]
InputOption = Annotated[
    Path | None, typer.Option("--input", help="A file with one item a line, as text or JSON; - is standard input.")
]
ThresholdOption = Annotated[
    float | None, typer.Option("--retrieval-threshold", help="Lower scores are misses. By default the model's own.")
]
BatchSizeOption = Annotated[int, typer.Option("--batch-size", min=1, help="How many items of --input run at once.")]


def load(model: str | None, device: str, dtype: str, kb: KnowledgeBase | None = None) -> tuple[Any, Any]:
    """The named model, else the base's own, else the starter. The base is given it for its keys."""
    with working("Loading the model"):
        from transformers.utils import logging

        from colmlm_hf.modeling.loading import load_model, load_starter

        logging.disable_progress_bar()
        if model is not None:
            loaded = load_model(model, device=str(device), dtype=str(dtype))
        else:
            loaded = (load_starter if kb is None else kb.load_model)(device=str(device), dtype=str(dtype))
    if kb is not None:
        kb._model = loaded[0]
    return loaded


def check_preset(kb: KnowledgeBase, preset: Preset | None) -> None:
    if preset and kb.manifest.key_recipe["name"] != preset:
        raise CoLMLMError(
            f"The base at {kb.folder} has {kb.manifest.key_recipe['name']} keys, not the paper's. "
            "Index the documents into a new base with --preset paper."
        )


def threshold_of(threshold: float | None, preset: Preset | None) -> float | None:
    from colmlm_hf.modeling.config import PAPER_THRESHOLD

    return PAPER_THRESHOLD if preset and threshold is None else threshold


def items_of(item: str | None, path: Path | None, field: str) -> list[str]:
    if path is not None and item is None:
        return read_items(path, field)
    if path is None and item and item.strip():
        return [item]
    raise CoLMLMError(f"Give either a {field} or --input FILE.")
