"""What `add_documents` and `add` do around the indexing itself: checks first, and the index's upkeep after."""

import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from colmlm_hf.corpus.documents import Fact, check_text, check_value, parse_document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing import spanning
from colmlm_hf.indexing.adding import Indexing, Rules, to_store
from colmlm_hf.indexing.encoder import KeyEncoder
from colmlm_hf.indexing.forgetting.memory import Memory
from colmlm_hf.indexing.readers import Found
from colmlm_hf.knowledge import compaction, kinds, upkeep
from colmlm_hf.knowledge.copying import Progress
from colmlm_hf.knowledge.reader import KnowledgeBaseReader, as_base
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import find_document
from colmlm_hf.knowledge.writer import Writer, holding_still, writing

logger = logging.getLogger(__name__)
NOTE = "note-"  # begins the id of a sentence that was added alone


class SourcesRefused(CoLMLMError):
    """Some sources could not be indexed. The others were, as `report` tells."""

    def __init__(self, report: Record) -> None:
        super().__init__("\n".join(report.problems))
        self.report = report


@dataclass(frozen=True)
class IndexOptions:
    sync: bool = False
    dry_run: bool = False
    overwrite_edits: bool = False
    moved: bool = False
    shard: str | tuple[int, int] | None = None
    index_factory: str | None = None
    quantize: bool = False
    quantizer: str | Path | KnowledgeBaseReader | None = None
    spans: str | Path | None = None


def parse_shard(shard: str | tuple[int, int] | None) -> tuple[int, int] | None:
    """N/N is 0/N, so that parts may be numbered from 0 or from 1."""
    if shard is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d+)", shard if isinstance(shard, str) else "/".join(map(str, shard)))
    if not match or not 0 <= int(match[1]) <= int(match[2]) > 0:
        raise CoLMLMError(f"There is no shard {shard}. Give I/N, such as 1/4 for the first of four parts.")
    return int(match[1]) % int(match[2]), int(match[2])


def check_found(found: Found, options: IndexOptions) -> None:
    parse_shard(options.shard)
    if options.sync and found.problems:  # a drive that is not mounted looks like a folder whose files have all gone
        raise CoLMLMError(f"{found.problems[0]} --sync changes nothing while a path is missing or empty.")
    if options.sync and not found.folders:
        raise CoLMLMError("--sync removes what has gone from a folder. Name the folder, not its files.")
    if found.problems and not found.sources:
        raise CoLMLMError("\n".join(found.problems))


def _estimate(writer: Writer, run: Indexing, options: IndexOptions) -> dict[str, object]:
    with writer.store.reading() as db:
        query = "SELECT total(length(text)) FROM texts WHERE number IN (SELECT number FROM documents)"
        (text_bytes,) = db.execute(query).fetchone()
    facts = upkeep.count_keys(writer) + run.report.added_facts - run.outgoing_facts
    quantized = bool(options.quantize or options.quantizer or writer.manifest.quantizer)
    factory = options.index_factory or upkeep.factory_of(writer)
    factory = None if factory == "auto" else factory
    sizes = kinds.estimate(facts, int(text_bytes) + run.text_bytes, writer.manifest.dimension, factory, quantized)
    return {"facts": facts, **sizes}


def index_sources(
    base: KnowledgeBaseReader, encoder: KeyEncoder, found: Found, options: IndexOptions, progress: Progress | None
) -> Record:
    check_found(found, options)
    before, shard = spanning.recorded(base._store), parse_shard(options.shard)
    spans = before if options.spans is None else spanning.checked_name(options.spans)
    rules = Rules(spans, options.sync, options.dry_run, options.overwrite_edits, options.moved, shard)
    if options.index_factory not in (None, "auto"):
        kinds.new_index(options.index_factory, base.manifest.dimension)
    if base.read_only and (options.quantize or options.quantizer):
        raise CoLMLMError(
            "A read-only base cannot be quantized. Copy it with `colmlm kb merge`, and quantize the copy."
        )
    access: AbstractContextManager[Writer] = holding_still(base) if options.dry_run else writing(base)
    with access as writer:
        if not options.dry_run:
            if options.index_factory:
                upkeep.set_factory(writer, options.index_factory)
            if options.quantizer:
                upkeep.quantize(writer, like=as_base(options.quantizer))
                base._stamp()
        run = Indexing(writer, encoder, rules, progress)
        report = run.run(found)
        if spans != before and not options.dry_run:  # only now, since it may turn out to be no annotator
            spanning.record(writer.store, spans)
        if options.dry_run:
            report["estimate"] = _estimate(writer, run, options)
        elif options.quantize and not writer.manifest.quantizer and not report.problems:
            upkeep.quantize(writer)
        elif options.index_factory:
            upkeep.compact(writer)
        else:
            upkeep.settle(writer, report.added_facts)
    base._stamp()
    if spans != before and report.unchanged_documents:
        logger.warning("Unchanged documents keep the spans that they have. `colmlm kb rekey --respan` finds them anew.")
    if report.problems:
        raise SourcesRefused(report)
    return report


def _place(text: str, value: str) -> Fact:
    places = list(re.finditer(rf"(?<!\w){re.escape(value)}(?!\w)", text)) or list(re.finditer(re.escape(value), text))
    if len(places) != 1:
        raise CoLMLMError(
            f"The value {value!r} is in the sentence {len(places)} times. Word it so that it is there once."
        )
    return Fact(*places[0].span())


def add_note(
    base: KnowledgeBaseReader, encoder: KeyEncoder, text: str, title: str, values: Sequence[str], allow_forgotten: bool
) -> str:
    """Store a sentence as a document, and return its id."""
    text, values = check_text(text, "The sentence").strip(), [values] if isinstance(values, str) else values
    spans = [_place(text, check_value(value).strip()) for value in values]
    row = {"title": title, "text": text, "facts": [{"start": one.start, "end": one.end} for one in spans] or None}
    document = parse_document(row, "The sentence")
    (spanned,) = encoder.with_spans([document], spanning.recorded(base._store))
    note = replace(to_store(spanned, base.manifest.method), source_hash=bytes.fromhex(document.content_hash()))
    if not note.facts:
        raise CoLMLMError("No fact was found in the sentence. Say which words to look up with --value.")
    with writing(base) as writer:
        if not allow_forgotten and Memory(writer.private).hold_out(note) is not note:
            raise CoLMLMError("That was forgotten, and is held out. To store it after all, give --allow-forgotten.")
        note.id = NOTE + writer.private.hash("note", note.id)[:12]  # a plain hash would outlive an edit of the text
        with writer.store.reading() as db:
            note.number = find_document(db, note.id)
            same = db.execute(
                "SELECT 1 FROM documents WHERE number = ? AND source_hash = ?", (note.number, note.source_hash)
            )
            if same.fetchone():
                return note.id
        encoder.renew([note], writer.codec)
        writer.save_private()
        writer.change([note])
        compaction.seal(writer)
    return note.id
