"""Tokenizing each shard of a corpus once, into an Arrow file that later runs map into memory."""

import hashlib
import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, concatenate_datasets
from filelock import FileLock, Timeout
from multiprocess import Pool
from transformers.utils.logging import tqdm

from colmlm_hf.corpus.batches import in_batches
from colmlm_hf.corpus.documents import INCOMPLETE
from colmlm_hf.corpus.encoding import Branch, Passage
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import Source
from colmlm_hf.training.pieces import Piece, PieceEncoder
from colmlm_hf.training.subjects import subject_number, subject_of

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 500_000


def _schema(encode: PieceEncoder) -> Any:
    ids = pa.list_(pa.uint16() if encode.vocabulary_size <= 2**16 else pa.uint32())
    counts = dict.fromkeys(("length", "pairs", "question_tokens"), pa.int32())
    branches = pa.list_(pa.struct({"after": pa.int32(), "ids": ids}))
    passage = {"ids": ids, "predicted": pa.list_(pa.bool_()), "keys": pa.list_(pa.int32()), "branches": branches}
    questions = {"questions": pa.list_(ids), "answers": pa.list_(pa.int32()), "values": pa.list_(pa.string())}
    return pa.schema({**passage, "key_id": pa.int32(), **questions, **counts, "subject": pa.int64()})


def _records(source: Source, encode: PieceEncoder) -> Iterator[dict[str, Any]]:
    unfinished = 0
    for document in source.documents():
        if document.metadata.get(INCOMPLETE):
            unfinished += 1
            continue
        for piece in encode(document):
            passage, questions, answers, values = piece
            yield {
                **vars(passage),
                "branches": [branch._asdict() for branch in passage.branches],
                "questions": questions,
                "answers": answers,
                "values": values,
                "length": len(passage),
                "pairs": piece.pairs,
                "question_tokens": sum(map(len, questions)),
                "subject": subject_number(subject_of(document)),
            }
    if unfinished:
        logger.warning(f"Left out {unfinished} documents of {source.name}, whose annotation is incomplete.")


def piece_of(record: dict[str, Any]) -> Piece:
    branches = [Branch(**branch) for branch in record["branches"]]
    passage = Passage(record["ids"], record["predicted"], record["keys"], branches, key_id=record["key_id"])
    return Piece(passage, record["questions"], record["answers"], tuple(record["values"]))


def _write(source: Source, encode: PieceEncoder, sink: Any) -> None:
    schema = _schema(encode)
    with pa.ipc.new_stream(sink, schema) as writer:
        for records in in_batches(_records(source, encode), lambda record: record["length"], _BATCH_TOKENS):
            writer.write_batch(pa.RecordBatch.from_pylist(records, schema))


def _path(source: Source, encode: PieceEncoder, folder: Path) -> Path | None:
    version = source.version
    if source.path:
        status = source.path.stat()
        version = f"{source.path} {status.st_size} {status.st_mtime_ns}"
    if version is None:
        return None
    return folder / f"{hashlib.sha256(f'{encode.fingerprint} {version}'.encode()).hexdigest()[:32]}.arrow"


def _store(job: tuple[Source, Path], encode: PieceEncoder, wait: bool) -> None:
    source, path = job
    draft = path.with_suffix(f".{uuid.uuid4().hex}.part")  # on some file systems a lock holds for one machine alone
    try:
        with FileLock(path.with_suffix(".lock"), blocking=wait):
            if not path.exists():
                with draft.open("wb") as sink:
                    _write(source, encode, sink)
                    sink.flush()
                    os.fsync(sink.fileno())
                draft.replace(path)
    except Timeout:
        pass  # another rank is at it
    except OSError as error:
        raise CoLMLMError(f"Cannot keep tokens in {path.parent}: {error}. Give another --cache_dir.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _mapped(path: Path) -> Any:
    try:
        return Dataset.from_file(str(path))
    except (OSError, pa.ArrowException) as error:
        raise CoLMLMError(f"The cached tokens in {path} are damaged. Delete that file.") from error


def _in_memory(source: Source, encode: PieceEncoder) -> Any:
    _write(source, encode, sink := pa.BufferOutputStream())
    return Dataset.from_buffer(sink.getvalue())


def tokenized(sources: Sequence[Source], encode: PieceEncoder, folder: Path, workers: int = 1) -> Any:
    """A `Dataset` with a record for each piece. Ranks that call this at once share the shards out between them."""
    paths = [_path(source, encode, folder) for source in sources]
    jobs = [(source, path) for source, path in zip(sources, paths, strict=True) if path and not path.exists()]
    store = partial(_store, encode=encode, wait=False)
    progress = partial(tqdm, desc="Tokenizing", total=len(jobs), unit="shard", disable=None if jobs else True)
    if min(workers, len(jobs)) > 1:
        with Pool(min(workers, len(jobs))) as pool:
            list(progress(pool.imap_unordered(store, jobs)))
    else:
        list(progress(map(store, jobs)))
    for job in jobs:
        _store(job, encode, wait=True)
    return concatenate_datasets(
        [_mapped(path) if path else _in_memory(source, encode) for source, path in zip(sources, paths, strict=True)]
    )
