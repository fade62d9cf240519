"""From what the user names to sources."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import folders
from colmlm_hf.indexing.readers.columns import Row
from colmlm_hf.indexing.readers.data_sets import HUB_KEY, data_set_source, hub_shards, hub_source, is_data_set, shards
from colmlm_hf.indexing.readers.files import COMPRESSED, File, gist
from colmlm_hf.indexing.readers.formats import BINARY, FORMATS, TABLES, ParsedFiles, file_source, format_named
from colmlm_hf.indexing.readers.rows import row_documents
from colmlm_hf.indexing.readers.source import NO_OPTIONS, ROWS_NAME, Found, ReadOptions, Source
from colmlm_hf.indexing.readers.text import check_encoding

_HUB_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_OTHER_SUFFIXES = (*COMPRESSED, ".doc", ".xls", ".odt", ".ods", ".rtf", ".rst", ".pptx", ".xml", ".log", ".zip")
_COLUMNS = ("text_column", "title_column", "id_column")
_APPLIES_TO = dict.fromkeys(_COLUMNS, "tables, JSON, rows and data sets") | {
    "encoding": "files of text",
    "split": "data sets with splits",
    "subset": "data sets on the Hub",
    "format": "standard input, named files and globs",
}


def _is_hub_id(text: str) -> bool:
    """`org/name`, unless it looks like a mistyped path: its folder is here, or its suffix is a file's."""
    path = Path(text)
    is_file_name = format_named(path.suffix) or path.suffix.lower() in _OTHER_SUFFIXES
    return bool(_HUB_ID.fullmatch(text)) and not is_file_name and not path.parent.exists()


def _is_prose(text: str) -> bool:
    is_sentence = len(text.split()) > 1 and text.rstrip().endswith((".", "!", "?"))
    has_path_signs = re.search(r"[/\\*]|\.\w{1,7}$", text)
    return "\n" in text or is_sentence or (len(text.split()) > 3 and not has_path_signs)


def _names_a_source(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) or is_data_set(item)


class _Finder:
    def __init__(self, options: ReadOptions, exclude: Sequence[Path]) -> None:
        self.options, self.exclude = options, {folders.real(Path(path).expanduser()) for path in exclude}
        self.found, self.parsed = Found(), ParsedFiles()
        self.seen: set[str] = set()
        self.used: set[str] = set()  # the options that apply to some source

    def add(self, source: Source, used: Iterable[str], identity: str | None = None) -> None:
        self.used.update(used)
        if identity not in self.seen:
            self.found.sources.append(source)
        if identity:
            self.seen.add(identity)

    def add_rows(self, rows: Iterable[Any], repeatable: bool) -> None:
        def documents() -> Iterator[Document]:
            return row_documents((Row(f"Document {number}", row) for number, row in enumerate(rows, 1)), self.options)

        self.add(Source(ROWS_NAME, None, None, repeatable, False, documents), _COLUMNS)

    def add_item(self, item: Any) -> None:
        if is_data_set(item):
            self.add(data_set_source(item, self.options), [*_COLUMNS, "split"] if isinstance(item, dict) else _COLUMNS)
            return
        try:
            self.add_name(item)
        except CoLMLMError as error:
            self.found.problems.append(str(error))
        except (OSError, ValueError) as error:
            self.found.problems.append(f"Cannot read {str(item)[:200]!r}: {gist(error)}. Check the path.")

    def add_name(self, item: str | os.PathLike[str]) -> None:
        text = os.fspath(item)
        path = Path(os.path.expanduser(text))  # noqa: PTH111
        exists = os.path.lexists(path)
        if not text.strip():
            raise CoLMLMError("A path is empty. Name a file or a folder.")
        if text != "-" and exists and path.is_dir():
            self.add_folder(path)
        elif text == "-" or exists:
            self.add_file(path, named=True, format=self.options.format)
        elif isinstance(item, str) and (text.startswith(_HUB_PREFIX) or _is_hub_id(text)):
            source = hub_source(text.removeprefix(_HUB_PREFIX).rstrip("/"), self.options)
            self.add(source, [*_COLUMNS, "split", "subset"], source.key)
        elif isinstance(item, str) and _is_prose(text):
            raise CoLMLMError(f'There is no file {text[:40]!r}. To add a text itself, pass [{{"text": ...}}].')
        elif "://" in text:
            raise CoLMLMError(f"Cannot read {text}: it is a web address. Download it, or give a data set's id.")
        elif folders.is_glob(text):
            if not self.add_files(folders.matches(path, self.exclude, self.found.problems), self.options.format):
                raise CoLMLMError(f"{text} matches no readable file. Check the pattern, or give --format.")
        else:
            raise CoLMLMError(f"Cannot read {path.as_posix()}: there is no such file or folder. Check the path.")

    def add_folder(self, path: Path) -> None:
        if folders.is_excluded(path, self.exclude):
            raise CoLMLMError(f"{path.as_posix()} is a knowledge base's folder. Keep the documents in another.")
        self.found.folders = list(dict.fromkeys([*self.found.folders, folders.real(path)]))
        known = len(self.found.problems)
        files = folders.walk(path, self.exclude, self.found.problems)
        if not self.add_files(files) and len(self.found.problems) == known:
            raise CoLMLMError(f"{path.as_posix()} has no readable file. Add files such as .{', .'.join(FORMATS)}.")

    def add_files(self, paths: Iterable[Path], format: str | None = None) -> int:
        """Returns how many are of a readable type."""
        wanted = (path for path in paths if folders.real(path) not in self.exclude)
        return sum(self.add_file(path, named=False, format=format) for path in wanted)

    def add_file(self, path: Path, named: bool, format: str | None) -> bool:
        file = File(path, self.options)
        kind = format_named(format or file.suffix or ("txt" if named else ""))
        if kind is None or (file.compression and kind in BINARY) or (file.is_pipe and not named):
            if named:
                raise CoLMLMError(f"Cannot read {file.name}. Save it as text, or give --format: {', '.join(FORMATS)}.")
            self.found.skipped.append(file.name)
            return False
        identity = "-" if file.is_stdin else str(folders.real(path))
        if re.search("[\ud800-\udfff]", file.name + identity):
            self.found.problems.append(f"The path {file.name!a} is not valid Unicode. Rename it.")
        elif os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114
            self.found.problems.append(f"Cannot read {file.name}: it is a broken link. Mend or remove it.")
        else:
            used = [*(_COLUMNS if kind in TABLES else ()), *(() if kind in BINARY else ["encoding"])]
            self.add(file_source(file, kind, self.options, self.parsed), used + ["format"] * bool(format), identity)
        return True


def find_sources(inputs: Any, options: ReadOptions = NO_OPTIONS, exclude: Sequence[Path] = ()) -> Found:
    """The sources behind paths, globs, "-", Hub ids (as strings), data sets and rows. No file is read yet.

    What is wrong with one input goes to `problems`; what is wrong with the call is raised.
    """
    if options.encoding is not None:
        check_encoding(options.encoding)
    if options.format is not None and not format_named(options.format):
        raise CoLMLMError(f"There is no format {options.format!r}. Give one of {', '.join(FORMATS)}.")
    if _names_a_source(inputs):
        inputs = [inputs]
    elif isinstance(inputs, Mapping | bytes) or not isinstance(inputs, Iterable):
        raise CoLMLMError('add_documents takes a list of documents, such as [{"title": "...", "text": "..."}].')
    elif hasattr(inputs, "columns"):
        raise CoLMLMError("add_documents does not take a data frame. Pass datasets.Dataset.from_pandas(frame).")
    finder = _Finder(options, exclude)
    if not isinstance(inputs, Collection):
        first = list(islice(rest := iter(inputs), 1))
        inputs = chain(first, rest)
        if first and not _names_a_source(first[0]):
            finder.add_rows(inputs, repeatable=False)
            inputs = []
    rows = []
    for item in inputs:
        if _names_a_source(item):
            finder.add_item(item)
        else:
            rows.append(item)
    if rows:
        finder.add_rows(rows, repeatable=True)
    found = finder.found
    found.skipped = list(dict.fromkeys(found.skipped))
    for name in _APPLIES_TO:
        if getattr(options, name) is not None and name not in finder.used and found.sources:
            unused = f"--{name.replace('_', '-')} is for {_APPLIES_TO[name]}, and no input is one. Leave it out."
            raise CoLMLMError(" ".join([*found.problems[:1], unused]))  # a missing input may be the real cause
    return found


def _every_source(inputs: Any, options: ReadOptions) -> list[Source]:
    found = find_sources(inputs, options)
    if found.problems:
        raise CoLMLMError(found.problems[0])
    return found.sources


def find_shards(inputs: Any, options: ReadOptions) -> list[Source]:
    """The parts that can be read independently: files, and the shards of data sets. The first problem is raised."""
    if is_data_set(inputs) and not isinstance(inputs, Mapping):
        return shards(inputs, ROWS_NAME, getattr(inputs, "_fingerprint", None), options)
    return [
        shard
        for source in _every_source(inputs, options)
        for shard in (hub_shards(source.name, options) if (source.key or "").startswith(HUB_KEY) else [source])
    ]


def stream_documents(paths: Any, options: ReadOptions = NO_OPTIONS) -> Iterator[Document]:
    return (document for source in _every_source(paths, options) for document in source.documents())


def read_documents(paths: Any, options: ReadOptions = NO_OPTIONS) -> list[Document]:
    """All the documents at once. The first problem is raised."""
    return list(stream_documents(paths, options))
