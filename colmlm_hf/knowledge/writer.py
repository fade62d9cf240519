"""The one writer of a base: its lock, its transactions, and clearing away what an interrupted one left."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import filelock

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.knowledge import writes
from colmlm_hf.knowledge.codec import Codec
from colmlm_hf.knowledge.files import check_unused, remove, write_whole
from colmlm_hf.knowledge.layers import PIN, Pin
from colmlm_hf.knowledge.manifest import MANIFEST, NEXT_MANIFEST, SEGMENTS, Manifest
from colmlm_hf.knowledge.private import PRIVATE, Private
from colmlm_hf.knowledge.reader import KnowledgeBaseReader
from colmlm_hf.knowledge.rows import StoredDocument
from colmlm_hf.knowledge.schema import create_store, inheritance
from colmlm_hf.knowledge.segments import segment_rows
from colmlm_hf.knowledge.store import FULL_DISK, Store, state

logger = logging.getLogger(__name__)
LOCK, STAGING = "write.lock", "staging"
WAIT_SECONDS = 30
_NETWORK = ("nfs", "cifs", "smb", "afp", "lustre", "gpfs", "beegfs", "ceph", "9p", "davfs", "webdav", "fuse.")


def write_gitignore(folder: Path) -> None:
    """Git and the Hub both leave these out of an upload of the folder."""
    write_whole(folder / ".gitignore", f"{PRIVATE}*\n{LOCK}*\n{STAGING}/\n")


def network_file_system(folder: Path) -> str | None:
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return mount.fstype if mount and (mount.fstype.startswith(_NETWORK) or "remote" in mount.opts.split(",")) else None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock: filelock.BaseFileLock = filelock.FileLock(folder / LOCK)
    remedy = "Try again when it has finished."
    if kind := network_file_system(folder):
        # The system's locks may not reach other machines there, but creating a file is still exclusive.
        lock = filelock.SoftFileLock(folder / f"{LOCK}.held")
        remedy += f" If it was killed, delete {lock.lock_file}."
        logger.warning(f"{folder} is on a network file system ({kind}). Let no other machine read it during a change.")
    try:
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            logger.warning(f"Waiting for another writer of {folder}.")
            lock.acquire(timeout=WAIT_SECONDS)
    except filelock.Timeout:
        raise CoLMLMError(f"Another process is changing the base at {folder}. {remedy}") from None
    try:
        yield
    except OSError as error:
        place = error.filename or folder
        raise CoLMLMError(f"Cannot write {place}: {error.strerror}. Check its permissions. {FULL_DISK}") from error
    finally:
        lock.release()


class Writer:
    """Whoever makes one holds the store's lock."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest

    @cached_property
    def codec(self) -> Codec:
        return Codec.of(self.store.folder, self.manifest)

    @cached_property
    def private(self) -> Private:
        return Private.read(self.store.own, self.store.folder)

    def save_private(self) -> None:
        if "private" in self.__dict__:
            self.private.write(self.store.own)

    def change(
        self,
        put: Iterable[StoredDocument] = (),
        removed: Iterable[int] = (),
        folders: Iterable[tuple[bytes, bytes]] = (),
    ) -> int:
        """One transaction. Returns how many facts the `removed` documents had."""
        self._erase(self.store.own / STAGING)  # an unfinished rekey holds a copy of the old text
        with self.store.writing() as db:
            facts = sum(writes.remove_document(db, number) for number in removed)
            for document in put:
                writes.put_document(db, document)
            db.execute("UPDATE main.state SET contents = hex(randomblob(16))")
            db.executemany("INSERT OR IGNORE INTO main.folders VALUES (?, ?)", folders)
        return facts

    def sweep(self, strict: bool = False) -> None:
        """Remove the files that the store does not name. Unless `strict`, one that is in use stays for next time."""
        folder = self.store.own
        with self.store.reading() as db:
            named = {name for row in segment_rows(db, self.store) for name in row.files}
            current = state(db, "base_id")
        if (folder / NEXT_MANIFEST).exists() and Manifest.read(folder, NEXT_MANIFEST).id == current:
            (folder / NEXT_MANIFEST).replace(folder / MANIFEST)
        named |= {self.manifest.model_folder, self.manifest.quantizer or ""}
        ours = (NEXT_MANIFEST, f"{SEGMENTS}/*", f"model-{'[0-9a-f]' * 8}", "quantizer-*.faiss")
        for _ in range(1 + strict):  # NFS renames a deleted file that is still open, and that one cannot be deleted
            for path in [path for pattern in ours for path in folder.glob(pattern) if path.name not in named]:
                try:
                    self._erase(path)
                except CoLMLMError:
                    if strict:
                        raise

    @staticmethod
    def _erase(path: Path) -> None:
        try:
            remove(path)
        except OSError as error:
            raise CoLMLMError(
                f"The old bytes in {path} could not be removed: {error.strerror}. "
                "Close the programs that use the base, and run `colmlm kb compact`."
            ) from error


def _start_layer(base: KnowledgeBaseReader, layer: Path) -> None:
    with base._reading() as db:
        stamp, inherited = state(db, "contents"), inheritance(db)
    create_store(layer, base.manifest.id, (), inherited)
    write_gitignore(layer)
    pin = Pin(base._repo_id or str(base.folder.resolve()), base._repo_id and base.folder.name, stamp)
    write_whole(layer / PIN, json.dumps(asdict(pin), indent=2) + "\n")


@contextmanager
def writing(base: KnowledgeBaseReader) -> Iterator[Writer]:
    if base.layer and not (base.layer / LOCK).exists() and not (base.layer / PIN).exists():
        check_unused(base.layer).mkdir(parents=True, exist_ok=True)
    with locked(base.layer or base.folder):
        if base.layer and not (base.layer / PIN).exists():
            if (base.layer / MANIFEST).exists():
                raise CoLMLMError(f"{base.layer} is a knowledge base. Give the layer a folder of its own.")
            _start_layer(base, base.layer)
        base._stamp()
        writer = Writer(base._store, base.manifest)
        writer.sweep()
        yield writer


@contextmanager
def holding_still(base: KnowledgeBaseReader) -> Iterator[Writer]:
    """As `writing`, for a job that only reads: it makes no layer, and leaves a read-only base alone."""
    if base.read_only and not base._store.layer:
        yield Writer(base._store, base.manifest)
    else:
        with writing(base) as writer:
            yield writer
