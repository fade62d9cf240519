"""Parquet files, `datasets` objects and data sets on the Hub."""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.download import hub_fault
from colmlm_hf.indexing.readers.columns import Row, listed
from colmlm_hf.indexing.readers.files import File, gist, require
from colmlm_hf.indexing.readers.rows import row_documents, with_source
from colmlm_hf.indexing.readers.source import ROWS_NAME, ReadOptions, Source

HUB_KEY = "hf:"
_BATCH_ROWS = 128
_SHARD_ROWS = 50_000


def parquet_rows(file: File, names: Collection[str]) -> Iterator[Row]:
    parquet = require("pyarrow.parquet", "data", file.name)
    with file.open() as stream:
        table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = [name for name in table.schema_arrow.names if not name.startswith("__index_level_")]
        batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
            yield Row(f"{file.name}, row {number}", values, True)


def is_data_set(item: Any) -> bool:
    library = sys.modules.get("datasets")  # whoever has a data set has imported it
    kinds = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return isinstance(item, tuple(getattr(library, kind) for kind in kinds if hasattr(library, kind)))


def _rows(data: Any, name: str, place: str) -> Iterator[Row]:
    number = 0
    try:
        for number, values in enumerate(data.with_format(None), 1):
            yield Row(f"{place} {number}", values, True)
    except Exception as error:  # a stream may fail in any HTTP client or file format
        raise CoLMLMError(
            f"Reading {name} failed after {number} rows: {gist(error)}. Check its files and the connection."
        ) from error


def data_set_source(data: Any, options: ReadOptions) -> Source:
    if isinstance(data, Mapping):
        split = options.split or (next(iter(data)) if len(data) == 1 else None)
        if split not in data:
            raise CoLMLMError(f"The data set has the splits {listed(data)}. Choose one with `split`.")
        data = data[split]
    repeatable = isinstance(data, sys.modules["datasets"].Dataset)
    return Source(
        ROWS_NAME, None, None, repeatable, False, lambda: row_documents(_rows(data, ROWS_NAME, "Document"), options)
    )


@contextmanager
def _loading(repo_id: str) -> Iterator[Any]:
    datasets = require("datasets", "data", f"the data set {repo_id}")
    try:
        yield datasets
    except Exception as error:
        raise CoLMLMError(
            f"{repo_id} is not a local path, and could not be loaded as a data set: {hub_fault(error)}."
        ) from error


def shards(data: Any, name: str, version: str | None, options: ReadOptions) -> list[Source]:
    count = -(-len(data) // _SHARD_ROWS) if hasattr(data, "__len__") else data.num_shards
    labels = [name if count == 1 else f"{name}, shard {index + 1}" for index in range(count)]

    def documents(index: int) -> Iterator[Document]:
        return row_documents(_rows(data.shard(count, index), labels[index], f"{labels[index]}, row"), options)

    return [
        Source(label, None, None, True, False, partial(documents, index), version and f"{version} {index}/{count}")
        for index, label in enumerate(labels)
    ]


def hub_shards(repo_id: str, options: ReadOptions) -> list[Source]:
    split = options.split or "train"
    with _loading(repo_id) as datasets:
        builder = datasets.load_dataset_builder(repo_id, name=options.subset)
        data = builder.as_streaming_dataset(split)
    return shards(data, repo_id, f"{builder.cache_dir} {split}", options)  # that folder is named after the commit


def hub_rows(repo_id: str, subset: str | None, split: str, revision: str | None = None) -> Iterator[Row]:
    with _loading(repo_id) as datasets:
        data = datasets.load_dataset(repo_id, name=subset, split=split, revision=revision, streaming=True)
    yield from _rows(data, repo_id, f"{repo_id}, row")


def hub_source(repo_id: str, options: ReadOptions) -> Source:
    split = options.split or "train"

    def documents() -> Iterator[Document]:
        for document in row_documents(hub_rows(repo_id, options.subset, split), options):
            yield with_source(document, repo_id)

    return Source(repo_id, None, f"{HUB_KEY}{repo_id}:{options.subset or ''}:{split}", False, False, documents)
