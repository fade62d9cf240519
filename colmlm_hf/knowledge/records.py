"""Results as plain dictionaries, ready for JSON, whose fields also read as attributes."""

from typing import Any

# What a fact is and where it comes from. `start` and `end` are characters in the document's text. `edited` means that
# the value is a correction and not what the source said; `sentence_edited`, that something in `sentence` is.
CITATION_FIELDS = (
    "fact_id",
    "value",
    "document_id",
    "title",
    "sentence",
    "start",
    "end",
    "metadata",
    "edited",
    "sentence_edited",
)


class Record(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def lookup_record(best: Record, threshold: float) -> Record:
    """The lookup whose best candidate is `best`. A miss keeps the score alone, so that it cannot be read as support."""
    hit = best.score >= threshold
    citation = {name: best[name] if hit else None for name in CITATION_FIELDS}
    return Record(hit=hit, score=best.score, position=0, **citation, used=False)
