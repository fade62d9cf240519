"""Correcting and deleting facts and documents."""

import logging
import operator
from collections.abc import Mapping
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.encoder import KeyEncoder
from colmlm_hf.indexing.forgetting.memory import Memory
from colmlm_hf.indexing.rewriting import Change, rewritten
from colmlm_hf.knowledge import compaction
from colmlm_hf.knowledge.rows import read_document
from colmlm_hf.knowledge.writer import Writer

logger = logging.getLogger(__name__)


def as_fact_id(fact_id: Any) -> int:
    try:
        return int(fact_id) if isinstance(fact_id, str) else operator.index(fact_id)
    except (TypeError, ValueError):
        raise CoLMLMError(f"{fact_id!r} is not a fact id. `colmlm kb list` shows the ids, which are numbers.") from None


def change_facts(writer: Writer, encoder: KeyEncoder, values: Mapping[int, str | None]) -> None:
    """Give facts new values by their ids, where None deletes one."""
    changes: dict[int, list[Change]] = {}
    with writer.store.reading() as db:
        for fact_id, value in values.items():
            query = "SELECT document, start, end FROM facts WHERE id = ?"
            if (found := db.execute(query, (fact_id if abs(fact_id) < 2**63 else 0,)).fetchone()) is None:
                raise CoLMLMError(
                    f"There is no fact {fact_id} in the base. `colmlm kb list` and `kb search` show the ids."
                )
            changes.setdefault(found[0], []).append(Change(found[1], found[2], value, fact_id))
        stored = [read_document(db, number) for number in changes]
    documents, repeated = [], []
    for old, its_changes in zip(stored, changes.values(), strict=True):
        if real := [change for change in its_changes if change.value != old.text[change.start : change.end]]:
            documents.append(new := rewritten(old, real))
            new.changed = True
            Memory(writer.private).salt_source_hash(new)
            olds = [(old.text[change.start : change.end], change.value or "") for change in real]
            repeated += [old.id] * any(text in f"{new.title} {new.text}" and text not in value for text, value in olds)
    encoder.renew(documents, writer.codec, required=any(values.values()))
    writer.save_private()
    writer.change(documents)
    if repeated:
        logger.warning(f"The old value is also elsewhere in {repeated}. `colmlm forget` erases every copy of a fact.")
    _say_if_hidden(writer)
    try:
        compaction.seal(writer)
    except (CoLMLMError, OSError) as error:
        logger.warning(f"The change is stored, but the index could not be tidied: {error}")


def delete_document(writer: Writer, number: int, document_id: str) -> int:
    with writer.store.reading() as db:  # not its text, which may be damaged
        source, source_hash = db.execute(
            "SELECT source, source_hash FROM documents WHERE number = ?", (number,)
        ).fetchone()
        alone = len(db.execute("SELECT 1 FROM documents WHERE source = ? LIMIT 2", (source,)).fetchall()) == 1
    if source:  # its file will be indexed again some day
        Memory(writer.private).remember_document(source, document_id, source_hash, alone)
        writer.save_private()
    facts = writer.change(removed=[number])
    _say_if_hidden(writer)
    return facts


def _say_if_hidden(writer: Writer) -> None:
    if writer.store.layer:
        logger.warning(
            f"The change is in the layer {writer.store.layer}. The base under it is read-only, so its old text is "
            "hidden, not erased."
        )
