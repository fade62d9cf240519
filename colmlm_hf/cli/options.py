"""Options that several commands share, and opening what they name."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from colmlm_hf.cli.output import working
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.indexing.readers import read_items
from colmlm_hf.indexing.readers.files import File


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


class Engine(StrEnum):
    local = "local"
    ray = "ray"


def _reading(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Reading")


def scale(text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Scale", **limits)


PathsArgument = Annotated[
    list[str], typer.Argument(help="Files, folders, globs, Hub data sets, or - for standard input.")
]
TextColumnOption = Annotated[str | None, _reading("The column with the text.")]
TitleColumnOption = Annotated[str | None, _reading("The column with the title.")]
IdColumnOption = Annotated[str | None, _reading('The column with the id; "" for none.')]
FormatOption = Annotated[str | None, _reading("Such as jsonl or csv, where no suffix tells.", "--format")]
SplitOption = Annotated[str | None, _reading("Of a Hub data set; train by default.")]
SubsetOption = Annotated[str | None, _reading("Of a Hub data set.")]
ReadMarkupOption = Annotated[
    bool | None, _reading("Whether the paper's <FACT> tags in a text are its facts.", "--read-markup/--no-read-markup")
]
SpansOption = Annotated[
    str | None,
    typer.Option("--spans", help='What finds spans: "starter", "rules", or an annotator\'s folder or Hub id.'),
]
EngineOption = Annotated[Engine, scale("ray spreads the work over this machine's GPUs, or the cluster at RAY_ADDRESS.")]
WorkersOption = Annotated[int | None, scale("For Ray. By default one for each GPU, else for every four cores.", min=1)]
KbOption = Annotated[str, typer.Option("--kb", help="The knowledge base: a folder or a Hub id.")]
ModelOption = Annotated[
    str | None, typer.Option("--model", help="A folder or Hub id. By default the base's own model, else the starter.")
]
DeviceOption = Annotated[Device, typer.Option("--device", help="auto takes a GPU if there is one.")]
DtypeOption = Annotated[Dtype, typer.Option("--dtype", help="auto takes bfloat16 only where the hardware has it.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object per result and line.")]
PresetOption = Annotated[Preset | None, typer.Option("--preset", help="paper: the paper's keys and threshold.")]
InputOption = Annotated[
    Path | None, typer.Option("--input", help="A file with one item a line or row; - is standard input.")
]
ThresholdOption = Annotated[
    float | None, typer.Option("--retrieval-threshold", help="Lower scores are misses. By default the model's own.")
]
TopKOption = Annotated[
    int | None, typer.Option("--retrieval-top-k", min=1, help="Also give each lookup's best k facts.")
]
BatchSizeOption = Annotated[int, typer.Option("--batch-size", min=1, help="How many items of --input run at once.")]
LayerOption = Annotated[
    Path | None, typer.Option("--layer", help="A folder for changes, which leaves the base itself as it is.")
]
NprobeOption = Annotated[
    int | None, typer.Option("--nprobe", min=1, help="The lists of a large index to search. More miss less.")
]
EncodingOption = Annotated[
    str | None, typer.Option("--encoding", help="For text that is not UTF-8, UTF-16 or Windows-1252.")
]
RekeyOption = Annotated[
    bool, typer.Option("--rekey/--no-rekey", help="Without the model, nearby facts lose their keys until `kb rekey`.")
]
FactoryOption = Annotated[
    str | None, typer.Option("--index-factory", help="FAISS's string for the kind of index; auto follows the size.")
]
QuantizeOption = Annotated[
    bool, typer.Option("--quantize", help="Keep short codes in place of the exact keys. Scores become approximate.")
]


def refuse(when: str, **options: Any) -> None:
    """An error if one of `options` was given, since it would be ignored."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise CoLMLMError(f"--{name.replace('_', '-')} does not apply {when}. Leave it out.")


def check_engine(engine: Engine, workers: int | None, paths: list[str], **local_only: Any) -> None:
    if engine == Engine.local:
        return refuse("without --engine ray", workers=workers)
    if any(File(Path(path)).is_pipe for path in paths):
        raise CoLMLMError("Ray's workers cannot read a pipe. Save it as a file.")
    return refuse("with --engine ray", **local_only)


def quiet_loading() -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()


def open_base(
    kb: str,
    layer: Path | None = None,
    model: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    nprobe: int | None = None,
) -> KnowledgeBase:
    """Its own model is loaded only if it is needed. A named one is checked at once."""
    base = KnowledgeBase.from_pretrained(kb, layer=layer, nprobe=nprobe)
    base._model_loader = lambda: load(model, device, dtype, base)[0]
    if model is not None:
        base._encoder().threshold()
    return base


def load(model: str | None, device: str, dtype: str, kb: KnowledgeBase | None = None) -> tuple[Any, Any]:
    """The named model, else the base's own, else the starter. The base is given it for its keys."""
    with working("Loading the model"):
        from colmlm_hf.modeling.loading import load_model, load_starter

        quiet_loading()
        if model == "starter" and not Path(model).exists():
            loaded = load_starter(device=str(device), dtype=str(dtype))
        elif model is not None:
            loaded = load_model(model, device=str(device), dtype=str(dtype))
        else:
            loaded = (load_starter if kb is None else kb.load_model)(device=str(device), dtype=str(dtype))
    if kb is not None:
        kb._model = loaded[0]
    return loaded


def check_preset(kb: KnowledgeBase, preset: Preset | None) -> None:
    recipe = kb.manifest.key_recipe
    if preset and recipe["name"] != preset and not recipe.get("encoded"):
        anew = "Index the documents into a new base with --preset paper."
        remedy = "Its model makes no others, so leave --preset out." if recipe.get("projection") else anew
        raise CoLMLMError(f"The base at {kb.folder} has {recipe['name']} keys, not the paper's. {remedy}")


def threshold_of(threshold: float | None, preset: Preset | None) -> float | None:
    from colmlm_hf.modeling.config import PAPER_THRESHOLD

    return PAPER_THRESHOLD if preset and threshold is None else threshold


def items_of(item: str | None, path: Path | None, field: str, encoding: str | None) -> list[str]:
    if path is not None and item is None:
        return read_items(path, field, encoding)
    if encoding:
        raise CoLMLMError("--encoding is for an --input file. Leave it out.")
    if path is None and item and item.strip():
        return [item]
    raise CoLMLMError(f"Give either a {field} or --input FILE.")
