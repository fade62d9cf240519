"""Which base a visitor of the page works on."""

import shutil
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.indexing.readers import read_documents
from colmlm_hf.knowledge.copying import Progress
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import find_document

MOST_CHARACTERS = 200_000  # that one of several visitors may add at once, since all of them share the processor


class Visitors:
    """With `separate`, each has a layer of their own over `base`, for as long as their page is open."""

    def __init__(self, base: KnowledgeBase, model: Any, separate: bool) -> None:
        if separate and (base._store.layer or base.manifest.imported):
            raise CoLMLMError(
                "Each visitor gets a layer, and this base is one already. Merge it with `colmlm kb merge`."
            )
        self.base, self.separate, self._model = base, separate, model
        self._scratch = tempfile.TemporaryDirectory(prefix="colmlm-visitors-")
        self._own: dict[str, KnowledgeBase] = {}
        self._turn = threading.Lock()

    def base_of(self, visitor: str) -> KnowledgeBase:
        if not self.separate:
            return self.base
        with self._turn:
            if visitor not in self._own:
                layer = Path(tempfile.mkdtemp(dir=self._scratch.name))  # not named by the visitor, who picks that name
                own = KnowledgeBase(self.base.folder, layer=layer, repo_id=self.base._repo_id, nprobe=self.base._nprobe)
                own._model, own.__dict__["_span_finder"] = self._model, self.base._span_finder
                own.__dict__["tokenizer"] = self.base.tokenizer
                self._own[visitor] = own
            return self._own[visitor]

    def leave(self, visitor: str) -> None:
        with self._turn:
            if (own := self._own.pop(visitor, None)) is not None and own.layer:
                shutil.rmtree(own.layer, ignore_errors=True)

    def add_files(self, visitor: str, paths: list[Path], progress: Progress | None = None) -> Record:
        """Index uploads under their own names. The folders that they were saved in appear nowhere."""
        documents = []
        for path in paths:
            try:
                found = read_documents([path])
            except CoLMLMError as error:
                raise CoLMLMError(str(error).replace(f"{path.parent.as_posix()}/", "")) from None
            for document in found:
                name = path.name if document.id == path.as_posix() else document.id
                documents.append(replace(document, id=name, metadata={**document.metadata, "source": path.name}))
        if self.separate and (size := sum(len(document.text) for document in documents)) > MOST_CHARACTERS:
            raise CoLMLMError(
                f"That is {size:,} characters, and this page takes {MOST_CHARACTERS:,} at once. Add less."
            )
        base = self.base_of(visitor)
        with base._reading() as db:
            if taken := [one.id for one in documents if find_document(db, one.id) is not None]:
                raise CoLMLMError(f"The base has a document {taken[0]!r} already, which would be lost. Rename yours.")
        return base.add_documents(documents, progress)
