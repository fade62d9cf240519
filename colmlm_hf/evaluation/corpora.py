"""The documents that perplexity is measured on, and their windows with blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from colmlm_hf.annotation.questions import QuestionGenerator
from colmlm_hf.annotation.rules import RULES
from colmlm_hf.annotation.spans import SpanAnnotator
from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import sources
from colmlm_hf.evaluation.options import CORPUS, Options, Task
from colmlm_hf.evaluation.runs import Result
from colmlm_hf.evaluation.system import System
from colmlm_hf.hub.download import is_hub_id
from colmlm_hf.indexing import spanning
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.indexing.readers import ReadOptions
from colmlm_hf.indexing.readers.finding import stream_documents
from colmlm_hf.knowledge.reader import is_base
from colmlm_hf.knowledge.rows import all_documents


class _Corpus(NamedTuple):
    repo_id: str
    subset: str
    sample: int
    among_first: int


_CORPORA = {
    "simple-wiki": _Corpus("wikimedia/wikipedia", "20231101.simple", 1000, 250_000),
    # The paper's held-out documents are not named. This crawl is later than the sample that the recipe trains on.
    "fineweb-edu": _Corpus("HuggingFaceFW/fineweb-edu", "CC-MAIN-2025-26", 895, 20_000),
}
_WINDOW = 2048  # half of the paper's context, which leaves the other half to blocks


def documents_in(source: str, options: ReadOptions) -> Iterator[Document]:
    """Those of a knowledge base, or of whatever `colmlm index` reads. `org/name:subset` names a data set's subset."""
    if is_base(source):
        base = KnowledgeBase.from_pretrained(source)
        base._need_documents("read as a corpus")
        return (document.plain() for batch in all_documents(base._store) for document in batch)
    repo_id, _, subset = source.partition(":")
    if subset and is_hub_id(repo_id):
        return stream_documents(repo_id, replace(options, subset=subset))
    return stream_documents(source, options)


def windows(system: System, document: Document, max_length: int | None = None) -> list[Passage]:
    """With each fact's answer in its block. They are cut by the plain text alone, so every system has the same."""
    fact = system.control.fact
    values = [one.answer or document.text[one.start : one.end] for one in document.facts or ()]
    (whole,) = system.encoder(2**62).document(document, values, eos=True)
    tokens, passages = zip(whole.ids, whole.predicted, strict=True), []
    for plain in system.encoder(window_of(system, max_length)).document(replace(document, facts=()), eos=True):
        given = plain.predicted.index(True)  # a later window repeats the title
        passage = Passage(plain.ids[:given], plain.predicted[:given])
        for place in range(given, len(plain.ids)):
            for token, predicted in tokens:
                is_text = predicted and token != fact
                passage.extend([token], predicted and not (is_text and place == 0))
                if is_text:
                    break
        passages.append(passage)
    return passages


def window_of(system: System, max_length: int | None) -> int:
    if max_length and max_length > system.context_length:
        raise CoLMLMError(f"--max-length is over the model's context of {system.context_length} tokens. Lower it.")
    return max_length or min(_WINDOW, system.context_length // 2)


def annotators_of(options: Options, generator: QuestionGenerator | None) -> Result:
    """As settings, with their weights' digests, since a folder may have been trained again."""
    spans = spanning.checked_name(options.spans or spanning.DEFAULT)
    weights = (generator.identity() if generator else {}) | ({} if spans == RULES else SpanAnnotator(spans).identity())
    return {"spans": spans, "questions": generator.model if generator else "none", "annotators": weights}


class CorpusTask(Task):
    takes = frozenset({"subset", "split", "spans", "questions", "max_length"})

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name, options)
        source = options.data or "simple-wiki"
        reading = ReadOptions(encoding=options.encoding, split=options.split, subset=options.subset)
        if source in _CORPORA and not Path(source).exists():
            corpus = _CORPORA[source]
            reading = replace(reading, subset=options.subset or corpus.subset)
            documents = islice(documents_in(corpus.repo_id, reading), corpus.among_first)
            options = replace(options, limit=options.limit or corpus.sample)
        else:
            most = _CORPORA["simple-wiki"].among_first if options.limit and is_hub_id(source) else None
            documents = islice(documents_in(source, reading), most)
        name = sources.short_name(source)
        self.data = sources.sample((one for one in documents if one.text.strip()), name, options, _content)

    @classmethod
    def reads(cls, name: str, options: Options) -> str:
        return CORPUS

    def settings(self, system: System) -> Result:
        settings: Result = {"max_length": window_of(system, self.options.max_length)}
        if system.looks_up and any(document.facts is None for document in self.data.examples):
            settings |= annotators_of(
                self.options, None if self.options.questions == "none" else self._generator(system)
            )
        elif self.options.spans or self.options.questions:
            reason = "the rows have their facts" if system.looks_up else "this model reads no blocks"
            raise CoLMLMError(f"--spans and --questions do not apply, since {reason}. Leave them out.")
        return settings

    @cached_property
    def _finder(self) -> spanning.SpanFinder:
        return spanning.SpanFinder()

    def _generator(self, system: System) -> QuestionGenerator:
        if "_questions" not in vars(self):
            self._questions = system.question_generator(self.options.questions or "starter")
        return self._questions

    def annotated(self, system: System, documents: Sequence[Document], settings: Result) -> list[Document]:
        """Rows that bring their facts are left as they are."""
        bare = [document for document in documents if document.facts is None]
        if not bare or not system.looks_up:
            return list(documents)
        found = self._finder(settings["spans"], bare, lambda: system.model)
        if settings["questions"] != "none":
            found = self._generator(system)._fill(found)
        done = iter(found)
        return [next(done) if document.facts is None else document for document in documents]


def _content(document: Document) -> list[object]:
    return [document.content_hash(), [fact.answer for fact in document.facts or ()]]
