"""Recognising an edited document under a new id: its file was renamed, or it is a changed row that has no id."""

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

from colmlm_hf.corpus.documents import Document
from colmlm_hf.indexing.carrying import carry
from colmlm_hf.indexing.forgetting.memory import Memory
from colmlm_hf.indexing.rewriting import changed_text
from colmlm_hf.indexing.survey import Arrival
from colmlm_hf.knowledge.rows import StoredDocument

_ALIKE, _LEAD = 0.6, 0.05  # the share of words in common that is needed, and the lead over the next best
_SAME = 2.0


def _likeness(old: StoredDocument, new: Document) -> float:
    alike = SequenceMatcher(None, old.text.split(), new.text.split()).quick_ratio()
    if alike < _ALIKE - _LEAD:
        return 0
    # A file's name may be its title. Under another title, only the edited places may differ.
    return alike * (old.title == new.title or changed_text(new.text, carry(old, new.text) or ()) == old.text)


def successors(
    orphans: Sequence[StoredDocument], arrivals: Iterable[Arrival], memory: Memory
) -> dict[str, StoredDocument]:
    """By the id of a new document, the orphan that it clearly is."""
    scores: list[dict[str, float]] = [{} for _ in orphans]
    for arrival in (one for one in arrivals if not one.stored):
        new = arrival.document
        for old, its in zip(orphans, scores, strict=True):
            same = memory.same_source(old.source_hash, arrival.source_hash)
            if score := _SAME if same else _likeness(old, new):
                its[new.id] = score
    pairs = []
    for old, its in zip(orphans, scores, strict=True):
        (best, name), (second, _) = sorted([(0.0, ""), (0.0, ""), *zip(its.values(), its, strict=True)])[:-3:-1]
        if best == _SAME or best >= max(_ALIKE, second + _LEAD):
            pairs.append((best, name, old))
    return {name: old for _, name, old in sorted(pairs, key=lambda pair: pair[0])}
