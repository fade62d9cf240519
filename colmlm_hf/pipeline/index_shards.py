"""Indexing on Ray. Workers find spans and keys, each for one shard, and the shards are merged into the base.

The merge is an ordinary run of indexing that reads its spans and keys from the shards. So fact ids, edits, what was
forgotten and every option come out as they do on one machine.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from colmlm_hf.corpus.documents import Document
from colmlm_hf.indexing import spanning
from colmlm_hf.indexing.encoder import Advance, KeyEncoder, Keys
from colmlm_hf.indexing.forgetting.memory import Memory
from colmlm_hf.indexing.jobs import IndexOptions, SourcesRefused, index_sources
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.indexing.readers import Found, Source
from colmlm_hf.indexing.survey import Survey, shard_of
from colmlm_hf.knowledge.private import Private
from colmlm_hf.knowledge.reader import is_base
from colmlm_hf.knowledge.records import Record
from colmlm_hf.knowledge.rows import StoredDocument, digest, find_document, read_document
from colmlm_hf.pipeline.cluster import Cluster, Progress


@dataclass(frozen=True)
class Access:
    """How a worker gets at the job. Both functions can be pickled."""

    find: Callable[[], Found]
    open: Callable[[], KnowledgeBase]


def _new_in(survey: Survey, source: Source) -> Iterator[Document]:
    return (arrival.document for arrival in survey.arrivals(source) if not arrival.unchanged)


def _work(access: Access, folder: Path, spans: str, shard: tuple[int, int], progress: Progress) -> None:
    base, found, own = access.open(), access.find(), folder / str(shard[0])
    model = base._key_model()
    if not is_base(own):
        KnowledgeBase.create(own, model, base.tokenizer, base.manifest.key_recipe["name"])
    survey = Survey(
        base._store, Memory(Private.read(base._store.own, base.folder)), base.manifest.method, shard, moved=True
    )
    new = Found([replace(source, documents=partial(_new_in, survey, source)) for source in found.sources])
    part = KnowledgeBase.from_pretrained(own, model=model)
    with suppress(SourcesRefused):  # the merge meets the same faults, and reports them
        index_sources(part, part._encoder(), new, IndexOptions(moved=True, shard=shard, spans=spans), progress)


class _FromShards(KeyEncoder):
    """The model is left with the few documents that an edit or an erasure makes differ from their source."""

    def __init__(self, base: KnowledgeBase, shards: list[KnowledgeBase]) -> None:
        super().__init__(base, base._key_model)
        self.shards = shards

    def _stored(self, document: Any, with_keys: bool) -> StoredDocument | None:
        with self.shards[shard_of(digest(document.id), len(self.shards))]._reading() as db:
            number = find_document(db, document.id)
            stored = None if number is None else read_document(db, number, with_keys)
        return stored if stored and (stored.title, stored.text) == (document.title, document.text) else None

    def with_spans(self, documents: Sequence[Document], spans: str) -> list[Document]:
        def filled(document: Document) -> Document:
            stored = self._stored(document, False) if document.facts is None else None
            return replace(document, facts=stored.plain().facts) if stored else document

        return super().with_spans([*map(filled, documents)], spans)

    def keys(self, documents: Sequence[StoredDocument], advance: Advance | None = None) -> list[Keys]:
        def known(document: StoredDocument) -> Keys | None:
            stored = self._stored(document, True)
            if not stored or stored.plain().facts != document.plain().facts:
                return None
            wanted = [theirs for ours, theirs in zip(document.facts, stored.facts, strict=True) if ours.read is None]
            blobs = [blob for fact in wanted for blob in fact.keys or ()]
            return self.shards[0]._codec.decode(blobs), [fact.read for fact in wanted if fact.read]

        found = [*map(known, documents)]
        missing = [document for document, keys in zip(documents, found, strict=True) if keys is None]
        computed = iter(super().keys(missing) if missing else ())
        return [keys or next(computed) for keys in found]


def _scratch(base: KnowledgeBase) -> Path:
    return base._store.own.with_name(f".{base._store.own.name}.shards")


def index_shards(
    base: KnowledgeBase, access: Access, options: IndexOptions, cluster: Cluster, progress: Progress
) -> list[KnowledgeBase]:
    """Shards of the documents that `base` lacks. Those of an interrupted run with the same settings are carried on."""
    spans = spanning.checked_name(spanning.recorded(base._store) if options.spans is None else options.spans)
    settings = [base.manifest.key_space, base.manifest.key_recipe, spans, cluster.workers]
    folder = _scratch(base) / hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    cluster.run(partial(_work, access, folder, spans), folder, progress)
    return [KnowledgeBase.from_pretrained(folder / str(index)) for index in range(cluster.workers)]


def merge_shards(
    base: KnowledgeBase, shards: list[KnowledgeBase], found: Found, options: IndexOptions, progress: Progress
) -> Record:
    try:
        report = index_sources(base, _FromShards(base, shards), found, options, progress)
    except SourcesRefused:
        shutil.rmtree(_scratch(base))
        raise
    shutil.rmtree(_scratch(base))
    return report
