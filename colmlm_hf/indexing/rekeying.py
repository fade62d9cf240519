"""Computing a base's keys again, for the facts that lack one or for another model."""

import logging
from pathlib import Path
from typing import Any

from colmlm_hf.annotation.rules import RULES
from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.queries import QUERY_FORMS, query_of
from colmlm_hf.indexing.encoder import KeyEncoder
from colmlm_hf.indexing.jobs import NOTE
from colmlm_hf.indexing.rewriting import GAP
from colmlm_hf.indexing.spanning import SpanFinder
from colmlm_hf.knowledge import compaction, copying
from colmlm_hf.knowledge.rows import StoredDocument, StoredFact, read_document
from colmlm_hf.knowledge.schema import inheritance
from colmlm_hf.knowledge.store import state
from colmlm_hf.knowledge.writer import Writer

logger = logging.getLogger(__name__)
_DOCUMENTS_AT_ONCE = 32


def fill_in(writer: Writer, encoder: KeyEncoder, progress: copying.Progress | None) -> int:
    """Give keys to the facts that have none, and return how many those were."""
    with writer.store.reading() as db:
        rows = db.execute("SELECT document, count(*) FROM facts WHERE read_end IS NULL GROUP BY document").fetchall()
    for first in range(0, len(rows), _DOCUMENTS_AT_ONCE):
        with writer.store.reading() as db:
            documents = [read_document(db, number) for number, _ in rows[first : first + _DOCUMENTS_AT_ONCE]]
        encoder.renew(documents, writer.codec)
        writer.change(documents)
        compaction.seal(writer)
        if progress:
            progress(first + len(documents), len(rows))
    return sum(count for _, count in rows)


def _respanned(document: StoredDocument, found: Document) -> list[StoredFact]:
    """New spans around the corrections. A span that is found again keeps its fact's id."""
    if document.id.startswith(NOTE):  # its spans may be the very words that were asked for
        return document.facts
    known = {(fact.start, fact.end): fact for fact in document.facts}
    edited = [fact for fact in document.facts if fact.edited]
    facts = [
        known.get((start, end)) or StoredFact(start, end)
        for start, end in ((fact.start, fact.end) for fact in found.facts or ())
        if GAP not in document.text[start:end] and not any(start < one.end and one.start < end for one in edited)
    ]
    return sorted(facts + edited, key=lambda fact: fact.start)


def draft_for(
    source: Writer, folder: Path, model: Any, tokenizer: Any, spans: str | None, progress: copying.Progress | None
) -> Writer:
    """All of the source's documents with `model`'s keys. An earlier draft of the same job is carried on.

    `spans` names what finds the spans anew, if anything is to.
    """
    from colmlm_hf.indexing.creating import recipe_for, recipes_of, start_base
    from colmlm_hf.indexing.keys import missing_keys

    # A base with the paper's keys keeps that recipe if the model makes such keys; any other follows the model.
    name = "paper" if source.manifest.key_recipe["name"] == "paper" and "paper" in recipes_of(model) else None
    recipe = recipe_for(model, name)
    with source.store.reading() as db:
        job, inherited = ["rekey", state(db, "contents"), model.config.key_space, spans], inheritance(db)
    inherited = inherited._replace(spans=spans or inherited.spans)
    draft = copying.resume(folder, job) or start_base(folder, model, tokenizer, name, inherited, job)
    method, finder = model.config.method, SpanFinder()

    def renew(documents: list[StoredDocument]) -> None:
        if spans:
            found = finder(spans, [one.plain() for one in documents], lambda: model, gaps=not recipe.blocks)
            for document, own in zip(documents, found, strict=True):
                document.facts = _respanned(document, own)
        for fact in (fact for document in documents for fact in document.facts):
            fact.read, fact.query = None, fact.query if method == source.manifest.method else None
        if method == "asker" and inherited.spans != RULES:
            _ask(documents, finder.with_questions([one.plain() for one in documents], lambda: model))
        unasked.extend(one.id for one in documents if method in QUERY_FORMS and any(not f.query for f in one.facts))
        for document, (keys, reads) in zip(documents, missing_keys(model, tokenizer, recipe, documents), strict=True):
            for fact, blob, read in zip(document.facts, draft.codec.encode(keys), reads, strict=True):
                fact.keys, fact.read = [blob], read

    unasked: list[str] = []
    copying.copy_documents(source.store, draft, renew, progress, copying.count_documents(draft.store))
    if unasked:
        logger.warning(
            f"{len(unasked)} documents have facts with no question or triple, so their sentences are their keys, which "
            "are found less often. Index what `colmlm annotate` makes of them instead."
        )
    return draft


def _ask(documents: list[StoredDocument], asked: list[Document]) -> None:
    for document, own in zip(documents, asked, strict=True):
        questions = {fact.start: query_of(fact, "asker") for fact in own.facts or ()}
        for fact in document.facts:
            fact.query = fact.query or questions.get(fact.start)
