"""Finding damage in a base, and building again what is derived."""

from collections.abc import Iterator

import numpy as np

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.checksums import checksum
from colmlm_hf.knowledge import compaction
from colmlm_hf.knowledge.manifest import TOKENIZER
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import StoredDocument, StoredFact, digest, read_document
from colmlm_hf.knowledge.segments import SegmentRow, segment_rows
from colmlm_hf.knowledge.writer import Writer

_AT_ONCE = 256
_COPY = "Restore the base from a copy, or index its documents into a new one."
_STRAYS = {
    "facts of no document": "SELECT count(*) FROM facts WHERE document NOT IN (SELECT number FROM documents)",
    "keys of no fact": "SELECT count(*) FROM keys WHERE NOT EXISTS (SELECT 1 FROM facts WHERE id = keys.fact)",
}


def _is_sound(row: SegmentRow) -> bool:
    return all(
        (row.folder / name).is_file() and checksum(row.folder / name) == sha for name, (_, sha) in row.files.items()
    )


def _has_sound_keys(writer: Writer, fact: StoredFact) -> bool:
    try:
        lengths = np.linalg.norm(writer.codec.decode(fact.keys or ()), axis=1)
    except CoLMLMError:
        return False
    limit = 0.01 if writer.manifest.quantizer is None else 20
    return bool(fact.keys) == bool(fact.read) and bool(np.all((abs(lengths - 1) < limit) & (lengths > 0)))


def _documents(writer: Writer, damage: list[str]) -> Iterator[StoredDocument]:
    with writer.store.reading() as db:
        rows = db.execute("SELECT number, id_hash FROM documents").fetchall()
    for first in range(0, len(rows), _AT_ONCE):
        batch = []
        with writer.store.reading() as db:
            for number, id_hash in rows[first : first + _AT_ONCE]:
                try:
                    document = read_document(db, number, with_keys=True)
                except CoLMLMError:
                    (label,) = db.execute(
                        "SELECT CAST(label AS BLOB) FROM texts WHERE number = ?", (number,)
                    ).fetchone() or (b"",)
                    damage.append(
                        f"The document {label[:80].decode(errors='replace')} cannot be read. Restore the base from a "
                        "copy, or run `kb delete --document ID` and index its source with --overwrite-edits."
                    )
                    continue
                if digest(document.id) != id_hash or any(fact.end > len(document.text) for fact in document.facts):
                    damage.append(f"The document {document.id!r} does not match its facts. {_COPY}")
                batch.append(document)
        yield from batch


def verify(writer: Writer, repair: bool) -> Record:
    """`repaired` says what was wrong and is right again, and `damage` what still is wrong."""
    store, manifest = writer.store, writer.manifest
    repaired: list[str] = []
    with store.reading() as db:
        damage = [f"{line} {_COPY}" for (line,) in db.execute("PRAGMA integrity_check(5)") if line != "ok"]
        if not damage:
            counts = {what: db.execute(query).fetchone()[0] for what, query in _STRAYS.items()}
            damage += [f"The store has {count} {what}. {_COPY}" for what, count in counts.items() if count]
        rows = segment_rows(db, store)
    quantizer = manifest.quantizer and store.folder / manifest.quantizer
    if quantizer and not (quantizer.is_file() and checksum(quantizer)[:16] in quantizer.name):
        damage.append(f"{quantizer} is missing or damaged. {_COPY}")
    if damage:
        return Record(ok=False, repaired=repaired, damage=damage)
    if not any((tokenizer := store.folder / manifest.model_folder / TOKENIZER).glob("*")):
        damage.append(f"{tokenizer} is missing. Run `colmlm kb rekey --model MODEL`.")

    for document in _documents(writer, damage):
        unsound = {fact.id for fact in document.facts if not _has_sound_keys(writer, fact)}
        if unsound:
            for fact in document.facts:
                fact.read, fact.keys = (None, []) if fact.id in unsound else (fact.read, None)
            if repair:
                writer.change([document])
            (repaired if repair else damage).append(f"{len(unsound)} keys of {document.id!r} were damaged.")

    parts = {part.segment.name: part for part in compaction.ranges(writer) if part.segment}
    for row in rows:
        with store.reading() as db:
            query = "SELECT count(*) FROM keys WHERE id BETWEEN ? AND ?"
            (live,) = db.execute(query, (row.first_key, row.last_key)).fetchone()
        part = parts.get(row.name)
        if not _is_sound(row) or (part and part.live != live):
            if repair and part:
                compaction.rebuild(writer, [part])
                repaired.append(f"The segment {row.name} was damaged.")
            else:
                damage.append(f"The segment {row.name} is damaged. Download the base again, or verify a writable copy.")
    return Record(ok=not damage, repaired=repaired, damage=damage)
