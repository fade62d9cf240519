"""Building one segment from the store's keys, in bounded memory."""

import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.checksums import checksum
from colmlm_hf.knowledge import kinds
from colmlm_hf.knowledge.backend import load_faiss
from colmlm_hf.knowledge.codec import Codec
from colmlm_hf.knowledge.files import flush, write_index
from colmlm_hf.knowledge.manifest import SEGMENTS
from colmlm_hf.knowledge.segments import EXACT, SegmentRow
from colmlm_hf.knowledge.store import FULL_DISK, Store

_KEYS_AT_ONCE = 8192
_PRIME = 1_000_003


def key_batches(store: Store, first: int, last: int, share: float = 1) -> Iterator[tuple[np.ndarray, list[bytes]]]:
    """The ids and bytes of the live keys from `first` to `last`, or of a share that is scattered among them."""
    chosen = f"AND id % {_PRIME} * 618041 % {_PRIME} < {share * _PRIME}" if share < 1 else ""
    query = f"SELECT id, vector FROM live_keys WHERE id BETWEEN ? AND ? {chosen} ORDER BY id LIMIT {_KEYS_AT_ONCE}"
    while True:
        with store.reading() as db:
            rows = db.execute(query, (first, last)).fetchall()
        if not rows:
            return
        first = rows[-1][0] + 1
        yield np.array([key for key, _ in rows], np.int64), [blob for _, blob in rows]


def trained_index(store: Store, codec: Codec, kind: str, first: int, last: int, keys: int) -> Any:
    index = kinds.new_index(kind, codec.dimension)
    if not index.is_trained:
        batches = key_batches(store, first, last, kinds.sample_size(kind, codec.dimension) / keys)
        index.train(np.concatenate([codec.decode(blobs) for _, blobs in batches]))
    return index


def build_segment(store: Store, codec: Codec, first: int, last: int, keys: int, factory: str | None) -> SegmentRow:
    """Write the files for the `keys` live keys from `first` to `last`. They count once their row is stored."""
    faiss, folder, name = load_faiss(), store.own / SEGMENTS, uuid.uuid4().hex[:16]
    folder.mkdir(exist_ok=True)
    lists = faiss.try_extract_index_ivf(codec.quantizer) if codec.quantizer else None
    as_codes = lists is not None and not factory and keys >= lists.nlist
    if as_codes:
        kind, index = "the quantizer's codes", faiss.clone_index(codec.quantizer)
    else:
        kind = kinds.kind_for(keys, codec.dimension, factory)
        kind = "SQ8" if codec.quantizer and kind == EXACT else kind
        index = trained_index(store, codec, kind, first, last, keys)
    ivf = faiss.try_extract_index_ivf(index)
    if ivf is None:
        index = faiss.IndexIDMap(index)

    parts: list[Path] = []

    def write_part() -> None:
        parts.append(folder / f"{name}.part{len(parts)}")
        # The lists alone, in an index with no centroids, so that opening all parts at once takes no memory.
        size, direct = ivf.code_size, faiss.ScalarQuantizer.QT_8bit_direct
        carrier = faiss.IndexIVFScalarQuantizer(faiss.IndexFlatL2(size), size, ivf.nlist, direct)
        carrier.replace_invlists(ivf.invlists, False)
        write_index(carrier, parts[-1])
        ivf.reset()

    for ids, blobs in key_batches(store, first, last):
        if ivf and ivf.ntotal * ivf.code_size >= kinds.PART_BYTES:
            write_part()
        if as_codes:
            ivf.add_sa_codes(codec.split(blobs)[0], ids)
        else:
            index.add_with_ids(codec.decode(blobs), ids)
    paths = [folder / f"{name}.faiss"]
    if parts:
        write_part()
        paths.append(folder / f"{name}.ivfdata")
        _join(ivf, parts, paths[1])
    index.ntotal = keys
    write_index(index, paths[0])
    flush(*paths, folder)
    files = {path.name: (path.stat().st_size, checksum(path)) for path in paths}
    return SegmentRow(name, first, last, keys, kind, files, folder)


def _join(ivf: Any, parts: list[Path], path: Path) -> None:
    """Give `ivf` the parts' lists, merged from file to file."""
    faiss = load_faiss()
    # FAISS writes through a mapping, where a full disk is a crash and not an error.
    if shutil.disk_usage(path.parent).free < sum(part.stat().st_size for part in parts):
        raise CoLMLMError(f"There is no room for {path}. {FULL_DISK}")
    mapped, sources = (
        [faiss.read_index(str(part), faiss.IO_FLAG_MMAP) for part in parts],
        faiss.InvertedListsPtrVector(),
    )
    for carrier in mapped:
        sources.push_back(carrier.invlists)
    lists = faiss.OnDiskInvertedLists(ivf.nlist, ivf.code_size, str(path))
    ivf.ntotal = lists.merge_from_multiple(sources.data(), sources.size())
    lists.filename = f"./{path.name}"
    lists.this.disown()
    ivf.replace_invlists(lists, True)
