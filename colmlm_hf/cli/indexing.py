"""`colmlm index`."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from colmlm_hf.cli import options as shared
from colmlm_hf.cli.options import Device, Dtype, Engine, check_preset, load, open_base
from colmlm_hf.cli.output import emit, plural, progress_bar, tell_skipped
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import is_hub_id
from colmlm_hf.indexing.jobs import IndexOptions, SourcesRefused, check_found, index_sources
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.indexing.readers import ReadOptions, find_sources
from colmlm_hf.knowledge.copying import check_free
from colmlm_hf.knowledge.layers import Pin, default_layer
from colmlm_hf.knowledge.manifest import MANIFEST
from colmlm_hf.knowledge.reader import is_base
from colmlm_hf.knowledge.records import Record
from colmlm_hf.pipeline.cluster import connect
from colmlm_hf.pipeline.index_shards import Access, index_shards, merge_shards


def _again(text: str, name: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel="Indexing again")


def index(
    paths: shared.PathsArgument,
    kb: Annotated[str, typer.Option("--kb", help="The knowledge base's folder.")],
    spans: shared.SpansOption = None,
    text_column: shared.TextColumnOption = None,
    title_column: shared.TitleColumnOption = None,
    id_column: shared.IdColumnOption = None,
    encoding: shared.EncodingOption = None,
    file_format: shared.FormatOption = None,
    split: shared.SplitOption = None,
    subset: shared.SubsetOption = None,
    read_markup: shared.ReadMarkupOption = None,
    sync: Annotated[bool, _again("Also remove files that have gone from the named folders.", "--sync")] = False,
    dry_run: Annotated[bool, _again("Only say what would change, and estimate disk and memory.", "--dry-run")] = False,
    overwrite_edits: Annotated[bool, _again("Let the sources undo edits and deletions.", "--overwrite-edits")] = False,
    moved: Annotated[bool, _again("The sources are in a new place, and keep their ids.", "--moved")] = False,
    shard: Annotated[str | None, shared.scale("I/N: take one of N parts of the documents, for `kb merge`.")] = None,
    engine: shared.EngineOption = Engine.local,
    workers: shared.WorkersOption = None,
    index_factory: shared.FactoryOption = None,
    quantize: shared.QuantizeOption = False,
    quantizer: Annotated[str | None, shared.scale("Store keys as codes of this quantized base's quantizer.")] = None,
    layer: shared.LayerOption = None,
    model: shared.ModelOption = None,
    preset: shared.PresetOption = None,
    device: shared.DeviceOption = Device.auto,
    dtype: shared.DtypeOption = Dtype.auto,
    as_json: shared.JsonOption = False,
) -> None:
    """Create a knowledge base from documents, or bring one up to date with them."""
    folder = Path(kb).expanduser()
    reading = ReadOptions(text_column, title_column, id_column, encoding, split, subset, file_format, read_markup)
    options = IndexOptions(sync, dry_run, overwrite_edits, moved, shard, index_factory, quantize, quantizer, spans)
    shared.check_engine(engine, workers, paths, shard=shard, dry_run=dry_run)
    find = partial(find_sources, paths, reading, exclude=[folder])
    found = find()
    check_found(found, options)
    here = Device.cpu if engine == Engine.ray else device  # the GPUs are the workers'

    @contextmanager
    def opened() -> Iterator[KnowledgeBase]:
        # "org/name" is a folder to create if there is a folder "org" to create it in.
        if is_base(folder) or (is_hub_id(kb) and not folder.parent.is_dir() and _is_on_hub(kb, layer)):
            base = open_base(kb, layer, model, here, dtype)
            check_preset(base, preset)
            yield base
            return
        if layer:
            raise CoLMLMError(f"There is no knowledge base at {kb} to put a layer over. Check the path.")
        existed = check_free(folder).exists()
        with tempfile.TemporaryDirectory() as scratch:
            base = KnowledgeBase.create(scratch if dry_run else folder, *load(model, here, dtype), key_recipe=preset)
            try:
                yield base
            except CoLMLMError:
                if not dry_run and not base.info().documents:  # leave nothing behind
                    shutil.rmtree(folder)
                    if existed:
                        folder.mkdir()
                raise

    def report(base: KnowledgeBase, result: Record) -> None:
        info = base.info()
        emit(Record(documents=info.documents, facts=info.facts, **result), as_json, _describe)

    def run(base: KnowledgeBase) -> Record:
        if engine == Engine.local:
            with progress_bar("Indexing", counted=False) as progress:
                return index_sources(base, base._encoder(), found, options, progress)
        access = Access(find, partial(open_base, kb, layer, model, device, dtype))
        with connect(workers, device) as cluster, progress_bar("Indexing shards", counted=False) as progress:
            shards = index_shards(base, access, options, cluster, progress)
        with progress_bar("Merging", counted=False) as progress:
            return merge_shards(base, shards, found, options, progress)

    tell_skipped(found.skipped)
    with opened() as base:
        try:
            result = run(base)
        except SourcesRefused as error:
            if error.report.added_documents or error.report.unchanged_documents or error.report.removed_documents:
                report(base, error.report)
            raise
        report(base, result)


def _is_on_hub(repo_id: str, layer: Path | None) -> bool:
    """Known to be, without asking the Hub: it has a layer, or has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    return bool(layer or Pin.read(default_layer(repo_id)) or isinstance(try_to_load_from_cache(repo_id, MANIFEST), str))


def _describe(result: Record) -> str:
    counts = {
        "replaced": result.replaced_documents,
        "unchanged and skipped": result.unchanged_documents,
        "removed": len(result.removed_documents),
        "kept as edited": len(result.kept_documents),
        "with something held out": len(result.held_out),
    }
    notes = "".join(f"; {count} {what}" for what, count in counts.items() if count)
    work = f"{plural(result.added_facts, 'fact')} from {plural(result.added_documents, 'document')}{notes}."
    if "estimate" not in result:
        return f"Indexed {work} The base has {plural(result.facts, 'fact')} in {plural(result.documents, 'document')}."
    estimate = Record(result.estimate)
    return "\n".join(
        [
            f"Would index {work}",
            *(f"Would remove {document_id}" for document_id in result.removed_documents),
            f"The base would have {plural(estimate.facts, 'fact')} in a {estimate.index_kind} index: about "
            f"{decimal(estimate.disk_bytes)} on disk and, beside the model, {decimal(estimate.serving_memory_bytes)} "
            f"of memory to serve and {decimal(estimate.building_memory_bytes)} to build.",
        ]
    )
