"""Documents and their facts, and the check of a corpus row."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

from colmlm_hf.corpus.queries import query_of
from colmlm_hf.errors import CoLMLMError

CORPUS_VERSION = 1  # of a row. One without the field has this first form
INCOMPLETE = "annotation_incomplete"  # in the metadata of a document that is still to be annotated in part
UNANSWERABLE = "unanswerable"  # in the metadata: questions on the document's subject that it does not answer
START = "…"  # ends a fact's `question` that is a sentence start
TRIPLE = ("subject", "relation")
MAX_VALUE_CHARACTERS = 1000
MAX_DOCUMENT_CHARACTERS = 20_000_000


@dataclass(frozen=True)
class Fact:
    """The span `text[start:end]` of a document.

    `question` and the paraphrase `answer` matter to training and to Asker's keys; `subject` and `relation` to Rel-LMLM.
    """

    start: int
    end: int
    question: str | None = None
    answer: str | None = None
    subject: str | None = None
    relation: str | None = None

    def as_row(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value or name not in TRIPLE}


@dataclass(frozen=True)
class Document:
    """`facts` are in order and do not overlap; None means that nobody has looked for spans yet."""

    id: str
    title: str
    text: str
    facts: tuple[Fact, ...] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def unanswerable(self) -> list[str]:
        questions = self.metadata.get(UNANSWERABLE) or []
        if not isinstance(questions, list) or not all(isinstance(one, str) and one.strip() for one in questions):
            raise CoLMLMError(f'Document {self.id!r}: "{UNANSWERABLE}" in its metadata must be a list of questions.')
        return questions

    def content_hash(self, method: str = "colmlm") -> str:
        """Of all that decides its keys in a base of `method`."""
        spans = None if self.facts is None else [(fact.start, fact.end) for fact in self.facts]
        queries = [query_of(fact, method) for fact in self.facts or ()]
        return _digest([self.title, self.text, spans, *(queries if any(queries) else ())])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def content_id(title: str, text: str) -> str:
    return _digest([title, text])[:12]


def check_text(text: Any, name: str) -> str:
    """`text` if it is a string that a tokenizer and SQLite can take."""
    if not isinstance(text, str):
        raise CoLMLMError(f"{name} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CoLMLMError(f"{name} is not valid Unicode at character {error.start}. Remove that character.") from None
    return text


def check_value(value: str) -> str:
    if not check_text(value, "A value").strip():
        raise CoLMLMError("A value cannot be blank. To remove a fact, delete it.")
    if len(value) > MAX_VALUE_CHARACTERS:
        raise CoLMLMError(f"A value has {len(value)} characters, over the limit of {MAX_VALUE_CHARACTERS}. Shorten it.")
    return value


def check_facts(document: Document, where: str, needs: Sequence[str] = ("question",)) -> None:
    for fact in document.facts or ():
        if name := next((name for name in needs if not (getattr(fact, name) or "").strip()), None):
            raise CoLMLMError(
                f'{where}: the fact at {fact.start}:{fact.end} has no "{name}". Training needs one for every fact; '
                f"`colmlm annotate{' --triples' * (name in TRIPLE)}` adds those that are missing."
            )


def parse_document(row: Any, where: str) -> Document:
    """Check a corpus row. `where` names it in errors, such as "notes.jsonl, line 3"."""
    if isinstance(row, Document):
        return row
    try:
        return _parse(row)
    except CoLMLMError as error:
        raise CoLMLMError(f"{where}: {error}") from None


def _parse(row: Any) -> Document:
    if not isinstance(row, Mapping):
        raise CoLMLMError(f'expected an object such as {{"text": "..."}}, not {type(row).__name__}.')
    if type(version := row.get("format_version")) is int and version > CORPUS_VERSION:
        raise CoLMLMError(
            f"the row has format {version}, and this code reads up to {CORPUS_VERSION}. Upgrade colmlm-hf."
        )
    if row.get("text") is None:
        raise CoLMLMError(f'no "text" among the fields {list(row)}. Put the document in "text".')
    text = check_text(row["text"], '"text"')
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise CoLMLMError(
            f"the text has {len(text):,} characters, over the limit of {MAX_DOCUMENT_CHARACTERS:,}. Split it."
        )
    title = _label(row, "title")
    facts = None if row.get("facts") is None else _parse_facts(row["facts"], text)
    metadata = row.get("metadata") or {}
    try:
        metadata = json.loads(json.dumps({**metadata}, allow_nan=False))
    except (TypeError, ValueError):
        raise CoLMLMError('"metadata" must be an object of plain JSON values.') from None
    return Document(_label(row, "id") or content_id(title, text), title, text, facts, metadata)


def _label(row: Mapping[str, Any], name: str) -> str:
    value = row.get(name)
    if value is None:
        return ""
    return str(value) if type(value) in (int, float) else check_text(value, f'"{name}"')


def _parse_facts(items: Any, text: str) -> tuple[Fact, ...]:
    if not isinstance(items, list | tuple):
        raise CoLMLMError('"facts" must be a list of {"start": ..., "end": ...}.')
    facts = sorted((_parse_fact(item, text) for item in items), key=lambda fact: fact.start)
    for one, other in pairwise(facts):
        if other.start < one.end:
            raise CoLMLMError(f"the spans {one.start}:{one.end} and {other.start}:{other.end} overlap. Keep one.")
    return tuple(facts)


def _parse_fact(item: Any, text: str) -> Fact:
    if not isinstance(item, Mapping) or any(type(item.get(name)) is not int for name in ("start", "end")):
        raise CoLMLMError(f'the fact {item!r} needs whole numbers as "start" and "end".')
    start, end = item["start"], item["end"]
    if not 0 <= start < end <= len(text) or text[start:end].isspace():
        raise CoLMLMError(
            f"the span {start}:{end} is blank or outside the text of {len(text)} characters. "
            'Give character offsets into "text".'
        )
    span = check_value(text[start:end])
    start, end = end - len(span.lstrip()), start + len(span.rstrip())
    return Fact(start, end, *(_label(item, name) or None for name in ("question", "answer", *TRIPLE)))
