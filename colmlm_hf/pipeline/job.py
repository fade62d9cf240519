"""What `colmlm annotate` is asked to do: which documents, and which annotators."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import Any

from colmlm_hf.annotation.annotator import Annotator, Outcome
from colmlm_hf.corpus.documents import INCOMPLETE, Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import Found, ReadOptions, Source, find_sources

Shard = tuple[int, int]
WHOLE: Shard = (0, 1)


@dataclass(frozen=True)
class Job:
    """Can be pickled for a worker. `finder` gives spans, with the fields `found`; `asker` adds missing questions."""

    paths: Sequence[str]
    reading: ReadOptions
    finder: Annotator
    asker: Annotator | None = None
    found: Sequence[str] = ()
    respan: bool = False
    markup: bool = False
    batch_size: int = 32
    exclude: Sequence[Path] = ()

    def annotators(self) -> list[Any]:
        """With a document, this decides its facts."""
        return [self.finder.identity(), self.asker and self.asker.identity(), self.respan]

    def identity(self) -> dict[str, Any]:
        """With the inputs' contents, this decides the output."""
        places = [os.path.expanduser(path) for path in self.paths]  # noqa: PTH111
        return {
            "inputs": [os.path.realpath(place) if os.path.lexists(place) else place for place in places],
            "reading options": asdict(self.reading),
            "annotators": self.annotators(),
            "--markup": self.markup,
        }

    def needs_spans(self, document: Document) -> bool:
        if self.respan or document.facts is None or document.metadata.get(INCOMPLETE):
            return True
        return not all(getattr(fact, name) for fact in document.facts for name in self.found)

    def annotate(self, documents: Sequence[Document]) -> list[Outcome]:
        found = iter(self.finder.annotate([document for document in documents if self.needs_spans(document)]))
        outcomes = [next(found) if self.needs_spans(document) else Outcome(document) for document in documents]
        return self.asker.annotate([outcome.document for outcome in outcomes]) if self.asker else outcomes

    def find(self) -> Found:
        return find_sources(self.paths, self.reading, exclude=self.exclude)


@dataclass
class Inputs:
    """A job's sources, read through once, so that a faulty one is left out whole before any work is paid for."""

    sources: list[Source] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    documents: int | None = 0  # None if a stream is among them

    @classmethod
    def survey(cls, found: Found) -> "Inputs":
        inputs, total = cls(problems=list(found.problems)), 0
        for source in found.sources:
            try:
                total += sum(1 for _ in source.documents()) if source.repeatable else 0
                inputs.sources.append(source)
            except CoLMLMError as error:
                inputs.problems.append(str(error))
        if not inputs.sources:
            raise CoLMLMError("\n".join(inputs.problems))
        inputs.documents = total if all(source.repeatable for source in inputs.sources) else None
        return inputs

    def batches(self, size: int, shard: Shard = WHOLE) -> Iterator[list[Document]]:
        """Shards take whole batches in turn. A batch's results are then the same wherever it is run."""
        documents = (document for source in self.sources for document in source.documents())
        for number in count():
            if not (batch := list(islice(documents, size))):
                return
            if number % shard[1] == shard[0]:
                yield batch

    def share(self, size: int, shard: Shard) -> int | None:
        if self.documents is None:
            return None
        rounds, rest = divmod(self.documents, size * shard[1])
        return rounds * size + min(size, max(0, rest - size * shard[0]))
