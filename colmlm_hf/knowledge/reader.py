"""The reading half of a knowledge base, which is all that a model's remote code has."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from colmlm_hf.corpus.surroundings import Surroundings
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import download, explain_failure, is_hub_id
from colmlm_hf.knowledge.codec import Codec
from colmlm_hf.knowledge.downloaded import FETCHED, check_download
from colmlm_hf.knowledge.imported import ImportedIndex
from colmlm_hf.knowledge.layers import PIN, Pin, default_layer, in_hub_cache, is_writable
from colmlm_hf.knowledge.manifest import ADAPTER, MANIFEST, NEXT_MANIFEST, TOKENIZER, Manifest
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import citations, find_document, surroundings
from colmlm_hf.knowledge.search import Snapshot, score
from colmlm_hf.knowledge.segments import segment_rows
from colmlm_hf.knowledge.store import Store, state

logger = logging.getLogger(__name__)
_HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "revision", "token"}
_FACTS_AT_ONCE = 4096


class KnowledgeBaseReader:
    """Every read sees all changes that were complete when it began, whichever process made them."""

    def __init__(
        self,
        folder: str | Path,
        allow_stale_keys: bool = False,
        layer: Path | None = None,
        repo_id: str | None = None,
        nprobe: int | None = None,
    ) -> None:
        self.folder, self.allow_stale_keys, self._repo_id = Path(folder).absolute(), allow_stale_keys, repo_id
        self._nprobe = nprobe
        self._snapshot: Snapshot | None = None
        cached = in_hub_cache(self.folder)
        self.manifest = check_download(self.folder, repo_id or folder) if cached else Manifest.read(Path(folder))
        if layer and self.manifest.imported and is_writable(self.folder):
            raise CoLMLMError(f"{folder} is a layer already, over an imported index. Leave `layer` out.")
        self.read_only = cached or layer is not None or not is_writable(self.folder)
        self._access = "ro&immutable=1" if cached else "ro" if self.read_only else "rw"
        layer = layer or default_layer(repo_id or str(self.folder.resolve()))
        self.layer = layer if self.read_only else None  # where changes go; it is made with the first
        if not self.read_only and (layer / PIN).exists():
            logger.warning(f"{folder} is writable now, so its changes in the layer {layer} do not apply. See --layer.")
        layout = self.manifest.imported
        self._imported = ImportedIndex(self.folder, layout, self._access) if layout else None
        with self._reading():
            pass

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        *,
        allow_stale_keys: bool = False,
        layer: str | Path | None = None,
        nprobe: int | None = None,
        **hub_options: Any,
    ) -> Self:
        """Open a folder, a Hub repository, or a layer over either. See `KnowledgeBase.from_pretrained`."""
        if unknown := sorted(hub_options.keys() - _HUB_OPTIONS):
            raise CoLMLMError(f"Opening a knowledge base has no option {unknown}. Check the spelling.")
        if nprobe is not None and nprobe < 1:
            raise CoLMLMError(f"nprobe is {nprobe}. Probe at least one list.")
        if pin := Pin.read(Path(source).expanduser()):
            if layer is not None:
                raise CoLMLMError(f"{source} is a layer already. Leave `layer` out.")
            source, layer = pin.source, source
        layer = None if layer is None else Path(layer).expanduser().absolute()
        repo_id = str(source) if is_hub_id(source) else None
        if repo_id:
            place = layer or default_layer(repo_id)
            if (pin := Pin.read(place)) and pin.source == repo_id and not hub_options.get("revision"):
                hub_options["revision"] = pin.revision
                logger.warning(f"{repo_id} stays at commit {pin.revision}, under the changes in its layer {place}.")
            try:
                source = download("knowledge base", repo_id, MANIFEST, allow_patterns=list(FETCHED), **hub_options)
            except CoLMLMError as error:
                if pin and pin.revision == hub_options.get("revision"):
                    remedy = (
                        f"If that commit has been squashed, move the layer {place} away; its changes are then lost."
                    )
                    raise CoLMLMError(f"{error} {remedy}") from error
                raise
        elif hub_options.get("revision"):
            raise CoLMLMError(f"{source} is a local folder, which has no revisions. Leave `revision` out.")
        return cls(Path(source).expanduser(), allow_stale_keys, layer, repo_id, nprobe)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.folder)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # The third part changes with the contents, or `datasets.map` would serve cached answers after an edit.
        arguments = self.folder, self.allow_stale_keys, self.layer, self._repo_id, self._nprobe
        return type(self), arguments, {"_pickled_at": self._stamp()}

    @property
    def _store(self) -> Store:
        return Store(self.folder, self._access, self.layer if self.layer and (self.layer / PIN).exists() else None)

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        store = self._store
        with store.reading() as db:
            pin = store.layer and Pin.read(store.layer)
            if pin and (pin.stamp,) != db.execute("SELECT contents FROM base.state").fetchone():
                raise CoLMLMError(
                    f"The layer {store.layer} holds changes to another base, or to another state of this one. "
                    "Open the base as it was, or start a new layer with --layer."
                )
            if (base_id := state(db, "base_id")) != self.manifest.id:
                self._follow(base_id)
            yield db

    def _follow(self, base_id: str) -> None:
        """Take up the manifest of a store that has been switched in, as by `rekey`."""
        for name in (NEXT_MANIFEST, MANIFEST):
            try:
                manifest = Manifest.read(self.folder, name)
            except CoLMLMError:
                if name == MANIFEST:
                    raise
                continue
            if manifest.id == base_id:
                self.manifest, self._snapshot = manifest, None
                for cached in ("tokenizer", "_codec"):
                    self.__dict__.pop(cached, None)
                return
        raise CoLMLMError(f"The files in {self.folder} belong to two different bases. Restore them from one copy.")

    def _stamp(self) -> str:
        with self._reading() as db:
            return state(db, "stamp")

    @property
    def _adapter(self) -> Path:
        return self.folder / self.manifest.model_folder / ADAPTER

    @cached_property
    def _codec(self) -> Codec:
        return Codec.of(self.folder, self.manifest)

    @cached_property
    def tokenizer(self) -> Any:
        """The base's copy of its model's tokenizer."""
        from transformers import AutoTokenizer

        folder = self.folder / self.manifest.model_folder / TOKENIZER
        with explain_failure("tokenizer", folder):
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def __len__(self) -> int:
        with self._reading() as db:
            return db.execute("SELECT count(*) FROM facts").fetchone()[0] + len(self._imported or ())

    def info(self) -> Record:
        with self._reading() as db:
            documents, facts, edited, keyed = db.execute(
                "SELECT (SELECT count(*) FROM documents), count(*), total(edited), count(read_end) FROM facts"
            ).fetchone()
            segments = [f"{row.kind} of {row.keys} keys" for row in segment_rows(db, self._store)]
        return Record(
            documents=documents,
            facts=facts + len(self._imported or ()),
            edited_facts=int(edited) + (0 if self._imported is None else self._imported.count_edited()),
            facts_without_keys=facts - keyed,
            model=str(self._adapter) if self._adapter.is_dir() else self.manifest.model,
            method=self.manifest.method,
            key_recipe=self.manifest.key_recipe["name"],
            key_space=self.manifest.key_space,
            dimension=self.manifest.dimension,
            segments=segments,
            quantized=self.manifest.quantizer is not None,
            format_version=self.manifest.format_version,
            read_only=self.read_only,
            layer=self._store.layer and str(self.layer),
            imported=self.manifest.imported and self.manifest.imported["index"],
        )

    def list_facts(self, document_id: str | None = None, limit: int | None = None) -> list[Record]:
        """The citations of all facts, or of one document's, in the order in which they were added."""
        return list(self._facts(document_id, limit))

    def _facts(self, document_id: str | None, limit: int | None) -> Iterator[Record]:
        if self._imported is None:
            return self._own_facts(document_id, limit)
        if document_id is not None:
            theirs = self._imported.entries_of(str(document_id))
            return islice(
                self._imported.facts(str(document_id)) if theirs else self._own_facts(document_id, None), limit
            )
        return islice(chain(self._imported.facts(None), self._own_facts(None, None)), limit)

    def _own_facts(self, document_id: str | None, limit: int | None) -> Iterator[Record]:
        last, left = 0, float("inf") if limit is None else limit
        while left > 0:
            with self._reading() as db:
                within = "" if document_id is None else f"AND document = {self._document(db, document_id)}"
                query = f"SELECT id FROM facts WHERE id > ? {within} ORDER BY id LIMIT ?"
                facts = list(citations(db, [fact for (fact,) in db.execute(query, (last, min(left, _FACTS_AT_ONCE)))]))
            if not facts:
                return
            yield from facts
            last, left = facts[-1].fact_id, left - len(facts)

    def _document(self, db: sqlite3.Connection, document_id: str) -> int:
        if (number := find_document(db, str(document_id))) is None:
            raise CoLMLMError(f"There is no document {document_id!r} in {self.folder}. `colmlm kb list` shows the ids.")
        return number

    def _check_not_empty(self) -> None:
        """A base whose facts have all been erased is in use, and every lookup in it is a miss."""
        with self._reading() as db:
            if not state(db, "last_fact"):
                raise CoLMLMError(
                    f"The knowledge base at {self.folder} is empty. Add documents with `colmlm index` or "
                    "`add_documents`."
                )

    def _need_documents(self, job: str) -> None:
        if self._imported is not None:
            raise CoLMLMError(
                f"An imported index has values but no documents, so it cannot be {job}. "
                "`kb search` finds its facts, and `kb delete` and `kb edit` change them."
            )

    def _probes(self) -> tuple[list[str], np.ndarray]:
        with self._reading() as db:
            rows = db.execute("SELECT text, vector FROM probes").fetchall()
        return [text for text, _ in rows], Codec(self.manifest.dimension).decode([blob for _, blob in rows])

    def _search(self, queries: np.ndarray, k: int) -> list[list[Record]]:
        """For each query [queries, dimension], the citations of its best `k` facts with their `score`."""
        if not np.isfinite(queries).all():
            raise CoLMLMError("The model made a query that is not finite. Load it in float32.")
        if queries.shape[1] != self.manifest.dimension:
            raise CoLMLMError(f"The base at {self.folder} was made by another model. Use its own.")
        found = self._search_own(queries, k)
        if self._imported is not None:
            for own, query in zip(found, queries, strict=True):
                own[:] = sorted(own + self._imported.search(query, k, self._nprobe), key=lambda one: -one.score)[:k]
        return found

    def _search_own(self, queries: np.ndarray, k: int) -> list[list[Record]]:
        # The last snapshot is tried first, and is usually still current. FAISS runs outside the transaction, so that no
        # writer waits for it. `fresh` means that the snapshot was taken after this search began.
        key_space, depth, snapshot, fresh = self.manifest.key_space, k, self._snapshot, False
        while True:
            candidates = snapshot.candidates(queries, depth, self._nprobe) if snapshot and snapshot.is_whole() else None
            with self._reading() as db:
                if self.manifest.key_space != key_space:
                    raise CoLMLMError(f"The base at {self.folder} has just been rekeyed. Use its new model.")
                current = snapshot is not None and snapshot.stamp == state(db, "stamp")
                if candidates is not None and (current or fresh):
                    scored = [score(db, self._codec, *pair) for pair in zip(queries, candidates, strict=True)]
                    found = [facts for facts in scored if facts is not None]
                    if len(found) == len(scored):  # else an edit came between, and has replaced some keys
                        if all(
                            len(facts) >= k or len(keys) < depth for facts, keys in zip(found, candidates, strict=True)
                        ):
                            return [self._cite(db, facts, k) for facts in found]
                        depth *= 2  # some facts have several keys
                        continue
                    if current:
                        raise CoLMLMError(
                            f"The index of {self.folder} does not match its facts. Run `colmlm kb verify`."
                        )
                snapshot = self._snapshot = Snapshot(db, self._store, self._codec, snapshot)
                fresh = True

    def _surroundings(self, facts: list[Record]) -> tuple[list[Record], list[Surroundings], np.ndarray]:
        """Those of the facts that are still there, the text around each, and their keys."""
        with self._reading() as db:
            found = surroundings(db, [fact.fact_id for fact in facts])
        kept = [fact for fact in facts if fact.fact_id in found and found[fact.fact_id][0].value == fact.value]
        keys = self._codec.decode([found[fact.fact_id][1] for fact in kept])
        return kept, [found[fact.fact_id][0] for fact in kept], keys

    def _cite(self, db: sqlite3.Connection, scores: dict[int, float], k: int) -> list[Record]:
        approximate = self.manifest.quantizer is not None
        facts = citations(db, list(scores)[:k])
        return [Record(fact, score=scores[fact.fact_id], approximate=approximate) for fact in facts]


@lru_cache(maxsize=4)
def _open_once(source: str | Path, identity: Any) -> KnowledgeBaseReader:
    return KnowledgeBaseReader.from_pretrained(source)


def as_base(source: Any) -> KnowledgeBaseReader:
    """A base as it is; a folder or Hub id opened once, not once a call."""
    if is_hub_id(source):
        return _open_once(source, Pin.read(default_layer(source)))
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        return _open_once(folder.resolve(), Pin.read(folder) or (Manifest.read(folder).id, is_writable(folder)))
    if not hasattr(source, "manifest"):  # not isinstance: remote code and the package each have their own class
        raise CoLMLMError(
            f"knowledge_base is a {type(source).__name__}. Give a KnowledgeBase, its folder or its Hub id."
        )
    return source


def is_base(folder: str | Path) -> bool:
    return any((Path(folder).expanduser() / name).exists() for name in (MANIFEST, PIN))
