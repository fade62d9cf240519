"""The sets that answers are measured on. Nothing may be trained or tuned on them."""

import random
from pathlib import Path
from typing import NamedTuple

from measuring import read_rows

from colmlm_hf.corpus.documents import Document
from colmlm_hf.indexing.readers import read_documents

WORKPLACE = Path(__file__).parent / "workplace"
_SQUAD_PARAGRAPHS = 250


class Probe(NamedTuple):
    question: str
    answers: list[str]  # none if the documents do not answer it
    document_id: str = ""
    start: str = ""
    kind: str = ""


class QuestionSet(NamedTuple):
    name: str
    documents: list[Document]
    probes: list[Probe]


def is_right(output: str | None, answers: list[str]) -> bool:
    """The paper's rule: an answer occurs, ignoring case, in the first 100 characters. A line break is a space."""
    text = " ".join((output or "")[:100].lower().split())
    return any(" ".join(answer.lower().split()) in text for answer in answers)


def leads(folder: Path) -> QuestionSet:
    rows = read_rows(folder / "questions.jsonl")
    probes = [Probe(row["question"], row["answers"], row["document_id"], row["sentence_start"]) for row in rows]
    return QuestionSet("leads", read_documents(str(folder / "documents.jsonl")), probes)


def squad(path: Path) -> QuestionSet:
    import pyarrow.parquet as pq

    rows = pq.read_table(path).to_pylist()
    chosen = random.Random(0).sample(sorted({(row["title"], row["context"]) for row in rows}), _SQUAD_PARAGRAPHS)
    documents = {
        text: Document(str(number), title.replace("_", " "), text) for number, (title, text) in enumerate(chosen)
    }
    probes = [
        Probe(row["question"], row["answers"]["text"], documents[row["context"]].id)
        for row in rows
        if row["context"] in documents
    ]
    return QuestionSet("squad", list(documents.values()), probes)


def workplace() -> QuestionSet:
    rows = read_rows(WORKPLACE / "questions.jsonl") + read_rows(WORKPLACE / "unanswerable.jsonl")
    probes = [Probe(row["question"], row.get("answers", []), kind=row.get("kind", "")) for row in rows]
    return QuestionSet("workplace", read_documents(str(WORKPLACE / "files")), probes)
