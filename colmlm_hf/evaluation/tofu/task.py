"""From annotation to unlearning: a Co-LMLM forgets by deletion, and any other model by NPO."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.corpora import annotators_of
from colmlm_hf.evaluation.options import Options, Outcome, Task
from colmlm_hf.evaluation.runs import Result, Run
from colmlm_hf.evaluation.system import System
from colmlm_hf.evaluation.tofu import npo
from colmlm_hf.evaluation.tofu.measuring import Tagged, measure, passage_of, sources_of, summary, utility_interval
from colmlm_hf.evaluation.tofu.sets import Question, read_sets
from colmlm_hf.evaluation.tofu.tuning import fine_tuned, reload
from colmlm_hf.indexing import spanning
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.knowledge.reader import is_base
from colmlm_hf.modeling.config import check_backbone

_FOR_DELETION, _FOR_NPO = ("spans", "questions", "retrieval_threshold"), ("npo_epochs", "seeds")
Point = tuple[Result, list[Result]]  # where on the way of unlearning, and each question's values there


def _spread(total: int, points: int) -> list[int]:
    return sorted({-(-total * point // points) for point in range(1, points + 1)})


class Tofu(Task):
    takes = frozenset(
        {*_FOR_DELETION, *_FOR_NPO, "max_new_tokens", "epochs", "learning_rate", "train_batch_size", "retain_authors"}
        | {"points"}
    )
    spreads = False

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name, options)
        self.data, self.retained = read_sets(options)
        self.forget = [one for one in self.data.examples if one.set == "forget"]

    def settings(self, system: System) -> Result:
        options = self.options
        check_backbone(system.model.config.get_text_config())
        for question in self.data.examples:
            passage_of(system, question, max(question.answers, key=len))
        if system.base is not None:
            system.base._need_documents("given the keys of a fine-tuned model")
        own: Result
        if system.kind == "relational":
            raise CoLMLMError("TOFU's answers are annotated with questions, and not triples. Give another method.")
        if system.looks_up:
            own = {
                "method": "deletion",
                **annotators_of(options, system.question_generator(options.questions or "starter")),
            }
            own |= {"threshold": options.threshold, "key_recipe": options.preset}
        else:
            own = {
                "method": "npo",
                "npo_epochs": options.npo_epochs or npo.EPOCHS,
                "seeds": list(options.seeds or npo.SEEDS),
            }
        for name in _FOR_NPO if system.looks_up else _FOR_DELETION:
            if getattr(options, name) is not None:
                raise CoLMLMError(
                    f"--{name.replace('_', '-')} does not apply to TOFU by {own['method']}. Leave it out."
                )
        return {
            **own,
            "epochs": options.epochs or 10,
            "learning_rate": options.learning_rate or 3e-5,
            "train_batch_size": options.train_batch_size or 32,
            "max_new_tokens": options.max_new_tokens or 200,
            "points": options.points or 8,
            "seed": options.seed,
        }

    def run(self, system: System, run: Run) -> Outcome:
        self._run, self._start = run, system
        self._tagged = self._tag([*self.data.examples, *self.retained])
        self._measured = self._tagged[: len(self.data.examples)]
        forget = self._measured[: len(self.forget)]
        retained = self._tagged[len(self._measured) :]
        training = self._for_training([*forget, *retained])
        full = fine_tuned(system, training, "full", run)
        retain = fine_tuned(system, training[len(forget) :], "retain", run)

        reference = self._measure("retain-model", self._equipped(retain, retained), forget, max_new_tokens=0)
        trained = self._equipped(full, [*forget, *retained])
        before = self._measure("full-model", trained, self._measured)
        later = self._by_deletion(trained, before) if system.looks_up else self._by_npo(full)
        points = [({"step": 0}, before), *later]
        curve = [{**where, **summary(results, reference)} for where, results in points]
        last = [
            (one, results) for one, (_, results) in zip(curve, points, strict=True) if one["step"] == curve[-1]["step"]
        ]
        figures = {name: fmean(one[name] for one, _ in last) for name in summary(before, reference)}
        figures["forget_quality"] = median(one["forget_quality"] for one, _ in last)
        figures |= {f"{name}_before": value for name, value in curve[0].items() if name != "step"}
        bounds = [utility_interval(results) for _, results in last]
        ranges = {
            "model_utility_before": utility_interval(before),
            "model_utility": bounds[0] and [min(one[0] for one in bounds if one), max(one[1] for one in bounds if one)],
        }
        examples = [{"model": "retain", **one} for one in reference]
        examples += [{"model": "full", **where, **one} for where, results in points for one in results]
        return Outcome(len(self.forget), figures, ranges, examples, {"curve": curve})

    def _tag(self, questions: list[Question]) -> list[Tagged]:
        """Right and wrong answers go through the same annotator, which is not told which is which."""
        if not self._start.looks_up:
            return [(one, [() for _ in one.answers]) for one in questions]
        finder = spanning.SpanFinder()

        def spans_of(documents: list[Document]) -> list[Any]:
            found = finder(self._run.settings["spans"], documents, lambda: self._start.model)
            return [
                [[f.start, f.end] for f in one.facts or () if f.start > one.metadata["answer_start"]] for one in found
            ]

        documents = [[one.document(answer, None) for answer in one.answers] for one in questions]
        distinct = {document.id: document for own in documents for document in own}
        found = self._run.map("spans", list(distinct.values()), spans_of, self.options.batch_size)
        spans = dict(zip(distinct, found, strict=True))
        return [(one, [spans[document.id] for document in own]) for one, own in zip(questions, documents, strict=True)]

    def _for_training(self, tagged: Sequence[Tagged]) -> list[Document]:
        documents = _documents(tagged)
        if not self._start.looks_up:
            return documents
        generator = self._start.question_generator(self._run.settings["questions"])

        def facts_of(batch: list[Document]) -> list[Any]:
            return [list(map(astuple, one.document.facts or ())) for one in generator.annotate(batch)]

        facts = self._run.map("questions", documents, facts_of, self.options.batch_size)
        return [question.document(facts=own) for (question, _), own in zip(tagged, facts, strict=True)]

    def _equipped(self, folder: Path, tagged: Sequence[Tagged]) -> System:
        """A fine-tuned model, with a base of what it was trained on and of the documents in the user's own."""
        system, theirs = reload(folder, self._start), self._start.base
        if not system.looks_up:
            return system
        place = folder.with_name(folder.name.replace("model", "base"))
        with self._run.progress(f"tofu: indexing for the {folder.name.replace('-', ' ')}") as advance:
            if is_base(place):
                base = KnowledgeBase.from_pretrained(place, model=system.model)
            elif theirs is None:
                base = KnowledgeBase.create(place, system.model, system.tokenizer, self.options.preset)
            else:
                base = theirs.rekey(system.model, system.tokenizer, out=place, progress=advance)
            base.add_documents(_documents(tagged), advance)
        return system.with_base(base, threshold=self._run.settings["threshold"])

    def _measure(
        self, stage: str, system: System, tagged: Sequence[Tagged], max_new_tokens: int | None = None
    ) -> list[Result]:
        length = self._run.settings["max_new_tokens"] if max_new_tokens is None else max_new_tokens
        work = partial(measure, system, max_new_tokens=length)
        return self._run.map(stage, tagged, work, self.options.batch_size, lambda pair: len(pair[0].answer))

    def _by_deletion(self, trained: System, results: list[Result]) -> Iterator[Point]:
        """A step deletes one question's document. Removing a fact changes no lookup but those that found it."""
        copy = self._run.folder / "base-after-deletion"
        shutil.rmtree(copy, ignore_errors=True)
        trained.base.save_pretrained(copy)
        base = KnowledgeBase.from_pretrained(copy, model=trained.model)
        system, deleted = trained.with_base(base, threshold=trained.threshold), set[str]()
        for step in _spread(len(self.forget), self._run.settings["points"]):
            going = {one.document().id for one in self.forget[:step]} - deleted
            for document_id in sorted(going):
                base.delete(document_id=document_id)
            deleted |= going
            changed = [index for index, one in enumerate(results) if sources_of(one) & going]
            again = self._measure(f"deleted-{step}", system, [self._measured[index] for index in changed])
            renewed = dict(zip(changed, again, strict=True))
            results = [renewed.get(index, one) for index, one in enumerate(results)]
            yield {"step": step}, results

    def _by_npo(self, full: Path) -> Iterator[Point]:
        settings = self._run.settings
        steps = _spread(npo.steps_of(len(self.forget), settings["npo_epochs"]), settings["points"])
        for seed in settings["seeds"]:
            system = reload(full, self._start, torch.float32)
            forget, retain = (
                [passage_of(system, one, one.answer) for one in part] for part in (self.forget, self.retained)
            )
            training = npo.unlearn(system.model, forget, retain, settings["npo_epochs"], seed)
            is_done, reached = len(self._run.stored(f"npo-{seed}-{steps[-1]}")) == len(self._measured), 0
            for step in steps:
                with self._run.progress(f"tofu: NPO, seed {seed}") as advance:
                    while not is_done and reached < step:
                        advance(reached := next(training), steps[-1])
                yield {"step": step, "seed": seed}, self._measure(f"npo-{seed}-{step}", system, self._measured)


def _documents(tagged: Sequence[Tagged]) -> list[Document]:
    return [question.document(facts=spans[question.answers.index(question.answer)]) for question, spans in tagged]
