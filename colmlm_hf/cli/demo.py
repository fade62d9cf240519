"""`colmlm demo`: the main job from start to end, on invented documents. Every answer shown is computed."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from colmlm_hf.cli.forgetting import describe_findings, describe_outcome
from colmlm_hf.cli.options import Device, DeviceOption, Dtype, DtypeOption, JsonOption, load
from colmlm_hf.cli.output import describe_answer, describe_completion, describe_fact, progress_bar, show
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.indexing.readers import read_corpus
from colmlm_hf.knowledge.files import check_unused
from colmlm_hf.knowledge.records import Record
from colmlm_hf.resources import DEMO_DOCUMENTS

_PROMPT, _NEW_VALUE = "The cellist Tessa Orlan was born in the town of", "Port Ellery"
_QUESTIONS = (
    "Who designed the Brennick Viaduct?",
    "When was Tessa Orlan's quartet founded?",
    "How many days of leave do Quillfeather employees get?",
)
_UNANSWERABLE = "When was the Halloway Observatory built?"


class _Demo:
    def __init__(self, model: Any, tokenizer: Any, base: KnowledgeBase, as_json: bool) -> None:
        self.model, self.tokenizer, self.base, self.as_json = model, tokenizer, base, as_json

    def heading(self, text: str) -> None:
        if not self.as_json:
            show(f"\n== {text}\n")

    def report(self, step: str, result: Record, describe: Callable[[Record], str]) -> None:
        show(json.dumps({"step": step, **result}) if self.as_json else describe(result))

    def ask(self, *questions: str) -> list[Record]:
        answers = self.model.ask(questions, self.base)
        for answer in answers:
            self.report("ask", answer, lambda result: f"{result.question}\n  {describe_answer(result)}")
        return answers

    def generate(self, lookup: str = "auto") -> Record:
        from colmlm_hf.generation.completion import complete

        options = {"knowledge_base": self.base, "lookup": lookup, "max_new_tokens": 20, "stop_strings": [".", ","]}
        (result,) = complete(self.model, self.tokenizer, [_PROMPT], 1, **options)
        self.report("generate", Record(result, lookup=lookup), describe_completion)
        return result

    def run(self) -> None:
        self.heading("Index invented documents, which no model can know")
        documents = read_corpus(DEMO_DOCUMENTS)
        with progress_bar("Indexing", counted=False) as progress:
            added = self.base.add_documents(documents, progress)
        titles = "; ".join(document.title for document in documents)
        self.report("index", added, lambda result: f"{result.added_facts} facts about: {titles}")

        self.heading("Ask, and get each answer with its source")
        self.ask(*_QUESTIONS, _UNANSWERABLE)

        self.heading("Generate with lookups off: the model can only guess")
        self.generate("off")
        self.heading("Generate with lookups")
        fact_id = _cited(self.generate()).fact_id

        self.heading("Edit that fact, with no training, and generate again")
        self.report("edit", self.base.edit(fact_id, _NEW_VALUE), lambda fact: f"Edited:{describe_fact(fact)}")
        self.generate()

        self.heading(f"Forget a fact, with every copy of it: {_QUESTIONS[0]}")
        forgotten = self.base.forget(_QUESTIONS[0])
        self.report("forget", forgotten, lambda result: f"{describe_findings(result)}\n{describe_outcome(result)}")

        self.heading("Now with your own text")
        if not self.as_json:
            show('colmlm index notes.txt --kb my-kb\ncolmlm ask --kb my-kb "Your question?"')


def _cited(result: Record) -> Record:
    for lookup in result.lookups:
        if lookup.hit:
            return lookup
    raise CoLMLMError("The starter found no fact where the demo needs one. Try again with --dtype float32.")


def demo(
    kb: Annotated[Path | None, typer.Option("--kb", help="Keep the demo's base in this new folder.")] = None,
    device: DeviceOption = Device.auto,
    dtype: DtypeOption = Dtype.auto,
    as_json: JsonOption = False,
) -> None:
    """Index a few invented documents, answer with citations, edit a fact, forget another, and answer again."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = check_unused(kb or Path(scratch))
        model, tokenizer = load(None, device, dtype)
        _Demo(model, tokenizer, KnowledgeBase.create(folder, model, tokenizer), as_json).run()
