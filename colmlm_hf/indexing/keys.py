"""The keys of documents' facts."""

from collections.abc import Callable, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np

from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.encoding import Encoder, Passage
from colmlm_hf.corpus.outline import Outline
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.written_keys import written_keys
from colmlm_hf.knowledge.rows import StoredDocument, StoredFact
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.states import pool, projected, read_states


def passages_of(model: Any, tokenizer: Any, recipe: KeyRecipe, document: StoredDocument) -> list[Passage]:
    """What the model has to read for the keys that are missing: no other window, and nothing after the last key."""
    context = model.config.context_length
    window = min(recipe.window or context, context)
    encoder = Encoder(tokenizer, model.config.control_ids, window, recipe.late_weight > 0, recipe.blocks, recipe.marked)
    passages, missing = [], (fact.read is None for fact in document.facts)
    for passage in encoder.document(document.plain()):
        if any(wanted := list(islice(missing, len(passage.keys)))):
            if len(passage.ids) > context:
                raise CoLMLMError(
                    f"A span of document {document.id!r} does not fit the model's context of {context} tokens. "
                    "Shorten it."
                )
            passage.keys, passage.branches = (
                list(compress(passage.keys, wanted)),
                list(compress(passage.branches, wanted)),
            )
            needed = max([passage.keys[-1] + 1, *(branch.after for branch in passage.branches)])
            del passage.ids[needed:], passage.predicted[needed:]
            passages.append(passage)
    return passages


def missing_keys(
    model: Any,
    tokenizer: Any,
    recipe: KeyRecipe,
    documents: Sequence[StoredDocument],
    advance: Callable[[int], None] | None = None,
) -> list[tuple[np.ndarray, list[tuple[int, int]]]]:
    """For each document, the keys that it lacks [facts, dimension] and the characters that each was computed from.

    `advance` is told how many more keys are done.
    """
    if recipe.encoded:
        keys, reads = written_keys(model, documents, advance)
    else:
        keys, reads = _state_keys(model, tokenizer, recipe, documents, advance)
    return list(zip(np.split(keys, np.cumsum([len(one) for one in reads])[:-1]), reads, strict=False))


def _state_keys(
    model: Any,
    tokenizer: Any,
    recipe: KeyRecipe,
    documents: Sequence[StoredDocument],
    advance: Callable[[int], None] | None,
) -> tuple[np.ndarray, list[list[tuple[int, int]]]]:
    passages, subjects, surroundings, reads = [], [], [], []
    for document in documents:
        text, facts = document.text, [fact for fact in document.facts if fact.read is None]
        own = passages_of(model, tokenizer, recipe, document) if facts else []
        sentences, outline = Sentences(text), Outline(text)
        reads.append(list[tuple[int, int]]())
        for fact, window in zip(facts, (one.first_character for one in own for _ in one.keys), strict=True):
            first, last = sentences.around(fact.start, fact.end)
            reads[-1].append((min(window, first), last))
            subjects.append(" ".join([document.title, *outline.lines_above(fact.start, document.title)]))
            surroundings.append(f"{text[first : fact.start]} {text[fact.end : last]}")  # a question lacks its answer
        passages += own
    keys = np.zeros((0, recipe.dimension(model.config.text_config.hidden_size)), np.float32)
    if passages:
        states, late = (projected(model, recipe, part) for part in read_states(model, passages, advance))
        pooled = None
        if recipe.pooled_weight:
            places = {subject: place for place, subject in enumerate(dict.fromkeys(subjects))}
            pooled = pool(model, tokenizer, surroundings)
            pooled += pool(model, tokenizer, list(places))[[places[subject] for subject in subjects]]
        keys = recipe.vectors(states, late if recipe.late_weight else None, pooled).cpu().numpy()
    return keys, reads


def document_keys(model: Any, tokenizer: Any, recipe: KeyRecipe, documents: Sequence[Document]) -> list[np.ndarray]:
    """For each document, its facts' keys [facts, dimension]."""
    stored = [
        StoredDocument(
            one.id, one.title, one.text, facts=[StoredFact(fact.start, fact.end) for fact in one.facts or ()]
        )
        for one in documents
    ]
    return [keys for keys, _ in missing_keys(model, tokenizer, recipe, stored)]
