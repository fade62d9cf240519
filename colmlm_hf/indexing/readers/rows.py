"""From rows to documents: a row either holds a text, or is a record whose cells are the facts."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

from colmlm_hf.annotation.rules import find_spans
from colmlm_hf.corpus.documents import Document, check_facts, parse_document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.cells import cell_text, named_cells, row_sentence
from colmlm_hf.indexing.readers.columns import ID, NAME, TEXT, TITLE, Row, choose_column, listed
from colmlm_hf.indexing.readers.marked import reads_calls, text_and_facts
from colmlm_hf.indexing.readers.source import CorpusOptions, ReadOptions
from colmlm_hf.indexing.readers.text import one_line

_SHORT_WORDS, _SHORT_CHARACTERS = 12, 200
_SAMPLE_ROWS = 20
_CORPUS_FIELDS = ("facts", "metadata", "markup", "format_version")
_WITH_CALLS = "annotated_text"  # beside the plain `text`, in LMLM's corpora
_Warn = Callable[[str], None] | None


class _Columns(NamedTuple):
    text: Any
    title: Any
    id: Any


@lru_cache(maxsize=256)
def _find_columns(names: tuple[Any, ...], options: ReadOptions) -> _Columns:
    text = choose_column(names, "text", TEXT, options.text_column)
    title = choose_column(names, "title", NAME if text is None else TITLE, options.title_column)
    return _Columns(text, title, choose_column(names, "id", ID, options.id_column))


def _columns(row: Row, options: ReadOptions) -> _Columns:
    if not isinstance(row.values, Mapping):
        kind = type(row.values).__name__
        raise CoLMLMError(f'{row.where}: expected an object such as {{"text": "..."}}, not {kind}.')
    try:
        return _find_columns(tuple(row.values), options)
    except CoLMLMError as error:
        raise CoLMLMError(f"{row.where}: {error}") from None


def _no_column(row: Row, name: str, kind: str) -> CoLMLMError:
    return CoLMLMError(
        f'{row.where}: no "{name}" among the fields {listed(row.values)}. Add it, or name one with --{kind}-column.'
    )


def _is_short(value: str) -> bool:
    return len(value) <= _SHORT_CHARACTERS and len(value.split()) <= _SHORT_WORDS


def _first_text_column(sample: list[Row], columns: _Columns) -> Any:
    """The first column that mostly holds a few words."""
    rows = [row.values for row in sample if isinstance(row.values, Mapping)]
    for name in rows[0]:
        values = [value for row in rows if isinstance(value := row.get(name), str)]
        words = sum(_is_short(value) and any(map(str.isalpha, value)) for value in values)
        if name != columns.id and 2 * words > len(rows):
            return name
    return None


def _labels(row: Row, columns: _Columns) -> dict[str, Any]:
    id, title = row.values.get(columns.id), row.values.get(columns.title)
    if row.cells:
        id, title = re.sub(r"^(-?\d+)\.0+$", r"\1", cell_text(id)), cell_text(title)
    id = cell_text(id) if isinstance(id, float) else id
    return {"id": id, "title": one_line(title) if isinstance(title, str) else title}


def _as_json(values: Mapping[Any, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({**values}, default=str), parse_constant=lambda _: None)


def _text_fields(row: Row, columns: _Columns, options: ReadOptions) -> dict[str, Any]:
    text, facts, metadata = row.values[columns.text], row.values.get("facts"), row.values.get("metadata")
    if row.cells and not isinstance(facts, list | Mapping):
        facts = None
    if facts is None and options.text_column is None and reads_calls(row.values.get(_WITH_CALLS), options):
        text = row.values[_WITH_CALLS]
    if row.cells:
        if isinstance(metadata, str):  # as in our Parquet files, whose rows need not have the same keys
            with suppress(ValueError):
                metadata = json.loads(metadata)
        text = text if isinstance(text, list | Mapping) else cell_text(text)
        metadata = _as_json(metadata) if isinstance(metadata, dict) else None
    elif text is None:
        raise CoLMLMError(f'{row.where}: no "{columns.text}", since it is null. Fill it in, or remove the row.')
    if options.verbatim:
        metadata = metadata if isinstance(metadata, dict) else None
        read = {"facts": facts is not None, "metadata": metadata is not None} | dict.fromkeys(columns, True)
        others = {
            str(name): value
            for name, value in row.values.items()
            if not read.get(name) and not (name in _CORPUS_FIELDS and isinstance(value, int | None))
        }
        metadata = {**_as_json(others), **(metadata or {})}
    fields = {**_labels(row, columns), "text": text, "facts": facts, "metadata": metadata}
    if facts is None and isinstance(text, str):
        declared = row.values.get("markup")
        fields |= text_and_facts(text, options, row.where, declared if isinstance(declared, bool) else None)
    return {**fields, "format_version": row.values.get("format_version")}


def _record(row: Row, columns: _Columns, options: ReadOptions) -> Document:
    hidden = None if options.id_column else columns.id  # a column that the user picks is data as well
    cells = (cell for name, value in row.values.items() if name != hidden for cell in named_cells(str(name), value))
    try:
        text, values = row_sentence(cells)
    except RecursionError:
        raise CoLMLMError(f"{row.where}: the row is nested too deeply. Simplify it.") from None
    fields = {**_labels(row, columns), "text": text}
    title = parse_document(fields, row.where).title  # refuses an oversized row before spans are looked for
    facts = [
        {"start": start + first, "end": start + last}
        for start, end in values
        for first, last in ([(0, end - start)] if _is_short(text[start:end]) else find_spans(text[start:end], title))
    ]
    return parse_document({**fields, "facts": facts}, row.where)


def _table_documents(rows: Iterator[Row], options: ReadOptions, warn: _Warn) -> Iterator[Document]:
    """The first row decides whether all are texts or records."""
    for first in rows:
        if not isinstance(first.values, Document):
            break
        yield first.values
    else:
        return
    layout, sample = _columns(first, options), [first]
    for kind, column in layout._asdict().items():
        if column is None and (named := getattr(options, f"{kind}_column")):
            raise _no_column(first, named, kind)
    records, title = layout.text is None, None
    if records and options.text_column is None:
        others = set(first.values) - {layout.id, "title", "metadata"}
        if not others or isinstance(first.values.get("facts"), list):
            raise _no_column(first, "text", "text")
    unread = [name for name in first.values if name not in layout and not reads_calls(first.values[name], options)]
    if warn and unread and not records and not options.verbatim and options.text_column is None:
        warn(
            f'{first.where}: "{layout.text}" is taken as the text, and {listed(unread)} left out. '
            'To index every cell, give --text-column "".'
        )
    if records and layout.title is None and options.title_column is None:
        sample += islice(rows, _SAMPLE_ROWS)
        title = _first_text_column(sample, layout)
    for row in chain(sample, rows):
        if isinstance(row.values, Document):
            yield row.values
            continue
        columns = _columns(row, options)
        if records != (columns.text is None):
            raise _no_column(first if records else row, columns.text or layout.text, "text")
        if not records:
            yield parse_document(_text_fields(row, columns, options), row.where)
        elif (record := _record(row, columns._replace(title=columns.title or title), options)).text:
            yield record


def _corpus_documents(rows: Iterable[Row], options: CorpusOptions) -> Iterator[Document]:
    for row in rows:
        try:
            document = row.values
            if not isinstance(document, Document):
                if (columns := _columns(row, options)).text is None:
                    raise CoLMLMError(f'{row.where}: no "text" among the fields {listed(row.values)}. Add it.')
                document = parse_document(_text_fields(row, columns, options), row.where)
            check_facts(document, row.where, options.needs)
        except CoLMLMError as error:
            options.refuse(error)
        else:
            yield document


def row_documents(rows: Iterable[Row], options: ReadOptions, warn: _Warn = None) -> Iterator[Document]:
    """`warn` is told of columns that are not read."""
    if isinstance(options, CorpusOptions):
        yield from _corpus_documents(rows, options)
        return
    for sheet, table in groupby(rows, key=lambda row: row.sheet):
        for document in _table_documents(table, options, warn):
            yield replace(document, metadata={"sheet": sheet, **document.metadata}) if sheet else document


def with_source(document: Document, name: str) -> Document:
    return replace(document, metadata={"source": name, **document.metadata})
