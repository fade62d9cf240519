"""The reading half of a knowledge base, which is all that a model's remote code has."""

import os
import sqlite3
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from colmlm_hf.corpus.documents import check_text
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import download, explain_failure, is_hub_id
from colmlm_hf.knowledge.manifest import ADAPTER, MANIFEST, STORE, TOKENIZER, Manifest
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.search import ExactSearch
from colmlm_hf.knowledge.store import as_vectors, select_facts, transaction


class KnowledgeBaseReader:
    """Every read sees all changes that were complete when it began, whichever process made them."""

    def __init__(self, folder: str | Path, allow_stale_keys: bool = False) -> None:
        self.manifest = Manifest.read(Path(folder))
        self.folder = Path(folder).absolute()
        self.allow_stale_keys = allow_stale_keys
        # One write to a file of the Hub cache would spoil it for every later download.
        self.read_only = any(
            parent.name == "snapshots" and (parent.parent / "blobs").is_dir()
            for parent in self.folder.resolve().parents
        )
        self._searches: dict[int, ExactSearch] = {}

    @classmethod
    def from_pretrained(cls, source: str | Path, *, allow_stale_keys: bool = False, **hub_options: Any) -> Self:
        """Open a folder, or a Hub repository, which is read-only.

        `allow_stale_keys` accepts a model that was trained further since it made the keys. The other options
        (`revision`, `token`, `cache_dir`, `local_files_only`) go to `huggingface_hub.snapshot_download`.
        """
        if unknown := sorted(
            hub_options.keys() - {"cache_dir", "force_download", "local_files_only", "revision", "token"}
        ):
            raise CoLMLMError(f"Opening a knowledge base has no option {unknown}. Check the spelling.")
        if is_hub_id(source):
            source = download("knowledge base", str(source), **hub_options)
        elif hub_options.get("revision"):
            raise CoLMLMError(f"{source} is a local folder, which has no revisions. Leave `revision` out.")
        return cls(Path(source).expanduser(), allow_stale_keys)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.folder)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # The third part changes with the contents, or `datasets.map` would serve cached answers after an edit.
        with self._reading() as db:
            contents = db.execute("SELECT (SELECT max(id) FROM keys), removed_keys FROM counters").fetchone()
        return type(self), (self.folder, self.allow_stale_keys), {"_pickled_at": (self.manifest.id, contents)}

    def _reading(self) -> AbstractContextManager[sqlite3.Connection]:
        return transaction(self.folder / STORE, "immutable" if self.read_only else "read")

    @cached_property
    def tokenizer(self) -> Any:
        """The base's copy of its model's tokenizer."""
        from transformers import AutoTokenizer

        with explain_failure("tokenizer", self.folder / TOKENIZER):
            return AutoTokenizer.from_pretrained(self.folder / TOKENIZER, trust_remote_code=False)

    def __len__(self) -> int:
        with self._reading() as db:
            return db.execute("SELECT count(*) FROM facts").fetchone()[0]

    def info(self) -> Record:
        with self._reading() as db:
            documents, facts, edited = db.execute(
                "SELECT (SELECT count(*) FROM documents), count(*), count(nullif(edited, 0)) FROM facts"
            ).fetchone()
        adapter = self.folder / ADAPTER
        return Record(
            documents=documents,
            facts=facts,
            edited_facts=edited,
            model=str(adapter) if adapter.is_dir() else self.manifest.model,
            method=self.manifest.method,
            key_recipe=self.manifest.key_recipe["name"],
            key_space=self.manifest.key_space,
            dimension=self.manifest.dimension,
            format_version=self.manifest.format_version,
            read_only=self.read_only,
        )

    def list_facts(self, document_id: str | None = None, limit: int | None = None) -> list[Record]:
        """The citations of all facts, or of one document's, in the order in which they were added."""
        count = -1 if limit is None else limit
        with self._reading() as db:
            if document_id is None:
                return list(select_facts(db, "ORDER BY id LIMIT ?", count))
            self._check_document(db, str(document_id))
            return list(select_facts(db, "WHERE document_id = ? ORDER BY id LIMIT ?", str(document_id), count))

    def _check_document(self, db: sqlite3.Connection, document_id: str) -> None:
        if not db.execute("SELECT 1 FROM documents WHERE id = ?", (check_text(document_id, "An id"),)).fetchone():
            raise CoLMLMError(f"There is no document {document_id!r} in {self.folder}. `colmlm kb list` shows the ids.")

    def _check_not_empty(self) -> None:
        with self._reading() as db:
            if not db.execute("SELECT 1 FROM keys LIMIT 1").fetchone():
                raise self._empty()

    def _empty(self) -> CoLMLMError:
        return CoLMLMError(
            f"The knowledge base at {self.folder} is empty. Add documents with `colmlm index` or `add_documents`."
        )

    def _probes(self) -> tuple[list[str], np.ndarray]:
        with self._reading() as db:
            rows = db.execute("SELECT text, vector FROM probes").fetchall()
        return [text for text, _ in rows], as_vectors([blob for _, blob in rows], self.manifest.dimension)

    def _search(self, queries: np.ndarray, k: int) -> list[list[Record]]:
        """For each query [queries, dimension], the citations of its best `k` facts with their `score`."""
        if not np.isfinite(queries).all():
            raise CoLMLMError("The model made a query that is not finite. Load it in float32.")
        # One index per process: a forked child cannot use its parent's lock or GPU.
        search = self._searches.setdefault(os.getpid(), ExactSearch(self.manifest.dimension))
        with self._reading() as db:
            found = search.search(db, queries, k)
            if not all(found):
                raise self._empty()
            return [
                [
                    Record(fact, score=score)
                    for fact_id, score in facts.items()
                    for fact in select_facts(db, "WHERE id = ?", fact_id)
                ]
                for facts in found
            ]


@lru_cache(maxsize=4)
def _open_once(source: str | Path, base_id: str | None) -> KnowledgeBaseReader:
    return KnowledgeBaseReader.from_pretrained(source)


def as_base(source: Any) -> KnowledgeBaseReader:
    """A base as it is; a folder or Hub id opened once, not once a call."""
    if is_hub_id(source):
        return _open_once(source, None)
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        return _open_once(folder.resolve(), Manifest.read(folder).id)
    if not hasattr(source, "manifest"):  # not isinstance: remote code and the package each have their own class
        raise CoLMLMError(
            f"knowledge_base is a {type(source).__name__}. Give a KnowledgeBase, its folder or its Hub id."
        )
    return source


def is_base(folder: str | Path) -> bool:
    return (Path(folder).expanduser() / MANIFEST).exists()
