"""`colmlm index`."""

from pathlib import Path
from typing import Annotated

import typer

from colmlm_hf.cli.options import (
    Device,
    DeviceOption,
    Dtype,
    DtypeOption,
    JsonOption,
    ModelOption,
    PresetOption,
    check_preset,
    load,
)
from colmlm_hf.cli.output import emit, progress_bar
from colmlm_hf.indexing.adding import distinct_documents
from colmlm_hf.indexing.knowledge_base import KnowledgeBase, check_unused
from colmlm_hf.indexing.readers import read_documents
from colmlm_hf.knowledge.reader import is_base
from colmlm_hf.knowledge.records import Record


def index(
    paths: Annotated[list[Path], typer.Argument(help="Text files, and JSON Lines files with a document on each line.")],
    kb: Annotated[str, typer.Option("--kb", help="The knowledge base's folder.")],
    model: ModelOption = None,
    preset: PresetOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Create a knowledge base from documents, or add them to one."""
    documents, folder = distinct_documents(read_documents(paths)), Path(kb).expanduser()
    if is_base(folder):
        base = KnowledgeBase.from_pretrained(folder)
        check_preset(base, preset)
        load(model, device, dtype, base)
    else:
        base = KnowledgeBase.create(check_unused(folder), *load(model, device, dtype), key_recipe=preset)
    with progress_bar("Indexing facts") as progress:
        report = base.add_documents(documents, progress)
    info = base.info()
    emit(Record(documents=info.documents, facts=info.facts, **report), as_json, _describe)


def _describe(result: Record) -> str:
    counts = {"replaced": result.replaced_documents, "unchanged and skipped": result.unchanged_documents}
    notes = "".join(f"; {count} {what}" for what, count in counts.items() if count)
    return (
        f"Indexed {result.added_facts} facts from {result.added_documents} documents{notes}. "
        f"The base has {result.facts} facts in {result.documents} documents."
    )
