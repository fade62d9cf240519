"""Which reader a file gets, and the source that results."""

import pickle
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import IO

from colmlm_hf.corpus.documents import Document, parse_document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.columns import ID, TEXT, TITLE, Row, plain_name
from colmlm_hf.indexing.readers.data_sets import parquet_rows
from colmlm_hf.indexing.readers.delimited import delimited_rows
from colmlm_hf.indexing.readers.excel import excel_rows
from colmlm_hf.indexing.readers.files import File, gist, temporary_file
from colmlm_hf.indexing.readers.json_rows import json_rows
from colmlm_hf.indexing.readers.markdown import read_markdown, read_plain
from colmlm_hf.indexing.readers.marked import text_and_facts
from colmlm_hf.indexing.readers.pdf import read_pdf
from colmlm_hf.indexing.readers.rows import row_documents, with_source
from colmlm_hf.indexing.readers.source import Prose, ReadOptions, Source
from colmlm_hf.indexing.readers.text import one_line, tidy
from colmlm_hf.indexing.readers.web_page import read_html
from colmlm_hf.indexing.readers.word import read_word

PROSE: dict[str, Callable[[File], Prose]] = {
    "txt": read_plain,
    "md": read_markdown,
    "html": read_html,
    "pdf": read_pdf,
    "docx": read_word,
}
TABLES: dict[str, Callable[[File, Collection[str]], Iterator[Row]]] = {
    "json": json_rows,
    "jsonl": json_rows,
    "csv": delimited_rows,
    "tsv": partial(delimited_rows, usual="\t"),
    "parquet": parquet_rows,
    "xlsx": excel_rows,
}
FORMATS = [*PROSE, *TABLES]
BINARY = ("pdf", "docx", "parquet", "xlsx")
_SPREADSHEETS = ("csv", "tsv", "xlsx")  # where "Body" or "Content" may be one short cell among many
_SLOW = ("html", "pdf", "docx")
_ALIASES = {"text": "txt", "markdown": "md", "htm": "html", "xhtml": "html", "ndjson": "jsonl", "xlsm": "xlsx"}
_MAX_HEADING = 100


def format_named(name: str) -> str | None:
    """The format that a suffix or `--format` stands for."""
    name = name.lower().removeprefix(".")
    return name if name in FORMATS else _ALIASES.get(name)


class ParsedFiles:
    """The text of files that are slow to parse, kept on disk for the second reading."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[File, int, int], int] = {}

    @cached_property
    def _store(self) -> IO[bytes]:
        return temporary_file(self)

    def read(self, file: File, reader: Callable[[File], Prose]) -> Prose:
        key = None
        with suppress(OSError):  # the reader explains a missing file, and a full disk only costs a second parse
            status = file.path.stat()
            key = file, status.st_mtime_ns, status.st_size
            if key in self._offsets:
                self._store.seek(self._offsets[key])
                return Prose(*pickle.load(self._store))
        prose = reader(file)
        with suppress(OSError):
            offset = self._store.seek(0, 2)
            pickle.dump(tuple(prose), self._store)
            self._store.flush()
            if key:
                self._offsets[key] = offset
        return prose


def _opening_heading(text: str) -> str:
    """The first line, if that is a heading or stands alone like one."""
    first, _, rest = text.strip().partition("\n")
    if len(first := one_line(first)) > _MAX_HEADING:
        return ""
    stands_alone = bool(rest) and not rest.partition("\n")[0].strip() and not first.endswith((".", ":"))
    is_markup = first.startswith(("<", "![", "[![", "- ", "```")) or not any(map(str.isalnum, first))
    return first.lstrip("# ") if re.match("#{1,6} ", first) or (stands_alone and not is_markup) else ""


def _prose_document(file: File, format: str, options: ReadOptions, parsed: ParsedFiles) -> Document:
    try:
        text, title, pages = parsed.read(file, PROSE[format]) if format in _SLOW else PROSE[format](file)
    except CoLMLMError:
        raise
    except Exception as error:  # such as markup nested beyond the recursion limit
        raise CoLMLMError(f"{file.name} cannot be parsed ({gist(error)}). Save it as plain text.") from error
    is_plain = format == "txt"  # a page or a manual that shows a tag is only talking about it
    row = text_and_facts(text, options, file.name) if is_plain or options.read_markup else {"text": tidy(text)}
    row |= {"title": one_line(title) or _opening_heading(row["text"]), "metadata": {}}
    if pages:
        row["metadata"] = {"pages": pages}
    if not file.is_pipe:  # what comes through a pipe is different each time, so its name would be a poor id
        row |= {"id": file.name, "title": row["title"] or one_line(re.sub("[_-]", " ", file.stem))}
    return parse_document(row, file.name)


def _documents(file: File, format: str, options: ReadOptions, parsed: ParsedFiles) -> Iterator[Document]:
    if format in PROSE:
        document = _prose_document(file, format, options, parsed)
        if not (file.suffix or options.format) and re.match(r'\s*(\[\s*)?\{\s*"', document.text):
            raise CoLMLMError(f"{file.name} looks like JSON. Give --format jsonl, or --format txt if it is text.")
        documents = iter([document] if document.text.strip() or options.verbatim else [])
    else:
        texts = {plain_name(options.text_column)} if options.text_column else set(TEXT)
        labels = {plain_name(name) for name in (options.title_column, options.id_column, *TITLE, *ID) if name}
        rows = TABLES[format](file, texts if format in ("json", "jsonl") else texts | labels)
        documents = row_documents(rows, options, file.warn if format in _SPREADSHEETS else None)
    has_text = False
    for document in documents:
        has_text = has_text or options.verbatim or bool(document.text.strip())
        yield document if file.is_pipe else with_source(document, file.name)
    if not has_text:
        raise CoLMLMError(f"{file.name} has no text{'' if format in PROSE else ' in any row'}. Leave it out.")


def file_source(file: File, format: str, options: ReadOptions, parsed: ParsedFiles) -> Source:
    documents = partial(_documents, file, format, options, parsed)
    if file.is_pipe:
        return Source(file.name, None, None, True, False, documents)
    path = file.path.resolve()
    return Source(file.name, path, str(path), True, format in PROSE, documents)
