"""Rows, and finding their columns by name."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from colmlm_hf.errors import CoLMLMError

# The first name of each kind beats the others, which are equals.
TEXT = ("text", "content", "contents", "body", "passage", "page_content")
TITLE = ("title", "name", "full_name", "headline", "heading")
NAME = ("name", "title", "full_name", "headline", "heading")  # beside a name, a title is usually that of a job
ID = ("id", "_id", "doc_id", "docid", "document_id", "uuid")
ITEM = ("question", "prompt", "query")


class Row(NamedTuple):
    where: str  # names it in errors, such as "notes.csv, line 3"
    values: Any  # should be a mapping, but is as the user gave it
    cells: bool = False  # from a table, where a value may be absent or of an accidental type
    sheet: str | None = None


def plain_name(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def listed(names: Iterable[Any]) -> str:
    shown = [f'"{" ".join(str(name).split())[:30]}"' for name in names]
    return ", ".join(shown[:8]) + (", ..." if len(shown) > 8 else "")


def find_column(columns: Sequence[Any], usual: Sequence[str], remedy: str) -> Any:
    """The column with one of the `usual` names, in any letter case, or None."""
    if usual[0] in columns:
        return usual[0]
    for names in (usual[:1], usual[1:]):
        wanted = set(map(plain_name, names))
        matches = [column for column in columns if plain_name(column) in wanted]
        if len(matches) > 1:
            raise CoLMLMError(f"the columns {listed(matches)} could each be the {usual[0]}. {remedy}")
        if matches:
            return matches[0]
    return None


def choose_column(columns: Sequence[Any], kind: str, usual: Sequence[str], named: str | None) -> Any:
    """`named` is the user's choice, where "" means that there is no such column."""
    if named == "":
        return None
    return find_column(columns, usual if named is None else [named], f"Choose one with --{kind}-column.")
