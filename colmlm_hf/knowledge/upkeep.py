"""Whole-base jobs that need no model: compacting, quantizing and merging."""

import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.checksums import checksum
from colmlm_hf.knowledge import compaction, copying, files, kinds
from colmlm_hf.knowledge.building import trained_index
from colmlm_hf.knowledge.codec import Codec
from colmlm_hf.knowledge.manifest import STORE, Manifest
from colmlm_hf.knowledge.private import Private
from colmlm_hf.knowledge.reader import KnowledgeBaseReader
from colmlm_hf.knowledge.rows import StoredDocument, digest
from colmlm_hf.knowledge.store import state
from colmlm_hf.knowledge.writer import Writer, holding_still

logger = logging.getLogger(__name__)
_SMALL_FILE = 1 << 24


def count_keys(writer: Writer) -> int:
    with writer.store.reading() as db:
        return db.execute("SELECT count(*) FROM keys").fetchone()[0]


def set_factory(writer: Writer, factory: str) -> None:
    """The kind for all later segments that are large enough to train it; "auto" lets the size decide again."""
    if factory != "auto":
        kinds.new_index(factory, writer.manifest.dimension)
    with writer.store.writing() as db:
        db.execute("UPDATE main.state SET index_factory = nullif(?, 'auto')", (factory,))


def factory_of(writer: Writer) -> str | None:
    with writer.store.reading() as db:
        return state(db, "index_factory")


def _zeroed_share(writer: Writer) -> float:
    with writer.store.reading() as db:
        return 0 if writer.store.layer else state(db, "zeroed_bytes") / (writer.store.own / STORE).stat().st_size


def compact(writer: Writer, progress: copying.Progress | None = None) -> None:
    """One segment with no dead keys, and a store without the zeros that erasures leave, if they are many."""
    if shortage := kinds.too_few(factory_of(writer), count_keys(writer), writer.manifest.dimension):
        logger.warning(f"{shortage} Until there are more, the kind follows the size.")
    if _zeroed_share(writer) > 0.1:
        with copying.staged(writer) as draft:
            copying.copy_documents(writer.store, draft, progress=progress)
    else:
        compaction.merge_all(writer)
    writer.sweep(strict=True)


def settle(writer: Writer, added: int) -> None:
    """After indexing: as much tidying as the work done pays for."""
    large = (writer.store.own / STORE).stat().st_size > _SMALL_FILE
    parts = compaction.ranges(writer)
    keys = sum(part.live for part in parts)
    scattered = sum(part.live > 0 for part in parts) > 1 and added > keys / 4
    if (large and _zeroed_share(writer) > 0.5) or scattered:
        compact(writer)
    else:
        compaction.drop_dead(writer, share=0.25)


def _recode(old: Codec, new: Codec, documents: list[StoredDocument]) -> None:
    facts = [fact for document in documents for fact in document.facts]
    blobs = iter(new.encode(old.decode([blob for fact in facts for blob in fact.keys or ()])))
    for fact in facts:
        fact.keys = [next(blobs) for _ in fact.keys or ()]


def quantize(writer: Writer, like: KnowledgeBaseReader | None = None, progress: copying.Progress | None = None) -> None:
    """Replace the exact keys by the codes of a quantizer: that of `like`, else one trained on these keys."""
    manifest, store = writer.manifest, writer.store
    if store.layer:
        raise CoLMLMError(
            "A read-only base cannot be quantized. Copy it with `colmlm kb merge`, and quantize the copy."
        )
    if like and (not like.manifest.quantizer or _space(like.manifest) != _space(manifest)):
        raise CoLMLMError(f"{like.folder} is not a quantized base of this model. Make one with `index --quantize`.")
    if manifest.quantizer:
        if like and like.manifest.quantizer != manifest.quantizer:
            raise CoLMLMError(f"{store.folder} has another quantizer already. Index into a new base.")
        return
    if like:
        quantizer = like._codec.quantizer
    else:
        keys, factory = count_keys(writer), factory_of(writer)
        if shortage := kinds.too_few(factory or "SQ8", keys, manifest.dimension):
            raise CoLMLMError(f"{shortage} Index more documents, or choose a smaller kind.")
        kind = factory or kinds.quantized_kind(keys, manifest.dimension)
        if "HNSW" in kind.rpartition(",")[2] or kind.startswith("HNSW"):
            raise CoLMLMError(f"A {kind} index has no codes to store. Quantize with an IVF or SQ kind.")
        quantizer = trained_index(store, writer.codec, kind, 0, 2**62, keys)
    # Named by its contents, so that bases which share a quantizer can tell.
    folder = copying.reserve(copying.staging(writer))
    files.write_index(quantizer, folder / "quantizer")
    name = like.manifest.quantizer if like else f"quantizer-{checksum(folder / 'quantizer')[:16]}.faiss"
    (folder / "quantizer").rename(folder / str(name))
    with copying.staged(writer, replace(manifest, id=uuid.uuid4().hex, quantizer=name), folder) as draft:
        set_factory(draft, "auto")
        copying.copy_documents(store, draft, lambda batch: _recode(writer.codec, draft.codec, batch), progress)


def _space(manifest: Manifest) -> tuple[object, ...]:
    return manifest.method, manifest.dimension, manifest.key_recipe, manifest.key_space


def merge(
    bases: Sequence[KnowledgeBaseReader],
    folder: Path,
    factory: str | None = None,
    private: Private | None = None,
    sieve: Callable[[list[StoredDocument]], None] | None = None,
    progress: copying.Progress | None = None,
) -> None:
    """Write one base with the documents of all. The first one's facts keep their ids."""
    for base in bases:
        base._need_documents("copied or merged")
    for base in bases[1:]:
        if _space(base.manifest) != _space(bases[0].manifest):
            raise CoLMLMError(f"{base.folder} and {bases[0].folder} were made by different models. Rekey one of them.")
    if len({base._store.own.resolve() for base in bases}) < len(bases):
        raise CoLMLMError("A base is named twice. Name each once.")
    coded = {base.manifest.quantizer: base for base in bases if base.manifest.quantizer}
    if len(coded) > 1:
        raise CoLMLMError("The bases have different quantizers. Index them with one, through --quantizer.")
    with ExitStack() as stack:
        sources = [stack.enter_context(holding_still(base)) for base in bases]
        model = sources[bases.index(next(iter(coded.values()), bases[0]))]
        with sources[0].store.reading() as db:
            last_fact = state(db, "last_fact")
        folder = stack.enter_context(copying.drafting(folder))
        draft = copying.start_like(model, folder, replace(model.manifest, id=uuid.uuid4().hex), last_fact)
        if factory:
            set_factory(draft, factory)
        total, done = sum(copying.count_documents(source.store) for source in sources), 0

        def convert(documents: list[StoredDocument]) -> None:
            nonlocal done
            done += len(documents)
            if sieve:
                sieve(documents)
            with draft.store.reading() as db:
                for document in documents:
                    if db.execute("SELECT 1 FROM documents WHERE id_hash = ?", (digest(document.id),)).fetchone():
                        raise CoLMLMError(f"Two of the bases have the document {document.id!r}. Delete it from one.")
            if source.manifest.quantizer != draft.manifest.quantizer:
                _recode(source.codec, draft.codec, documents)
            for fact in (fact for document in documents for fact in document.facts if source is not sources[0]):
                fact.id = None
            if progress:
                progress(done, total)

        for source in sources:
            copying.copy_documents(source.store, draft, convert)
        if private:
            private.write(folder)
        if shortage := kinds.too_few(factory, count_keys(draft), draft.manifest.dimension):
            logger.warning(f"{shortage} Until there are more, the kind follows the size.")
        copying.finish(draft)
