"""Writing a new store from others, to stand alone or to be switched in for a base's own."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from colmlm_hf.knowledge import compaction, files
from colmlm_hf.knowledge.manifest import MANIFEST, NEXT_MANIFEST, SEGMENTS, Manifest
from colmlm_hf.knowledge.rows import StoredDocument, all_documents
from colmlm_hf.knowledge.schema import NOTHING, Inherited, create_store, inheritance
from colmlm_hf.knowledge.store import Store
from colmlm_hf.knowledge.writer import STAGING, Writer, write_gitignore

UNFINISHED = "unfinished.json"  # marks a draft: holds its job, and then its manifest too
Progress = Callable[[int, int], None]


def resume(folder: Path, job: Sequence[object] = ()) -> Writer | None:
    """The draft that the same job left in `folder`. Any other draft there is removed."""
    if not (folder / UNFINISHED).is_file() or (folder / MANIFEST).exists():
        return None
    draft = json.loads((folder / UNFINISHED).read_bytes())
    if job and draft["job"] == list(job) and "manifest" in draft:
        return Writer(Store(folder), Manifest(**draft["manifest"]))
    for path in sorted(folder.iterdir(), key=lambda path: path.name == UNFINISHED):
        files.remove(path)
    return None


def check_free(folder: Path) -> Path:
    """A folder that is new, empty, or holds only a draft that was never finished."""
    return (
        folder if (folder / UNFINISHED).is_file() and not (folder / MANIFEST).exists() else files.check_unused(folder)
    )


def reserve(folder: Path, job: Sequence[object] = ()) -> Path:
    """Mark an empty folder as a draft, which is no base until it is finished."""
    folder = folder.expanduser().absolute()
    resume(folder)
    files.check_unused(folder).mkdir(parents=True, exist_ok=True)
    files.write_whole(folder / UNFINISHED, json.dumps({"job": job}))
    return folder


def start(
    folder: Path, manifest: Manifest, probes: Iterable[tuple[str, bytes]], inherited: Inherited = NOTHING
) -> Writer:
    """An empty store in a reserved folder, which already holds the files that `manifest` names."""
    store = create_store(folder, manifest.id, probes, inherited)
    draft = json.loads((folder / UNFINISHED).read_bytes())
    files.write_whole(folder / UNFINISHED, json.dumps({**draft, "manifest": asdict(manifest)}))
    return Writer(store, manifest)


def start_like(source: Writer, folder: Path, manifest: Manifest, last_fact: int | None = None) -> Writer:
    """An empty store for the same model, in a reserved folder."""
    for name in (manifest.model_folder, manifest.quantizer):
        if name and not (folder / name).exists():
            files.copy(source.store.folder / name, folder / name)
    with source.store.reading() as db:
        probes, inherited = db.execute("SELECT * FROM probes").fetchall(), inheritance(db)
    if last_fact is not None:
        inherited = inherited._replace(last_document=0, last_fact=last_fact, last_key=0)
    return start(folder, manifest, probes, inherited)


def count_documents(store: Store) -> int:
    with store.reading() as db:
        return db.execute("SELECT count(*) FROM documents").fetchone()[0]


def copy_documents(
    source: Store,
    target: Writer,
    convert: Callable[[list[StoredDocument]], None] | None = None,
    progress: Progress | None = None,
    done: int = 0,
) -> None:
    """Copy all documents after the first `done`. `convert` may change their facts and keys on the way."""
    total = count_documents(source)
    for batch in all_documents(source, with_keys=True, skip=done):
        batch = [replace(document, number=None) for document in batch]
        done += len(batch)
        if convert:
            convert(batch)
        target.change(batch)
        if progress:
            progress(done, total)
    with source.reading() as db:
        target.change(folders=db.execute("SELECT * FROM folders"))


def finish(draft: Writer) -> None:
    """Make a draft a base of its own."""
    folder = draft.store.folder
    compaction.merge_all(draft)
    write_gitignore(folder)
    files.write_whole(folder / MANIFEST, draft.manifest.as_json())
    (folder / UNFINISHED).unlink()


def staging(writer: Writer) -> Path:
    """The place for a draft of the writer's store, cleared."""
    files.remove(writer.store.own / STAGING)
    return writer.store.own / STAGING


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A reserved folder, which is emptied again if the job fails."""
    existed, folder = folder.expanduser().exists(), reserve(folder)
    try:
        yield folder
    except BaseException:
        resume(folder)
        if not existed and not any(folder.iterdir()):
            folder.rmdir()
        raise


@contextmanager
def staged(writer: Writer, manifest: Manifest | None = None, folder: Path | None = None) -> Iterator[Writer]:
    """An empty store, which takes the place of the writer's own once it has been filled."""
    try:
        draft = start_like(writer, folder or reserve(staging(writer)), manifest or writer.manifest)
        yield draft
        switch(writer, draft)
    finally:
        staging(writer)


def switch(writer: Writer, draft: Writer) -> None:
    """Put a draft in the place of the writer's store. One SQLite transaction decides; the other files only wait."""
    folder, drafted = writer.store.folder, draft.store.folder
    compaction.merge_all(draft)
    (folder / SEGMENTS).mkdir(exist_ok=True)
    for path in (drafted / SEGMENTS).glob("*"):
        path.replace(folder / SEGMENTS / path.name)
    for name in (draft.manifest.model_folder, draft.manifest.quantizer):
        if name and name not in (writer.manifest.model_folder, writer.manifest.quantizer):
            files.copy(drafted / name, folder / name)
    files.flush(folder / SEGMENTS)
    files.write_whole(folder / NEXT_MANIFEST, draft.manifest.as_json())
    with draft.store.connection() as new, writer.store.connection() as old:
        old.execute("PRAGMA synchronous = EXTRA")
        new.backup(old)
    writer.manifest, writer.codec = draft.manifest, draft.codec
    writer.sweep()
    files.remove(drafted)
