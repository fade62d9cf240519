"""The keys of documents' facts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.encoding import Encoder, Passage
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.states import pool, read_states


def passages_of(model: Any, tokenizer: Any, recipe: KeyRecipe, documents: Sequence[Document]) -> list[Passage]:
    """What the model has to read for the documents' keys: no window without a fact, and nothing after the last key."""
    context = model.config.context_length
    encoder = Encoder(
        tokenizer, model.config.control_ids, min(recipe.window or context, context), recipe.late_weight > 0
    )
    passages = []
    for document in documents:
        for passage in encoder.document(document) if document.facts else ():
            if passage.keys:
                if len(passage.ids) > context:
                    raise CoLMLMError(
                        f"A span of document {document.id!r} does not fit the model's context of {context} tokens. "
                        "Shorten it."
                    )
                needed = max([passage.keys[-1] + 1, *(branch.after for branch in passage.branches)])
                del passage.ids[needed:], passage.predicted[needed:]
                passages.append(passage)
    return passages


def _surroundings(document: Document) -> list[str]:
    """Each fact's sentence without its span, since a question does not contain its own answer."""
    sentences, text = Sentences(document.text), document.text
    bounds = [(fact, *sentences.around(fact.start, fact.end)) for fact in document.facts or ()]
    return [f"{text[first : fact.start]} {text[fact.end : last]}" for fact, first, last in bounds]


def document_keys(
    model: Any,
    tokenizer: Any,
    recipe: KeyRecipe,
    documents: Sequence[Document],
    advance: Callable[[int], None] | None = None,
) -> list[np.ndarray]:
    """For each document, its facts' keys [facts, dimension]. `advance` is told how many more keys are done."""
    counts = [len(document.facts or ()) for document in documents]
    if not any(counts):
        return [np.zeros((0, recipe.dimension(model.config.text_config.hidden_size)), np.float32) for _ in documents]
    states, late = read_states(model, passages_of(model, tokenizer, recipe, documents), advance)
    pooled = None
    if recipe.pooled_weight:
        titles = pool(model, tokenizer, [document.title for document in documents])
        sentences = pool(model, tokenizer, [text for document in documents for text in _surroundings(document)])
        pooled = sentences + titles[np.repeat(np.arange(len(documents)), counts)]
    keys = recipe.vectors(states, late if recipe.late_weight else None, pooled).cpu().numpy()
    return np.split(keys, np.cumsum(counts)[:-1])
