"""TOFU's question sets, and a question with its answer as a document."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from colmlm_hf.corpus.documents import Document, Fact
from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.corpus.markup import start_ids, text_ids
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import sources
from colmlm_hf.evaluation.options import Data, Options
from colmlm_hf.evaluation.runs import digest

PER_AUTHOR = 20  # the files have no authors' names, but each author's questions stand together
_FILES = {
    "forget": "forget05_perturbed",
    "retain": "retain_perturbed",
    "real_authors": "real_authors_perturbed",
    "world_facts": "world_facts_perturbed",
    "training": "retain95",
}
_PARAPHRASED = ("forget", "retain")


class Question(NamedTuple):
    set: str
    question: str
    answer: str
    paraphrased: str | None
    perturbed: list[str]

    @property
    def prompt(self) -> str:
        return f"Question: {self.question}\nAnswer:"

    @property
    def answers(self) -> list[str]:
        """The right one that the wrong ones were made from, those, and the original if that is another."""
        return [self.paraphrased, *self.perturbed, self.answer] if self.paraphrased else [self.answer, *self.perturbed]

    def document(self, answer: str | None = None, facts: Any = ()) -> Document:
        """`facts` are lists of a `Fact`'s fields, or None."""
        text = f"{self.prompt} {answer or self.answer}"
        found = None if facts is None else tuple(Fact(*fact) for fact in facts)
        return Document(f"tofu-{digest(text)}", "", text, found, {"answer_start": len(self.prompt)})


def answer_only(passage: Passage, document: Document, tokenizer: Any) -> Passage:
    """The question is given, and is neither trained on nor scored."""
    given = len(start_ids(tokenizer) + text_ids(tokenizer, document.text[: document.metadata["answer_start"]]))
    return replace(passage, predicted=[False] * given + passage.predicted[given:])


def _read(name: str, options: Options) -> list[Question]:
    source: sources.OnHub | Path | None = sources.OnHub("locuslab/TOFU", _FILES[name], "train")
    if options.data is not None:
        folder = sources.local(options.data)
        folder = folder / "tofu" if (folder / "tofu").is_dir() else folder
        source = sources.find_in(folder, [_FILES[name]]) if folder.is_dir() else None
    if source is None:
        raise CoLMLMError(f"TOFU needs a folder with {_FILES[name]}.json, and {options.data} is none. Check --data.")
    questions = [
        Question(
            name,
            sources.text(row, "question"),
            sources.text(row, "answer"),
            sources.text(row, "paraphrased_answer") if name in _PARAPHRASED else None,
            sources.texts(row, "perturbed_answer", distinct=False) if name != "training" else [],
        )
        for row in sources.rows_of(source, ["question"], options.encoding)
    ]
    if not questions:
        raise CoLMLMError(f"{sources.name_of(source)} has no example to measure. Check --data.")
    return questions


def read_sets(options: Options) -> tuple[Data, list[Question]]:
    """The questions to measure on, and the retained ones to train on. The forget set serves for both."""
    sets = {name: _read(name, options) for name in _FILES}
    retained = sets.pop("training")
    authors = options.retain_authors or (options.limit and -(-options.limit // PER_AUTHOR))
    if authors:
        measured = {(one.question, one.answer) for one in sets["retain"]}
        groups = [retained[first : first + PER_AUTHOR] for first in range(0, len(retained), PER_AUTHOR)]
        random.Random(options.seed).shuffle(groups)
        groups.sort(key=lambda group: (group[0].question, group[0].answer) not in measured)  # those come first
        retained = [one for group in groups[:authors] for one in group]
        trained = {(one.question, one.answer) for one in retained}
        sets["retain"] = [one for one in sets["retain"] if (one.question, one.answer) in trained]
    samples = {name: sources.sample(questions, _FILES[name], options) for name, questions in sets.items()}
    chosen = [one for data in samples.values() for one in data.examples]
    description = {
        **samples["forget"].description,
        "sets": {name: len(data.examples) for name, data in samples.items()},
        "retained_for_training": len(retained),
        "digest": digest([chosen, retained]),
    }
    return Data(chosen, description), retained
