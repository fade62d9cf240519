"""`colmlm kb`: looking into a knowledge base and changing it."""

from typing import Annotated

import typer

from colmlm_hf.cli.options import Device, DeviceOption, Dtype, DtypeOption, JsonOption, KbOption, ModelOption, load
from colmlm_hf.cli.output import describe_fact, describe_fields, emit
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.knowledge_base import KnowledgeBase

app = typer.Typer(help="Look into a knowledge base, and correct or delete its facts.", no_args_is_help=True)

DocumentOption = Annotated[str | None, typer.Option("--document", help="A document's id.")]


@app.command()
def info(kb: KbOption, as_json: JsonOption = False) -> None:
    """Show the base's size, model and key recipe."""
    emit(KnowledgeBase.from_pretrained(kb).info(), as_json, describe_fields)


@app.command("list")
def list_facts(
    kb: KbOption,
    document: DocumentOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List facts with their ids and places."""
    for fact in KnowledgeBase.from_pretrained(kb).list_facts(document, limit):
        emit(fact, as_json, describe_fact)


@app.command()
def search(
    question: Annotated[str, typer.Argument(help="What to look for, best as a question.")],
    kb: KbOption,
    k: Annotated[int, typer.Option("-k", "--limit", min=1, help="How many facts.")] = 5,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """List the facts nearest to a question, whatever their scores."""
    base = KnowledgeBase.from_pretrained(kb)
    base._check_not_empty()
    load(model, device, dtype, base)
    for fact in base.search(question, k):
        emit(fact, as_json, describe_fact)


@app.command(context_settings={"ignore_unknown_options": True})  # so that a value may be "-5 °C"
def edit(
    fact_id: Annotated[int, typer.Argument(help="From `kb list`, `kb search` or a citation.")],
    value: Annotated[str, typer.Argument(help="The new value.")],
    kb: KbOption,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Correct a fact's value. The next lookup returns the new one."""
    if value.startswith("--"):
        raise CoLMLMError(f"There is no option {value}. Give the fact's id and then its new value.")
    base = KnowledgeBase.from_pretrained(kb)
    load(model, device, dtype, base)
    emit(base.edit(fact_id, value), as_json, describe_fact)


@app.command()
def delete(
    kb: KbOption,
    fact_ids: Annotated[list[int] | None, typer.Argument(help="The facts to delete.")] = None,
    document: DocumentOption = None,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Delete facts, or a whole document. Other mentions of the same thing stay."""
    if bool(fact_ids) == (document is not None):
        raise CoLMLMError("Give either fact ids or --document ID.")
    base = KnowledgeBase.from_pretrained(kb)
    if fact_ids:
        load(model, device, dtype, base)
    deleted = base.delete(fact_ids or (), document_id=document)
    emit({"deleted": deleted}, as_json, lambda _: f"Deleted {deleted} fact{'' if deleted == 1 else 's'}.")
