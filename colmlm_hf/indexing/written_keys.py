"""The keys of Asker and Rel-LMLM: each fact's question, or its subject and relation, through the text encoder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.knowledge.rows import StoredDocument
from colmlm_hf.modeling.text_encoder import TextEncoder


def written_keys(
    model: Any, documents: Sequence[StoredDocument], advance: Callable[[int], None] | None
) -> tuple[np.ndarray, list[list[tuple[int, int]]]]:
    """A fact with no query has the title and the rest of its sentence in place of one."""
    texts, reads = [], list[list[tuple[int, int]]]()
    for document in documents:
        text, sentences = document.text, Sentences(document.text)
        reads.append([])
        for fact in (fact for fact in document.facts if fact.read is None):
            first, last = sentences.around(fact.start, fact.end)
            texts.append(fact.query or f"{document.title} {text[first : fact.start]} {text[fact.end : last]}")
            reads[-1].append((first, last))
    keys = TextEncoder.of(model.config, model.device)(texts).numpy()
    if advance:
        advance(len(keys))
    return keys, reads
