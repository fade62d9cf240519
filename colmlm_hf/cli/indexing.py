"""`colmlm index`."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from colmlm_hf.cli.options import (
    Device,
    DeviceOption,
    Dtype,
    DtypeOption,
    EncodingOption,
    FactoryOption,
    JsonOption,
    LayerOption,
    ModelOption,
    PresetOption,
    QuantizeOption,
    check_preset,
    load,
    open_base,
)
from colmlm_hf.cli.output import emit, plural, progress_bar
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


def _reading(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Reading")


def _again(text: str, name: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel="Indexing again")


def _scale(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Scale")


def index(
    paths: Annotated[list[str], typer.Argument(help="Files, folders, globs, Hub data sets, or - for standard input.")],
    kb: Annotated[str, typer.Option("--kb", help="The knowledge base's folder.")],
    text_column: Annotated[str | None, _reading("The column with the text.")] = None,
    title_column: Annotated[str | None, _reading("The column with the title.")] = None,
    id_column: Annotated[str | None, _reading('The column with the id; "" for none.')] = None,
    encoding: EncodingOption = None,
    file_format: Annotated[str | None, _reading("Such as jsonl or csv, where no suffix tells.", "--format")] = None,
    split: Annotated[str | None, _reading("Of a Hub data set; train by default.")] = None,
    subset: Annotated[str | None, _reading("Of a Hub data set.")] = None,
    sync: Annotated[bool, _again("Also remove files that have gone from the named folders.", "--sync")] = False,
    dry_run: Annotated[bool, _again("Only say what would change, and estimate disk and memory.", "--dry-run")] = False,
    overwrite_edits: Annotated[bool, _again("Let the sources undo edits and deletions.", "--overwrite-edits")] = False,
    moved: Annotated[bool, _again("The sources are in a new place, and keep their ids.", "--moved")] = False,
    shard: Annotated[str | None, _scale("I/N: take one of N parts of the documents, for `kb merge`.")] = None,
    index_factory: FactoryOption = None,
    quantize: QuantizeOption = False,
    quantizer: Annotated[str | None, _scale("Store keys as codes of this quantized base's quantizer.")] = None,
    layer: LayerOption = None,
    model: ModelOption = None,
    preset: PresetOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Create a knowledge base from documents, or bring one up to date with them."""
    folder = Path(kb).expanduser()
    reading = ReadOptions(text_column, title_column, id_column, encoding, split, subset, file_format)
    options = IndexOptions(sync, dry_run, overwrite_edits, moved, shard, index_factory, quantize, quantizer)
    found = find_sources(paths, reading, exclude=[folder])
    check_found(found, options)

    @contextmanager
    def opened() -> Iterator[KnowledgeBase]:
        # "org/name" is a folder to create if there is a folder "org" to create it in.
        if is_base(folder) or (is_hub_id(kb) and not folder.parent.is_dir() and _is_on_hub(kb, layer)):
            base = open_base(kb, layer, model, device, dtype)
            check_preset(base, preset)
            yield base
            return
        if layer:
            raise CoLMLMError(f"There is no knowledge base at {kb} to put a layer over. Check the path.")
        existed = check_free(folder).exists()
        with tempfile.TemporaryDirectory() as scratch:
            base = KnowledgeBase.create(scratch if dry_run else folder, *load(model, device, dtype), key_recipe=preset)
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

    if found.skipped:
        print(f"Passed over {plural(len(found.skipped), 'file')} of other types: {found.skipped[:5]}", file=sys.stderr)
    with opened() as base:
        try:
            with progress_bar("Indexing", counted=False) as progress:
                result = index_sources(base, base._encoder(), found, options, progress)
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
