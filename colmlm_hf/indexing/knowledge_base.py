"""The public `KnowledgeBase`: the reader, with the methods that write or need a model on top."""

import logging
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any, Self

import numpy as np

from colmlm_hf.annotation.rules import with_spans
from colmlm_hf.corpus.documents import Document, check_value
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing import adding, editing
from colmlm_hf.knowledge import writes
from colmlm_hf.knowledge.manifest import ADAPTER, STORE, TOKENIZER
from colmlm_hf.knowledge.reader import KnowledgeBaseReader
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.store import select_facts, transaction

# Modules that need torch are imported where they are used, so that listing a base starts quickly.

logger = logging.getLogger(__name__)
_TO_WRITE = ("new", "changed")


def check_unused(folder: Path) -> Path:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise CoLMLMError(
            f"{folder} already exists and is not an empty folder. Choose another; "
            "an existing base is opened with KnowledgeBase.from_pretrained."
        )
    return folder


class KnowledgeBase(KnowledgeBaseReader):
    """Documents, their facts and the facts' keys, in one folder. A change is stored when its method returns."""

    _model: Any = None

    @classmethod
    def create(cls, folder: str | Path, model: Any, tokenizer: Any, key_recipe: str | None = None) -> Self:
        """Start an empty base for `model`. `key_recipe="paper"` takes the paper's keys in place of the model's own."""
        from colmlm_hf.indexing.creating import check_model, create_base

        folder = check_unused(Path(folder).expanduser())
        create_base(folder, check_model(model), tokenizer, key_recipe)
        return cls.from_pretrained(folder, model=model)

    @classmethod
    def from_pretrained(cls, source: str | Path, *, model: Any = None, **options: Any) -> Self:
        """Open a folder, or a Hub repository, which is read-only.

        Args:
            model: Makes the keys when the base is changed or searched; by default `load_model()`, on first need.
            allow_stale_keys: Accept a model that was trained further since it made the keys, and report the drift.
            revision, token, cache_dir, local_files_only: As for any download from the Hub.
        """
        base = super().from_pretrained(source, **options)
        base._model = model
        return base

    def load_model(self, device: str = "cpu", dtype: Any = "float32") -> tuple[Any, Any]:
        """The model that made this base, and its tokenizer. No remote code is run."""
        from colmlm_hf.indexing.creating import load_own_model

        self._model, tokenizer = load_own_model(self.folder, self.manifest, device=device, dtype=dtype)
        return self._model, tokenizer

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a complete copy, which can be changed even if this base cannot."""
        folder = check_unused(Path(folder).expanduser())
        for name in (TOKENIZER, ADAPTER):
            if (self.folder / name).is_dir():
                (folder / name).mkdir(parents=True)
                for path in (self.folder / name).iterdir():
                    shutil.copyfile(path, folder / name / path.name)
        with self._reading() as db, closing(sqlite3.connect(folder / STORE)) as copy:
            db.backup(copy)
        self.manifest.write(folder)

    def search(self, question: str, k: int = 5) -> list[Record]:
        """The `k` facts whose keys are nearest to the question, best first, each with its `score`. No threshold."""
        from colmlm_hf.modeling.key_space import recipe_of
        from colmlm_hf.modeling.states import question_queries

        if k < 1:
            raise CoLMLMError(f"k is {k}. Ask for at least one fact.")
        return self._search(question_queries(self._key_model(), self.tokenizer, recipe_of(self), [question]), k)[0]

    def add_documents(self, documents: Iterable[Any], progress: Callable[[int, int], None] | None = None) -> Record:
        """Index corpus rows; those with no `facts` get spans by rule. Every row is checked before any is stored.

        A document whose id is here already is skipped if it is unchanged, and replaced if not, unless facts of it were
        edited or deleted here: then the stored one is kept. `progress` is called with the facts done and their total.

        Returns `added_documents` (the `replaced_documents` among them), `added_facts`, `unchanged_documents`, and the
        ids of the `kept_documents`.
        """
        given = adding.distinct_documents(documents)
        hashes = {document.id: document.content_hash() for document in given}
        with self._writing() as db:
            statuses = {document.id: adding.status(db, document, hashes[document.id]) for document in given}
            for document in given:
                if statuses[document.id] == "unchanged":
                    writes.update_source(db, document)
        new = [with_spans(one) if one.facts is None else one for one in given if statuses[one.id] in _TO_WRITE]
        done, total = 0, sum(len(document.facts or ()) for document in new)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(done, total)

        advance(0)
        for chunk in adding.chunks(new):
            keys = self._keys(chunk, advance)
            with self._writing() as db:
                for document, its_keys in zip(chunk, keys, strict=True):
                    # Asked again, since another process may have written while the keys were computed.
                    statuses[document.id] = adding.status(db, document, hashes[document.id])
                    if statuses[document.id] in _TO_WRITE:
                        writes.put_document(db, document, hashes[document.id], its_keys)

        added = [document for document in new if statuses[document.id] in _TO_WRITE]
        kept = [document_id for document_id, status in statuses.items() if status == "kept"]
        if kept:
            logger.warning(f"Not replaced, because they were edited in the base: {kept}. Delete one to index it anew.")
        if bare := [document.id for document in added if not document.facts]:
            logger.warning(f"Nothing can be looked up in {len(bare)} of the documents, which have no span: {bare[:5]}.")
        return Record(
            added_documents=len(added),
            added_facts=sum(len(document.facts or ()) for document in added),
            replaced_documents=sum(status == "changed" for status in statuses.values()),
            unchanged_documents=len(given) - len(added) - len(kept),
            kept_documents=kept,
        )

    def edit(self, fact_id: int, value: str) -> Record:
        """Correct a fact, and return its citation. Its document is rewritten, and gets new keys."""
        fact_id = editing.as_fact_id(fact_id)
        self._rewrite({fact_id: check_value(value).strip()})
        with self._reading() as db:
            return next(select_facts(db, "WHERE id = ?", fact_id))

    def delete(self, fact_ids: int | Iterable[int] = (), *, document_id: str | None = None) -> int:
        """Delete facts, or a document with all of its facts, and return how many facts went.

        A deleted fact's span is cut out of its document, whose other facts get new keys. Other mentions of it stay.
        """
        listed = fact_ids if isinstance(fact_ids, Iterable) and not isinstance(fact_ids, str) else [fact_ids]
        values = dict.fromkeys(map(editing.as_fact_id, listed))
        if document_id is None:
            self._rewrite(values)
            return len(values)
        if values:
            raise CoLMLMError("Give fact ids or a document's id, not both.")
        with self._writing() as db:
            self._check_document(db, str(document_id))
            return writes.delete_document(db, str(document_id))

    def _rewrite(self, values: Mapping[int, str | None]) -> None:
        with self._writing() as db:
            ids = dict.fromkeys(editing.document_of(db, fact_id) for fact_id in values)
            changes = [editing.rewritten(db, document_id, values) for document_id in ids]
            # All keys come before the first write, which may lock readers out, this model's own check among them.
            keys = self._keys([document for document, _ in changes]) if changes else []
            for (document, identities), its_keys in zip(changes, keys, strict=True):
                writes.rewrite_document(db, document, identities, its_keys)

    def _writing(self) -> AbstractContextManager[sqlite3.Connection]:
        if self.read_only:
            raise CoLMLMError(
                "A base from the Hub is read-only. Copy it with `kb.save_pretrained(folder)`, and change the copy."
            )
        return transaction(self.folder / STORE, "write")

    def _key_model(self) -> Any:
        from colmlm_hf.indexing.creating import check_model
        from colmlm_hf.modeling.key_space import model_for

        return model_for(check_model(self.load_model()[0] if self._model is None else self._model), self)

    def _keys(self, documents: Sequence[Document], advance: Callable[[int], None] | None = None) -> list[np.ndarray]:
        from colmlm_hf.indexing.keys import document_keys
        from colmlm_hf.modeling.key_space import recipe_of

        return document_keys(self._key_model(), self.tokenizer, recipe_of(self), documents, advance)
