"""What the readers take and give."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError

ROWS_NAME = "the documents"


@dataclass(frozen=True)
class ReadOptions:
    """`split` and `subset` are for data sets; `format` is for standard input and unusual suffixes.

    `read_markup` says whether the paper's tags in a text are its facts; by default they are if there is a whole one.
    `verbatim` is for making a corpus: no text is tidied or left out, and columns that are not read become metadata.
    """

    text_column: str | None = None
    title_column: str | None = None
    id_column: str | None = None
    encoding: str | None = None
    split: str | None = None
    subset: str | None = None
    format: str | None = None
    read_markup: bool | None = None
    verbatim: bool = False

    def refuse(self, error: CoLMLMError) -> None:
        """Called for a bad row. If this returns, reading goes on with the next."""
        raise error from None


NO_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class CorpusOptions(ReadOptions):
    """For training, where every row is a text. Each fact must have the fields `needs`; `skip` takes bad rows."""

    needs: tuple[str, ...] = ()
    skip: Callable[[CoLMLMError], None] | None = None

    def refuse(self, error: CoLMLMError) -> None:
        (self.skip or super().refuse)(error)


@dataclass(frozen=True)
class Source:
    """A file, a data set or some rows. Nothing is read until `documents()` is iterated, which raises CoLMLMError."""

    name: str  # as shown to the user
    path: Path | None  # resolved, for a file
    key: str | None  # recognises the source in a later run
    repeatable: bool  # `documents` may be called again
    single: bool  # it is one document, whose id is `name`
    documents: Callable[[], Iterator[Document]]
    version: str | None = None  # of a data set's shard: it changes when the rows do


@dataclass
class Found:
    sources: list[Source] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # resolved, and only those that were named
    problems: list[str] = field(default_factory=list)  # inputs that gave no source, each with its remedy
    skipped: list[str] = field(default_factory=list)  # files in folders and globs, passed over for their type


class Prose(NamedTuple):
    """A file that is one document, with the title that it declares."""

    text: str
    title: str = ""
    pages: int | None = None
