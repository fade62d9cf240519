"""Deciding which segments to build again, and switching to the new ones."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from colmlm_hf.knowledge.building import build_segment
from colmlm_hf.knowledge.segments import SegmentRow, segment_rows
from colmlm_hf.knowledge.store import state
from colmlm_hf.knowledge.writer import Writer

TAIL_KEYS = 2048  # every process holds the tail in memory, and reads it again after a change


class Range(NamedTuple):
    """The key ids of one of the writer's own segments, or of the tail."""

    first: int
    last: int
    live: int
    segment: SegmentRow | None

    @property
    def dead(self) -> int:
        return self.segment.keys - self.live if self.segment else 0


def ranges(writer: Writer) -> list[Range]:
    """The tail is the last."""
    with writer.store.reading() as db:
        rows, found = segment_rows(db, writer.store), []
        for row in rows:
            if row.folder.parent == writer.store.own:
                bounds = row.first_key, row.last_key
                # Under a layer a key stays in `dead_keys`, also when no segment has it any more.
                table = "keys" if writer.store.layer else "dead_keys"
                (count,) = db.execute(f"SELECT count(*) FROM {table} WHERE id BETWEEN ? AND ?", bounds).fetchone()
                found.append(Range(*bounds, count if writer.store.layer else row.keys - count, row))
        first = rows[-1].last_key + 1 if rows else 1
        (live,) = db.execute("SELECT count(*) FROM keys WHERE id >= ?", (first,)).fetchone()
        return [*found, Range(first, state(db, "last_key"), live, None)]


def rebuild(writer: Writer, parts: Sequence[Range]) -> None:
    """Put one new segment in the place of adjoining ranges. Readers use the old files until the switch."""
    bounds = parts[0].first, parts[-1].last
    with writer.store.reading() as db:
        factory = state(db, "index_factory")
        (live,) = db.execute("SELECT count(*) FROM keys WHERE id BETWEEN ? AND ?", bounds).fetchone()
    try:
        row = build_segment(writer.store, writer.codec, *bounds, live, factory) if live else None
        with writer.store.writing() as db:
            db.execute("DELETE FROM main.segments WHERE last_key BETWEEN ? AND ?", bounds)
            if row:
                db.execute("INSERT INTO main.segments VALUES (?, ?, ?, ?, ?, ?)", (*row[:5], json.dumps(row.files)))
            if not writer.store.layer:
                db.execute("DELETE FROM dead_keys WHERE id BETWEEN ? AND ?", bounds)
    finally:
        writer.sweep()


def seal(writer: Writer) -> None:
    """Turn a full tail into a segment, together with those before it that are no larger, so that there are few."""
    parts = ranges(writer)
    first = len(parts) - 1
    if parts[first].live >= TAIL_KEYS:
        while first and parts[first - 1].live <= sum(part.live for part in parts[first:]):
            first -= 1
        rebuild(writer, parts[first:])


def drop_dead(writer: Writer, share: float = 0) -> None:
    """Build again each segment in which more than this share of the keys is dead."""
    for part in ranges(writer):
        if part.segment and part.dead > share * part.segment.keys:
            rebuild(writer, [part])


def merge_all(writer: Writer) -> None:
    """One segment, of the kind that suits what is left."""
    rebuild(writer, ranges(writer))
