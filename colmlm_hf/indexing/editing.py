"""Rewriting a stored document around changed or deleted facts."""

import operator
import sqlite3
from collections.abc import Mapping
from typing import Any

from colmlm_hf.corpus.documents import Document, Fact
from colmlm_hf.errors import CoLMLMError

GAP = "[…]"  # stands where a deleted fact's span was


def as_fact_id(fact_id: Any) -> int:
    try:
        return int(fact_id) if isinstance(fact_id, str) else operator.index(fact_id)
    except (TypeError, ValueError):
        raise CoLMLMError(f"{fact_id!r} is not a fact id. `colmlm kb list` shows the ids, which are numbers.") from None


def document_of(db: sqlite3.Connection, fact_id: int) -> str:
    found = db.execute("SELECT document_id FROM facts WHERE id = ?", (str(fact_id),)).fetchone()
    if found is None:
        raise CoLMLMError(f"There is no fact {fact_id} in the base. `colmlm kb list` and `kb search` show the ids.")
    return found[0]


def rewritten(
    db: sqlite3.Connection, document_id: str, values: Mapping[int, str | None]
) -> tuple[Document, list[tuple[int, bool]]]:
    """The document with new values by fact id, None deleting one; and the (fact id, edited) of the facts that stay."""
    title, old = db.execute("SELECT title, text FROM documents WHERE id = ?", (document_id,)).fetchone()
    query = "SELECT id, start, end, value, edited FROM facts WHERE document_id = ? ORDER BY start"
    text, copied, facts, identities = "", 0, [], []
    for fact_id, start, end, before, edited in db.execute(query, (document_id,)):
        text, copied = text + old[copied:start], end
        value = values.get(fact_id, before)
        if value is not None:
            facts.append(Fact(len(text), len(text) + len(value)))
            identities.append((fact_id, bool(edited) or value != before))
        text += GAP if value is None else value
    return Document(document_id, title, text + old[copied:], tuple(facts)), identities
