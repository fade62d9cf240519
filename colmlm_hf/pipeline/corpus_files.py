"""Writing corpus rows as JSON Lines or Parquet."""

import json
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

from colmlm_hf.annotation.annotator import facts_type
from colmlm_hf.corpus.batches import in_batches
from colmlm_hf.corpus.documents import CORPUS_VERSION, TRIPLE, Document
from colmlm_hf.corpus.tags import to_tags
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.files import require

_GROUP_CHARACTERS = 4_000_000  # of text, in one of Parquet's row groups
_ROW_CHARACTERS = 200  # what a row weighs beside its text, about


def corpus_row(document: Document, markup: bool) -> dict[str, Any]:
    facts = document.facts
    if facts is None:
        body: dict[str, Any] = {"text": document.text, **({"markup": False} if markup else {"facts": None})}
    elif markup:
        body = {"text": to_tags(document.text, facts), "markup": True}
    else:
        body = {"text": document.text, "facts": [fact.as_row() for fact in facts]}
    labels = {"id": document.id, "title": document.title}
    return {**labels, **body, "metadata": document.metadata, "format_version": CORPUS_VERSION}


def write_rows(path: Path, kind: str, rows: Iterable[dict[str, Any]], markup: bool) -> None:
    if kind == "parquet":
        return _write_parquet(path, rows, markup)
    # Half of a surrogate pair, which metadata may hold, is written as the JSON escape that it came from.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for row in rows:
            line = json.dumps(row, ensure_ascii=False)
            for separator in "\x85\u2028\u2029":  # `splitlines` would cut the row there
                line = line.replace(separator, f"\\u{ord(separator):04x}")
            file.write(line + "\n")
    return None


def _has_triples(rows: list[dict[str, Any]]) -> bool:
    return any(name in fact for row in rows for fact in row.get("facts") or () for name in TRIPLE)


def _write_parquet(path: Path, rows: Iterable[dict[str, Any]], markup: bool) -> None:
    pa, parquet = (require(name, "data", "or writing Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    groups = in_batches(rows, lambda row: len(row["text"]) + _ROW_CHARACTERS, _GROUP_CHARACTERS)
    first = list(islice(groups, 1))
    triples = any(map(_has_triples, first))
    body = {"markup": pa.bool_()} if markup else {"facts": facts_type(triples)}
    strings = dict.fromkeys(("id", "title", "text"), pa.string())
    schema = pa.schema({**strings, **body, "metadata": pa.string(), "format_version": pa.int64()})
    with parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for group in chain(first, groups):
            if not triples and _has_triples(group):
                raise CoLMLMError(
                    "Only the later rows have triples, which a Parquet file cannot hold. Write JSON Lines."
                )
            flat = [{**row, "metadata": json.dumps(row["metadata"])} for row in group]
            writer.write_table(pa.Table.from_pylist(flat, schema))
