"""Indexing sources into a base that may already have them."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from colmlm_hf.corpus.batches import in_batches
from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.queries import QUERY_FORMS, query_of
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.carrying import carry
from colmlm_hf.indexing.encoder import KeyEncoder
from colmlm_hf.indexing.forgetting.memory import Memory
from colmlm_hf.indexing.readers import Found, Source
from colmlm_hf.indexing.rewriting import rewritten
from colmlm_hf.indexing.successors import successors
from colmlm_hf.indexing.survey import Arrival, Survey, source_key
from colmlm_hf.knowledge import compaction
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import StoredDocument, StoredFact, digest, read_document, read_texts
from colmlm_hf.knowledge.writer import Writer

logger = logging.getLogger(__name__)
# One transaction's worth: enough to find passages of like length, and little to repeat after an interruption.
CHUNK_CHARACTERS = 30_000


@dataclass(frozen=True)
class Rules:
    spans: str
    sync: bool = False
    dry_run: bool = False
    overwrite_edits: bool = False
    moved: bool = False
    shard: tuple[int, int] | None = None


def to_store(document: Document, method: str = "colmlm") -> StoredDocument:
    facts = [StoredFact(span.start, span.end, query=query_of(span, method)) for span in document.facts or ()]
    return StoredDocument(document.id, document.title, document.text, document.metadata, facts)


class Indexing:
    """One run. `progress` is told the characters done and their total, which grows while a stream is read."""

    def __init__(
        self, writer: Writer, encoder: KeyEncoder, options: Rules, progress: Callable[[int, int], None] | None
    ) -> None:
        self.writer, self.encoder, self.options, self.progress = writer, encoder, options, progress
        self.memory, self.method = Memory(writer.private), writer.manifest.method
        self.survey = Survey(writer.store, self.memory, self.method, options.shard, options.moved)
        self.report = Record(added_documents=0, added_facts=0, replaced_documents=0, unchanged_documents=0)
        self.report.update(removed_documents=[], kept_documents=[], kept_edits=[], held_out=[])
        self.text_bytes = self.outgoing_facts = self._done = self._waiting = 0
        self._chunk: list[StoredDocument] = []
        self._folders: set[tuple[bytes, bytes]] = set()
        self._taken: set[bytes] = set()
        self._bare: list[str] = []
        self._unasked: list[str] = []
        self._overwritten: list[str] = []
        self._successors: dict[str, StoredDocument] = {}
        self._orphans: list[StoredDocument] = []

    def run(self, found: Found) -> Record:
        survey = self.survey
        survey.problems += found.problems
        survey.take(found, self.options.sync)
        if not self.options.overwrite_edits:
            self._orphans = [self._read(number) for number, head in survey.vanished.items() if head.changed]
        if self._orphans:
            known = (arrival for one in survey.sources if one.repeatable for arrival in survey.arrivals(one))
            self._successors = successors(self._orphans, known, self.memory)
        for batch in in_batches(self._arrivals(), lambda pair: len(pair[1].document.text), CHUNK_CHARACTERS):
            new = [arrival.document for _, arrival in batch if not arrival.unchanged]
            spanned = iter(self.encoder.with_spans(new, self.options.spans))
            for source, arrival in batch:
                self._take(source, arrival if arrival.unchanged else arrival._replace(document=next(spanned)))
                if self._waiting >= CHUNK_CHARACTERS:
                    self._store()
        self._store(list(survey.vanished))
        self._tell()
        return Record(self.report, skipped_files=found.skipped, problems=survey.problems)

    def _arrivals(self) -> Iterator[tuple[Source, Arrival]]:
        for source in self.survey.sources:
            try:
                for arrival in self.survey.arrivals(source):
                    if not source.repeatable:
                        self.survey.check_streamed(source, arrival)
                    yield source, arrival
            except CoLMLMError as error:
                self.survey.problems.append(str(error))

    def _to_store(self, document: Document) -> StoredDocument:
        return to_store(self.encoder.with_spans([document], self.options.spans)[0], self.method)

    def _read(self, number: int) -> StoredDocument:
        with self.writer.store.reading() as db:
            return read_document(db, number)

    def _take(self, source: Source, arrival: Arrival) -> None:
        document, head, report = arrival.document, arrival.stored, self.report
        if (key := digest(document.id)) in self._taken:
            return
        self._taken.add(key)
        if head and arrival.unchanged and not (head.changed and self.options.overwrite_edits):
            report["unchanged_documents"] += 1
            return self._refresh(source, arrival, head.number)
        if (
            not head
            and not self.options.overwrite_edits
            and self.memory.was_deleted(source_key(source), None if source.single else document.id, arrival.source_hash)
        ):
            return report.held_out.append(document.id)

        given = self._to_store(document) if arrival.unchanged else to_store(document, self.method)
        new = self.memory.hold_out(given)
        if new is not given:
            report.held_out.append(document.id)
        if new is None:
            return None
        new.source, new.source_hash = source_key(source), arrival.source_hash
        old = self._read(head.number) if head else self._successors.get(document.id)
        if old:
            new.number, new.id = old.number, old.id if head else new.id
            self.survey.vanished.pop(old.number or 0, None)
            if old.changed and not self.options.overwrite_edits and not (new := self._with_edits(old, new)):
                return report.kept_documents.append(old.id)
            self._overwritten += [old.id] * (old.changed and self.options.overwrite_edits)
        if new.changed or new.text != document.text:
            self.memory.salt_source_hash(new)
        report["added_documents"] += 1
        report["replaced_documents"] += bool(old)
        report["added_facts"] += len(new.facts)
        self.outgoing_facts += len(old.facts) if old else 0
        self._bare += [new.id] * (not new.facts and new.text == document.text)
        self._unasked += [new.id] * (self.method in QUERY_FORMS and {fact.query for fact in new.facts} == {None})
        self.text_bytes += len(new.text.encode())
        return self._queue(source, new)

    def _refresh(self, source: Source, arrival: Arrival, number: int) -> None:
        """Follow an unchanged document to a new place or new metadata."""
        given, head = arrival.document, arrival.stored
        metadata, key = given.metadata, source_key(source)
        if head and self.memory.is_salted(head.source_hash):
            whole = self._to_store(given)
            if (held := self.memory.hold_out(whole)) is not whole:
                self.report.held_out.append(given.id)
                metadata = held.metadata if held else {}
        with self.writer.store.reading() as db:
            stored = read_texts(db, number)[2]
        if head and (key is None or head.source == key):  # the same source, however its path was written this time
            key, metadata = head.source, {**metadata, **{name: stored[name] for name in {"source"} & stored.keys()}}
        if head and (head.source, stored) != (key, metadata):
            if not self.memory.is_salted(head.source_hash):
                labels = self.memory.hold_out(StoredDocument("", given.title, "", metadata))
                metadata = labels.metadata if labels else {}
            self._queue(source, replace(self._read(number), source=key, metadata=metadata))

    def _with_edits(self, old: StoredDocument, new: StoredDocument) -> StoredDocument | None:
        if (changes := carry(old, new.text)) is None:
            return None
        self.report.kept_edits.extend(
            Record(document_id=new.id, fact_id=change.fact_id, value=change.value, source=new.text[slice(*change[:2])])
            for change in changes
        )
        return replace(rewritten(new, changes), changed=bool(changes))

    def _queue(self, source: Source, document: StoredDocument) -> None:
        self._chunk.append(document)
        self._waiting += len(document.text) or 1
        if source.path and document.source:
            self._folders |= {(digest(str(folder)), document.source) for folder in source.path.parents}

    def _store(self, removed: list[int] | None = None) -> None:
        chunk, waiting, done = self._chunk, self._waiting, self._done
        facts = sum(fact.read is None for document in chunk for fact in document.facts)

        def advance(count: int) -> None:
            self._done = min(done + waiting, self._done + -(-count * waiting // max(facts, 1)))
            if self.progress:
                self.progress(self._done, max(self.survey.characters, done + waiting))

        for old in map(self._read, removed or ()):
            self.report.removed_documents.append(old.id)
            self.outgoing_facts += len(old.facts)
        if (chunk or removed) and not self.options.dry_run:
            advance(0)
            self.encoder.renew(chunk, self.writer.codec, advance=advance)
            self.writer.save_private()
            self.writer.change(chunk, removed or (), self._folders)
            compaction.seal(self.writer)
        self._chunk, self._folders, self._waiting, self._done = [], set(), 0, done + waiting

    def _tell(self) -> None:
        report = self.report
        if self.progress and self._done:
            self.progress(self._done, self._done)
        for edit in report.kept_edits:
            kept = f"the correction {edit.value!r}" if edit.value else "a deletion"
            logger.warning(f"{edit.document_id} has changed. Kept {kept} where it says {edit.source!r}.")
        lost = [old.id for old in self._orphans if old.number in self.survey.vanished]
        for ids, message in [
            (report.kept_documents, "Not replaced, because a sentence that was edited in the base has changed: {}. "
             "--overwrite-edits takes the source's text."),
            (report.held_out, "Held out what was forgotten or deleted, which is still in: {}."),
            (self._overwritten, "Took the source's text in place of what was edited or erased in: {}."),
            (lost, "Gone from the sources, and so removed with their edits: {}."),
            (self._bare, "Nothing can be looked up in these documents, which have no span: {}."),
            (self._unasked, "The facts of {} have no question or triple, so their sentences are their keys, which "
             "are found less often. `colmlm annotate` writes questions, and triples with --triples."),
        ]:  # fmt: skip
            if ids:
                logger.warning(message.format(f"{ids[:10]}{f' and {len(ids) - 10} more' * (len(ids) > 10)}"))
