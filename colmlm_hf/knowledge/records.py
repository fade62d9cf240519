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


def lookup_record(found: list[Record], threshold: float, listed: bool = False) -> Record:
    """The lookup with these candidates, which it has only if they are to be `listed`.

    A miss keeps the score alone, so that it cannot be read as support.
    """
    best = found[0] if found else Record(score=-1.0, approximate=False)
    hit = bool(found) and best.score >= threshold
    citation = {name: best[name] if hit else None for name in CITATION_FIELDS}
    lookup = Record(hit=hit, score=best.score, approximate=best.approximate, position=0, **citation, used=False)
    return Record(lookup, candidates=found) if listed else lookup
