"""Deciding what adding a document means for a base that may already have it."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from colmlm_hf.corpus.documents import Document, parse_document
from colmlm_hf.errors import CoLMLMError

# One transaction's worth: enough to find passages of like length, and little to repeat after an interruption.
_CHUNK_CHARACTERS = 60_000


def distinct_documents(rows: Iterable[Any]) -> list[Document]:
    if isinstance(rows, str | Mapping):
        raise CoLMLMError('add_documents takes a list of documents, such as [{"title": "...", "text": "..."}].')
    documents: dict[str, Document] = {}
    for number, row in enumerate(rows, 1):
        document = parse_document(row, f"Document {number}")
        first = documents.setdefault(document.id, document)
        if first is not document and first.content_hash() != document.content_hash():
            sources = dict.fromkeys(
                str(one.metadata["source"]) for one in (first, document) if "source" in one.metadata
            )
            place = f" in {' and '.join(sources)}" if sources else ""
            raise CoLMLMError(f"Two different documents{place} have the id {document.id!r}. Give each its own.")
    return list(documents.values())


def status(db: sqlite3.Connection, document: Document, source_hash: str) -> str:
    """One of "new", "unchanged", "changed", and "kept": changed at its source, but also edited in the base."""
    query = "SELECT source_hash, file_id, changes, metadata FROM documents WHERE id = ?"
    stored = db.execute(query, (document.id,)).fetchone()
    if stored is None:
        return "new"
    stored_hash, file_id, changes, metadata = stored
    if stored_hash == source_hash:
        return "unchanged"
    if file_id and document.file_id and file_id != document.file_id:
        raise CoLMLMError(
            f"The id {document.id!r} already belongs to a document from another file "
            f"({json.loads(metadata).get('source')}). Use another id or path, or delete that document first."
        )
    return "kept" if changes else "changed"


def chunks(documents: Iterable[Document]) -> Iterator[list[Document]]:
    chunk, size = [], 0
    for document in documents:
        chunk.append(document)
        size += len(document.text)
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
