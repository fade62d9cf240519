"""`colmlm kb`: looking into a knowledge base and changing its facts."""

from typing import Annotated

import typer

from colmlm_hf.cli.options import (
    Device,
    DeviceOption,
    Dtype,
    DtypeOption,
    JsonOption,
    KbOption,
    LayerOption,
    ModelOption,
    NprobeOption,
    RekeyOption,
    open_base,
)
from colmlm_hf.cli.output import describe_fact, describe_fields, emit, plural
from colmlm_hf.errors import CoLMLMError

DocumentOption = Annotated[str | None, typer.Option("--document", help="A document's id.")]


def info(kb: KbOption, layer: LayerOption = None, as_json: JsonOption = False) -> None:
    """Show the base's size, model, key recipe and index."""
    emit(open_base(kb, layer).info(), as_json, describe_fields)


def list_facts(
    kb: KbOption,
    document: DocumentOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many.")] = None,
    layer: LayerOption = None,
    as_json: JsonOption = False,
) -> None:
    """List facts with their ids and places."""
    for fact in open_base(kb, layer)._facts(document, limit):
        emit(fact, as_json, describe_fact)


def search(
    question: Annotated[str, typer.Argument(help="What to look for, best as a question.")],
    kb: KbOption,
    k: Annotated[int, typer.Option("-k", "--limit", min=1, help="How many facts.")] = 5,
    nprobe: NprobeOption = None,
    layer: LayerOption = None,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """List the facts nearest to a question, whatever their scores."""
    for fact in open_base(kb, layer, model, device, dtype, nprobe).search(question, k):
        emit(fact, as_json, describe_fact)


def add(
    sentence: Annotated[str, typer.Argument(help="A sentence that names its subject.")],
    kb: KbOption,
    values: Annotated[
        list[str] | None,
        typer.Option("--value", help="Words of it to look up. By default its names, dates and numbers."),
    ] = None,
    title: Annotated[str, typer.Option(help="What the sentence is about.")] = "",
    allow_forgotten: Annotated[bool, typer.Option("--allow-forgotten", help="Even if it was forgotten.")] = False,
    layer: LayerOption = None,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Add a sentence, and list its facts."""
    base = open_base(kb, layer, model, device, dtype)
    for fact in base.add(sentence, title=title, values=values or (), allow_forgotten=allow_forgotten):
        emit(fact, as_json, describe_fact)


def edit(
    fact_id: Annotated[int, typer.Argument(help="From `kb list`, `kb search` or a citation.")],
    value: Annotated[str, typer.Argument(help="The new value.")],
    kb: KbOption,
    layer: LayerOption = None,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Correct a fact's value. The next lookup returns the new one."""
    if value.startswith("--"):
        raise CoLMLMError(f"There is no option {value}. Give the fact's id and then its new value.")
    emit(open_base(kb, layer, model, device, dtype).edit(fact_id, value), as_json, describe_fact)


def delete(
    kb: KbOption,
    fact_ids: Annotated[list[int] | None, typer.Argument(help="The facts to delete.")] = None,
    document: DocumentOption = None,
    rekey: RekeyOption = True,
    layer: LayerOption = None,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Erase facts, or a whole document. Other mentions of the same thing stay; `colmlm forget` finds those."""
    if bool(fact_ids) == (document is not None):
        raise CoLMLMError("Give either fact ids or --document ID.")
    base = open_base(kb, layer, model, device, dtype)
    deleted = base.delete(fact_ids or (), document_id=document, rekey=rekey)
    verb = "Hid" if base.read_only else "Deleted" if base.manifest.imported is None else "Took out"
    emit({"deleted": deleted}, as_json, lambda _: f"{verb} {plural(deleted, 'fact')}.")
