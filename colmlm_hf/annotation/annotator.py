"""What the annotators share: documents in, outcomes out, and their form as a `datasets` map function."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from colmlm_hf.corpus.documents import TRIPLE, Document, Fact, parse_document
from colmlm_hf.errors import CoLMLMError


@dataclass
class Outcome:
    """A document with its facts, and how many were dropped for each reason, such as "question has its answer"."""

    document: Document
    drops: Counter[str] = field(default_factory=Counter)
    complete: bool = True  # false if a part of it failed, and is worth another try


def facts_type(triples: bool) -> Any:
    import pyarrow as pa

    texts = dict.fromkeys(("question", "answer", *TRIPLE * triples), pa.string())
    return pa.list_(pa.struct({"start": pa.int64(), "end": pa.int64(), **texts}))


class _FactsColumn(list[list[dict[str, Any]]]):
    """Tells Arrow its type, which Arrow would otherwise guess from a first batch that may have no facts."""

    def __arrow_array__(self, type: Any = None) -> Any:
        import pyarrow as pa

        return pa.array(list(self), type or facts_type(any("subject" in fact for facts in self for fact in facts)))


class Annotator:
    """Cheap to make and to pickle: attributes that begin with an underscore are loaded anew in each process."""

    reads_facts = False

    def annotate(self, documents: Sequence[Document], rank: int | None = None) -> list[Outcome]:
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """Whatever decides the output, as JSON values. Work is reused only while it stays the same."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in sorted(vars(self).items()) if not name.startswith("_")}

    def __call__(self, batch: Mapping[str, Any], rank: int | None = None) -> dict[str, Any]:
        """The `facts` column for a batch with `text` and, optionally, `title`."""
        return self._map(batch, lambda documents: self.annotate(documents, rank))

    def _map(self, batch: Mapping[str, Any], annotate: Callable[[list[Document]], list[Outcome]]) -> dict[str, Any]:
        if not isinstance(batch, Mapping) or any(hasattr(batch.get(name), "dtype") for name in ("text", "facts")):
            raise CoLMLMError(f"{type(self).__name__} takes plain lists. Map over dataset.with_format(None).")
        needed = ["text", "facts"] if self.reads_facts else ["text"]
        if missing := [name for name in needed if name not in batch]:
            remedy = "Rename the column that has it." if "text" in missing else "Map a SpanAnnotator first."
            raise CoLMLMError(f'The batch has no "{missing[0]}" among its columns {list(batch)}. {remedy}')
        if batch["text"] is None or isinstance(batch["text"], str):
            raise CoLMLMError(f"{type(self).__name__} takes batches. Give map() batched=True.")
        columns = {name: list(batch[name]) for name in [*needed, "title"] if name in batch}
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        documents = [
            parse_document({**row, "text": row["text"] or ""}, f"Row {number} of the batch")
            for number, row in enumerate(rows, 1)
        ]
        return {"facts": _FactsColumn([*map(Fact.as_row, one.document.facts or ())] for one in annotate(documents))}
