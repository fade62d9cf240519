"""All that a base asks of its model. The model, and torch with it, is loaded on first need."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from colmlm_hf.annotation.rules import RULES
from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.spanning import SpanFinder
from colmlm_hf.knowledge.codec import Codec
from colmlm_hf.knowledge.reader import KnowledgeBaseReader
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import StoredDocument

logger = logging.getLogger(__name__)
Advance = Callable[[int], None]
Keys = tuple[np.ndarray, list[tuple[int, int]]]  # [facts, dimension], and the characters that each was computed from
_RECALLED_TOKENS = 12


class KeyEncoder:
    """With no `get_model`, changes leave facts without keys."""

    def __init__(
        self, base: KnowledgeBaseReader, get_model: Callable[[], Any] | None, finder: SpanFinder | None = None
    ) -> None:
        self.base, self._get_model, self._finder = base, get_model, finder or SpanFinder()

    def _parts(self) -> tuple[Any, Any, Any]:
        if self._get_model is None:
            raise CoLMLMError("That needs the model. Leave out --no-rekey, or rekey=False.")
        from colmlm_hf.indexing.creating import check_model
        from colmlm_hf.modeling.key_space import model_for, recipe_of

        return model_for(check_model(self._get_model()), self.base), self.base.tokenizer, recipe_of(self.base)

    def with_spans(self, documents: Sequence[Document], spans: str) -> list[Document]:
        """`spans` names what finds them, for the documents that have none given. Asker's also get their questions."""
        bare = [document for document in documents if document.facts is None]
        gaps = not self.base.manifest.key_recipe.get("blocks", True)
        found = iter(self._finder(spans, bare, lambda: self._parts()[0], gaps) if bare else ())
        spanned = [next(found) if document.facts is None else document for document in documents]
        if self.base.manifest.method == "asker" and spans != RULES:
            return self._finder.with_questions(spanned, lambda: self._parts()[0])
        return spanned

    def keys(self, documents: Sequence[StoredDocument], advance: Advance | None = None) -> list[Keys]:
        """For each document, the keys of its facts that have none."""
        from colmlm_hf.indexing.keys import missing_keys

        return missing_keys(*self._parts(), documents, advance)

    def queries(self, questions: Sequence[str]) -> np.ndarray:
        from colmlm_hf.modeling.states import question_queries

        return question_queries(*self._parts(), questions)

    def search(self, question: str, k: int) -> list[Record]:
        """The best facts, scored as for `ask`."""
        queries = self.queries([question])
        if not self.base.manifest.key_recipe.get("reranked"):
            return self.base._search(queries, k)[0]
        from colmlm_hf.modeling.ranker import best_facts

        return best_facts(self._parts()[0], self.base, queries, [question], k, are_questions=True)[0]

    def threshold(self) -> float:
        from colmlm_hf.modeling.key_space import default_threshold

        return default_threshold(self._parts()[0], self.base)

    def recall(self, prompts: Sequence[str]) -> list[str]:
        """How the model goes on from its weights alone."""
        from colmlm_hf.generation.completion import complete

        model, tokenizer, _ = self._parts()
        options = {"lookup": "off", "max_new_tokens": _RECALLED_TOKENS, "do_sample": False}
        return [result.text for result in complete(model, tokenizer, prompts, len(prompts), **options)]

    def renew(
        self, documents: Sequence[StoredDocument], codec: Codec, required: bool = True, advance: Advance | None = None
    ) -> None:
        """Give a key to each fact that has none. An erasure does not require it, and goes ahead with no model."""
        waiting = [[fact for fact in document.facts if fact.read is None] for document in documents]
        if not any(waiting):
            return
        try:
            if self._get_model is None and not required:
                raise CoLMLMError("The model was left out.")
            found = self.keys(documents, advance)
        except CoLMLMError as error:
            if required:
                raise
            count = sum(map(len, waiting))
            logger.warning(f"{error} {count} facts near the erased text cannot be found until `colmlm kb rekey`.")
            return
        blobs = iter(codec.encode(np.concatenate([keys for keys, _ in found])))
        for facts, (_, reads) in zip(waiting, found, strict=True):
            for fact, read in zip(facts, reads, strict=True):
                fact.read, fact.keys = read, [next(blobs)]
