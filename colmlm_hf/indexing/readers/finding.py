"""From what the user names to sources."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from colmlm_hf.corpus.documents import parse_document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.source import Found, ReadOptions, Source
from colmlm_hf.indexing.readers.text import read_documents


def find_sources(inputs: Any, options: ReadOptions = ReadOptions(), exclude: Sequence[Path] = ()) -> Found:
    if isinstance(inputs, Mapping):
        raise CoLMLMError('add_documents takes a list of documents, such as [{"title": "...", "text": "..."}].')
    found, rows = Found(), []
    for item in [inputs] if isinstance(inputs, str | Path) else inputs:
        if not isinstance(item, str | Path):
            rows.append(item)
            continue
        path = Path(item)
        if not path.exists():
            found.problems.append(f"Cannot read {path}: there is no such file. Check the path.")
        elif path.is_dir():
            found.folders.append(path.resolve())
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                read = partial(lambda file: iter(read_documents([file])), file)
                single = file.suffix.lower() != ".jsonl"
                found.sources.append(Source(file.as_posix(), file.resolve(), str(file.resolve()), True, single, read))
    if rows:
        read = partial(lambda: (parse_document(row, f"Document {n}") for n, row in enumerate(rows, 1)))
        found.sources.append(Source("the documents", None, None, True, False, read))
    return found
