"""The RAG baseline of the paper's appendix A.8: BM25's best four passages of 100 words go before the prompt."""

import hashlib
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import bm25s
import Stemmer

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.corpora import documents_in
from colmlm_hf.evaluation.options import Options
from colmlm_hf.evaluation.runs import Result, Run
from colmlm_hf.evaluation.sources import short_name
from colmlm_hf.indexing.readers import ReadOptions

logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets DEBUG for itself

_WORDS, _TOP = 100, 4
_INSTRUCTION = "Use the documents below to answer the question, or to continue the text. Documents:"


def passages_of(documents: Iterable[Document], words: int) -> Iterator[str]:
    for document in documents:
        own = document.text.split()
        for first in range(0, len(own), words):
            yield f"{document.title}\n{' '.join(own[first : first + words])}".lstrip()


def _terms(texts: Sequence[str], as_ids: bool) -> Any:
    stemmer = Stemmer.Stemmer("english")
    return bm25s.tokenize(list(texts), stopwords="en", stemmer=stemmer, return_ids=as_ids, show_progress=False)


def index_of(passages: Sequence[str]) -> Any:
    terms = _terms(passages, as_ids=True)
    if not any(terms.ids):
        raise CoLMLMError("The documents to search have no words. Give a corpus with text.")
    index = bm25s.BM25()
    index.index(terms, show_progress=False)
    return index


def best(index: Any, queries: Sequence[str], count: int) -> list[list[Any]]:
    """Passages, or their numbers if the index was not loaded with them."""
    count = min(count, index.scores["num_docs"])
    return index.retrieve(_terms(queries, as_ids=False), k=count, show_progress=False).documents.tolist()


class Rag:
    """The index is built once for all runs in the same `--out`, and memory-mapped by each process."""

    def __init__(self, source: str, instruction: str) -> None:
        self._source, content, count = source, hashlib.sha256(), 0
        for count, passage in enumerate(self._passages(), 1):  # noqa: B007
            content.update(passage.encode() + b"\0")
        if not count:
            raise CoLMLMError(f"{source} has no text to retrieve. Check --rag.")
        self.description: Result = {"name": short_name(source), "passages": count, "digest": content.hexdigest()[:16]}
        self.description["instruction"] = instruction

    @classmethod
    def of(cls, options: Options) -> "Rag | None":
        instruction = _INSTRUCTION if options.rag_instruction is None else options.rag_instruction
        return None if options.rag is None else cls(options.rag, instruction)

    def _passages(self) -> Iterator[str]:
        return passages_of(documents_in(self._source, ReadOptions()), _WORDS)

    def open(self, run: Run) -> None:
        from filelock import FileLock

        folder = run.folder.with_name(f"passages-{self.description['digest']}")
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                draft, passages = folder.with_suffix(".partial"), list(self._passages())
                shutil.rmtree(draft, ignore_errors=True)
                index_of(passages).save(draft, corpus=[{"text": one} for one in passages], show_progress=False)
                draft.rename(folder)
        self._index = bm25s.BM25.load(folder, load_corpus=True, mmap=True, show_progress=False)

    def __call__(self, queries: Sequence[str]) -> list[list[str]]:
        return [[passage["text"] for passage in found] for found in best(self._index, queries, _TOP)]

    def prompt(self, passages: Sequence[str], prompt: str) -> str:
        return "\n".join([self.description["instruction"], *passages, "", prompt])
