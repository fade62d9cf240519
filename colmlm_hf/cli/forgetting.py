"""`colmlm forget` and `colmlm kb audit`."""

import sys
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
    RekeyOption,
    open_base,
)
from colmlm_hf.cli.output import describe_source, emit, one_line, plural, show
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.records import Record


def describe_findings(found: Record) -> str:
    def places(heading: str, copies: list[Record]) -> list[str]:
        rows = [f'  {one_line(copy.text)}  [{copy.document_id}]  "{one_line(copy.sentence)}"' for copy in copies]
        return [heading, *rows] if rows else []

    return "\n".join(
        [
            *places(f"To erase, as said of {(found.subject or 'the subject').title()}:", found.copies),
            *(f"To erase whole: the document {document_id}" for document_id in found.documents),
            *(f"To erase from the title, id or metadata of {document_id}" for document_id in found.labels),
            *places("To keep, as said of someone else:", found.spared),
        ]
    )


def describe_outcome(result: Record) -> str:
    if not result.confirmed:
        return f"Nothing was erased. {result.note or ''}".strip()
    places = plural(len(result.copies) + len(result.labels) + len(result.documents), "place")
    lines = [f"{'Hid' if result.hidden_only else 'Erased'} {plural(result.deleted, 'fact')}, in {places}."]
    if result.hidden_only:
        lines.append("The base is read-only: its layer hides the text, which is still in the base's own files.")
    for lookup in result.lookups:
        if result.still_answered:
            lines.append(f"Asked again, the base still answers {one_line(lookup.value)!r}, from a fact that was kept:")
        elif lookup.hit:
            lines.append(f"Asked again, that answer is gone. The nearest other fact is {one_line(lookup.value)!r}:")
        lines.append(describe_source(lookup) if lookup.hit else "Asked again, the base has no answer.")
    if result.known_to_model:
        lines.append("The model still gives the answer from its own weights, which no change to the base can erase.")
    return "\n".join(lines)


def forget(
    kb: KbOption,
    question: Annotated[str | None, typer.Argument(help="A question that the fact answers.")] = None,
    subject: Annotated[
        str | None, typer.Option(help="Alone: erase every mention of this person. Else: whose fact is meant.")
    ] = None,
    values: Annotated[
        list[str] | None, typer.Option("--value", help="The value to erase, in place of the answer. Once a spelling.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Erase without asking.")] = False,
    rekey: RekeyOption = True,
    layer: LayerOption = None,
    model: ModelOption = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Find every copy of a subject's fact, show them, erase them, and ask again."""

    def confirm(found: Record) -> bool:
        show(describe_findings(found), sys.stderr if as_json else None)
        if yes:
            return True
        print("Erase these for good? [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    base = open_base(kb, layer, model, device, dtype)
    result = base.forget(question, subject=subject, values=values or (), confirm=confirm, rekey=rekey)
    emit(result, as_json, describe_outcome)
    if not result.confirmed and (result.copies or result.labels or result.documents):
        raise CoLMLMError("The erasure was not confirmed. Answer y, or give --yes.")


def audit(
    text: Annotated[str, typer.Argument(help="A name or a value that should be gone.")],
    kb: KbOption,
    layer: LayerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search all stored text and the bytes of the base's files. Fails if the text is found."""
    finds = open_base(kb, layer).audit(text)
    lines = [f"In the {find.place} of {find.file or f'the document {find.document_id}'}" for find in finds]
    emit({"found": bool(finds), "finds": finds}, as_json, lambda _: "\n".join(lines) or "Not found in the base.")
    if finds:
        raise CoLMLMError("The text is still in the base. `colmlm forget` and `colmlm kb delete` erase it.")
