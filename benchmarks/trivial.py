"""A knowledge base with no model, for measuring and testing the store alone. All else is the real code."""

import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from colmlm_hf import KnowledgeBase
from colmlm_hf.corpus.documents import Document
from colmlm_hf.indexing.encoder import KeyEncoder
from colmlm_hf.knowledge import copying
from colmlm_hf.knowledge.manifest import TOKENIZER, Manifest
from colmlm_hf.knowledge.rows import StoredDocument


def marked(document_id: str, text: str, title: str = "") -> dict[str, Any]:
    """A corpus row from text with its spans in [brackets]."""
    plain, facts = "", []
    for number, part in enumerate(text.replace("]", "[").split("[")):
        if number % 2:
            facts.append({"start": len(plain), "end": len(plain) + len(part)})
        plain += part
    return {"id": document_id, "title": title, "text": plain, "facts": facts}


class TrivialBase(KnowledgeBase):
    """A fact's key is made from its value alone, so `search(value)` finds it with a score of 1."""

    @classmethod
    def start(cls, folder: Path, dimension: int = 32) -> Self:
        folder = copying.reserve(folder)
        (folder / "model-00000000" / TOKENIZER).mkdir(parents=True)
        (folder / "model-00000000" / TOKENIZER / "none").touch()
        fields = "colmlm", dimension, {"name": "paper"}, "trivial", None, None, False, "model-00000000"
        copying.finish(copying.start(folder, Manifest(uuid.uuid4().hex, *fields), ()))
        return cls.from_pretrained(folder)

    def vectors(self, values: Sequence[str]) -> np.ndarray:
        size = self.manifest.dimension
        keys = np.array([np.random.default_rng(zlib.crc32(value.encode())).normal(size=size) for value in values], "f")
        return keys / np.linalg.norm(keys, axis=1, keepdims=True) if len(keys) else np.zeros((0, size), "f")

    def _encoder(self, with_model: bool = True) -> KeyEncoder:
        return _Encoder(self, object) if with_model else KeyEncoder(self, None)


class _Encoder(KeyEncoder):
    base: TrivialBase

    def keys(self, documents: Sequence[StoredDocument], advance: Any = None) -> list[Any]:
        # Like a model's, each key counts as computed from all the text up to its span's end.
        waiting = [(one.text, [fact for fact in one.facts if fact.read is None]) for one in documents]
        keys = self.base.vectors([text[fact.start : fact.end] for text, facts in waiting for fact in facts])
        parts = np.split(keys, np.cumsum([len(facts) for _, facts in waiting])[:-1])
        return [(part, [(0, fact.end) for fact in facts]) for part, (_, facts) in zip(parts, waiting, strict=False)]

    def with_spans(self, documents: Sequence[Document], spans: str) -> list[Document]:
        return super().with_spans(documents, "rules")

    def queries(self, questions: Sequence[str]) -> np.ndarray:
        return self.base.vectors(questions)

    def threshold(self) -> float:
        return 0.99

    def recall(self, prompts: Sequence[str]) -> list[str]:
        return []
