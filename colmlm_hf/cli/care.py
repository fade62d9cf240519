"""`colmlm kb`: the jobs on a whole base."""

from pathlib import Path
from typing import Annotated

import typer

from colmlm_hf.cli.options import (
    Device,
    DeviceOption,
    Dtype,
    DtypeOption,
    FactoryOption,
    JsonOption,
    KbOption,
    LayerOption,
    ModelOption,
    QuantizeOption,
    SpansOption,
    load,
    open_base,
)
from colmlm_hf.cli.output import emit, plural, progress_bar, working
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing import importing
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.knowledge.copying import check_free
from colmlm_hf.knowledge.records import Record


def _describe_base(info: Record) -> str:
    index = f" Its index is {', '.join(info.segments)}." if info.segments else ""
    return f"The base has {plural(info.facts, 'fact')} in {plural(info.documents, 'document')}.{index}"


def verify(
    kb: KbOption,
    layer: LayerOption = None,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Check the base for damage, and build damaged segments and keys again. Fails if damage remains."""
    report = open_base(kb, layer, model, device, dtype).verify()
    lines = [f"Repaired: {line}" for line in report.repaired]
    emit(report, as_json, lambda _: "\n".join([*lines, f"The base is {'sound' if report.ok else 'damaged'}."]))
    if not report.ok:
        raise CoLMLMError("\n".join(report.damage[:20]))


def compact(
    kb: KbOption,
    index_factory: FactoryOption = None,
    quantize: QuantizeOption = False,
    layer: LayerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Build the index as one segment with no dead keys, and give back the space of what was erased."""
    base = open_base(kb, layer)
    with working("Compacting"):
        base.compact(index_factory=index_factory, quantize=quantize)
    emit(base.info(), as_json, _describe_base)


def rekey(
    kb: KbOption,
    model: Annotated[
        str | None,
        typer.Option("--model", help='The new model: a folder, a Hub id, or "starter" for the installed one.'),
    ] = None,
    respan: Annotated[bool, typer.Option("--respan", help="Find the spans anew too.")] = False,
    spans: SpansOption = None,
    out: Annotated[Path | None, typer.Option(help="Write a new base here, and leave this one.")] = None,
    layer: LayerOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Compute all keys with another model; without --model, those that are missing. Run it again to carry on."""
    base = open_base(kb, layer, None, device, dtype)
    new = load(model, device, dtype) if model else ()
    with progress_bar("Rekeying documents") as progress:
        base = base.rekey(*new, respan=respan, spans=spans, out=out, progress=progress)
    emit(base.info(), as_json, _describe_base)


def merge(
    parts: Annotated[list[str], typer.Argument(help="Bases of one model, such as the shards of `index --shard`.")],
    kb: Annotated[Path, typer.Option("--kb", help="A new folder for the joined base.")],
    index_factory: FactoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Join bases in a new one. Given one, it makes a writable copy, with its layer's changes."""
    with progress_bar("Merging documents") as progress:
        base = KnowledgeBase.merge(parts, kb, index_factory=index_factory, progress=progress)
    emit(base.info(), as_json, _describe_base)


def import_index(
    source: Annotated[Path, typer.Argument(help="The downloaded folder, with faiss.index in it.")],
    kb: Annotated[Path, typer.Option("--kb", help="A new folder for the base, and for changes to it.")],
    model: Annotated[str, typer.Option("--model", help="The model that made the index.")] = importing.RELEASED_MODEL,
    as_json: JsonOption = False,
) -> None:
    """Adopt an index of the paper's release where it lies. It is neither copied nor loaded whole."""
    check_free(kb.expanduser())
    importing.discover(source)  # before the model is downloaded
    colmlm, tokenizer = load(model, "cpu", "float32")
    with progress_bar("Reading the map of ids") as progress:
        base = KnowledgeBase.import_index(source, kb, colmlm, tokenizer, progress)
    emit(base.info(), as_json, lambda info: f"The base searches {plural(info.facts, 'fact')} in {info.imported}.")
