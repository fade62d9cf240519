"""Choosing the retrieval threshold on documents that the model was not trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from colmlm_hf.annotation.rules import with_spans
from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.keys import document_keys
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.states import question_queries
from colmlm_hf.training.subjects import subject_of


def threshold_for(unanswerable: np.ndarray, facts: int, abstention: float, base_size: int) -> float:
    """The score that the share `abstention` of unanswerable questions stays under, in a base of `base_size` facts.

    `unanswerable` are their best scores among `facts` facts. A base m times as large gives each question m such
    chances of a false hit, so it must stay under the threshold here with probability abstention ** (1 / m).
    """
    return float(np.quantile(unanswerable, abstention ** (facts / base_size)))


def calibrate(
    model: Any, tokenizer: Any, documents: Sequence[Document], abstention: float, base_size: int
) -> dict[str, float]:
    """Index `documents` as plain text, and ask their questions with and without their own subject in the base."""
    recipe = KeyRecipe(**model.config.key_recipe)
    indexed = [with_spans(document) for document in documents]
    asked = [(document, fact) for document in documents for fact in document.facts or ()]
    stored = [(document, fact) for document in indexed for fact in document.facts or ()]
    if not asked or len({subject_of(document) for document, _ in stored}) < 2:
        raise CoLMLMError("The held-out documents have too few facts to calibrate on. Raise held_out_documents.")
    keys = np.concatenate(document_keys(model, tokenizer, recipe, indexed))
    scores = question_queries(model, tokenizer, recipe, [fact.question or "" for _, fact in asked]) @ keys.T

    asked_subjects, stored_subjects = (np.array([subject_of(one) for one, _ in pairs]) for pairs in (asked, stored))
    unanswerable = np.where(asked_subjects[:, None] == stored_subjects, -1, scores).max(1)
    threshold = round(threshold_for(unanswerable, len(stored), abstention, base_size), 3)

    values = [document.text[fact.start : fact.end].casefold() for document, fact in stored]
    answers = [(document.text[fact.start : fact.end], fact.answer) for document, fact in asked]
    right = np.array(
        [
            any(answer and answer.casefold() in values[best] for answer in accepted)
            for accepted, best in zip(answers, scores.argmax(1), strict=True)
        ]
    )
    return {
        "threshold": threshold,
        "questions": len(asked),
        "facts": len(stored),
        "right_without_threshold": float(right.mean()),
        "right": float((right & (scores.max(1) >= threshold)).mean()),
        "abstention": float((unanswerable < threshold).mean()),
    }
