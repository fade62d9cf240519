"""What finds the spans of a base's documents. A base keeps the last choice, so that its documents are treated alike."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from colmlm_hf.annotation.gaps import fill_gaps
from colmlm_hf.annotation.mending import mend
from colmlm_hf.annotation.questions import QuestionGenerator
from colmlm_hf.annotation.rules import RULES, with_rules, with_spans
from colmlm_hf.annotation.spans import SpanAnnotator
from colmlm_hf.corpus.documents import Document, Fact
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge.store import Store, state

DEFAULT = "starter"
# A fact with no span cannot be looked up, and a needless span costs little. Chosen on held-out training documents.
_STARTER_LEAN = 1.5


def checked_name(spans: str | Path) -> str:
    """A name that means the same from any folder."""
    if not isinstance(spans, str | Path):
        raise CoLMLMError('spans takes "starter", "rules", or the folder or Hub id of a span annotator.')
    return RULES if spans == RULES else SpanAnnotator(spans).model


def recorded(store: Store) -> str:
    with store.reading() as db:
        return state(db, "spans") or DEFAULT


def record(store: Store, name: str) -> None:
    with store.writing() as db:
        db.execute("UPDATE main.state SET spans = ?", (name,))


class SpanFinder:
    """Keeps the annotator that it last used."""

    def __init__(self) -> None:
        self._annotators: dict[tuple[str, str, str], SpanAnnotator] = {}
        self._generator: QuestionGenerator | None = None

    def with_questions(self, documents: list[Document], get_model: Any) -> list[Document]:
        """By the starter's generator, for the facts that have none."""
        if all(fact.question for document in documents for fact in document.facts or ()):
            return documents
        model = get_model()
        self._generator = self._generator or QuestionGenerator(device=str(model.device), dtype=str(model.dtype))
        return self._generator._fill(documents)

    def __call__(self, name: str, documents: Sequence[Document], get_model: Any, gaps: bool = False) -> list[Document]:
        """An annotator runs where the model does.

        With `gaps`, the starter mends its spans, and makes more of the phrases that are left. That suits keys which
        are read from plain text, where a span does not change how the words after it are read.
        """
        if name == RULES:
            return [with_spans(document) for document in documents]
        model = get_model()
        key = name, str(model.device), str(model.dtype)
        try:
            if key not in self._annotators:
                self._annotators = {key: SpanAnnotator(name, device=key[1], dtype=key[2])}
            found = self._annotators[key]._find(documents, lean=_STARTER_LEAN if name == "starter" else 0)
        except CoLMLMError as error:
            raise CoLMLMError(f"{error} `colmlm index --spans rules` needs no annotator.") from error
        if name == "starter":  # the rules know addresses and codes, which the tagger's corpus lacks
            found = [with_rules(document, spans) for document, spans in zip(documents, found, strict=True)]
            if gaps:
                found = [
                    fill_gaps(one.text, mend(one.text, spans)) for one, spans in zip(documents, found, strict=True)
                ]
        return [
            replace(document, facts=tuple(Fact(*span) for span in spans))
            for document, spans in zip(documents, found, strict=True)
        ]
