"""The starter and its peers side by side: python benchmarks/answers.py --leads DATA --squad FILE --work runs/answers

DATA holds documents.jsonl and questions.jsonl, and FILE is SQuAD's validation set. Bases and outputs are kept under
--work, and a second run picks up where the first stopped. Times are taken anew, one question at a time and in turns.
"""

import argparse
import json
import random
import shutil
import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import peers
import question_sets
from measuring import hardware, in_turns
from question_sets import Probe, QuestionSet, is_right

from colmlm_hf import KnowledgeBase
from colmlm_hf.generation.completion import complete
from colmlm_hf.modeling.key_space import recipe_of
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.modeling.states import question_queries
from colmlm_hf.resources import STARTER

OURS = ("starter", "paper-keys")
READERS, GENERATORS = ("bm25-reader", "dense-reader"), ("closed-book", "bm25-backbone")
_TIMED, _NEW_TOKENS = 8, 16
_OTHER_THRESHOLDS = (0.1, 0.2, 0.6)  # to show what the choice costs, not to make it


class Contest:
    def __init__(self, data: QuestionSet, options: argparse.Namespace, load: Callable[[], tuple[Any, Any]]) -> None:
        self.data, self.options, self.load, self.work = data, options, load, options.work / data.name
        self.work.mkdir(parents=True, exist_ok=True)
        self.stated = [probe for probe in data.probes if probe.answers]

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        if not (path := self.work / f"{name}.json").exists():
            path.write_text(json.dumps(compute()), encoding="utf-8")
        return json.loads(path.read_bytes())

    def base(self, name: str) -> KnowledgeBase:
        def index() -> float:
            shutil.rmtree(self.work / name, ignore_errors=True)
            base = KnowledgeBase.create(self.work / name, *self.load(), "paper" if name == "paper-keys" else None)
            began = time.perf_counter()
            base.add_documents([{"id": one.id, "title": one.title, "text": one.text} for one in self.data.documents])
            return time.perf_counter() - began

        self.kept(f"{name}-index", index)
        return KnowledgeBase.from_pretrained(self.work / name)

    def asking(self, base: KnowledgeBase) -> peers.System:
        return lambda questions: [result.answer for result in self.load()[0].ask(questions, base)]

    @cached_property
    def passages(self) -> list[str]:
        return list(peers.passages(self.data.documents))

    def system(self, name: str, are_questions: bool = True) -> peers.System:
        if name in OURS and are_questions:
            return self.asking(self.base(name))
        if name in OURS:
            options = {"knowledge_base": self.base(name), "max_new_tokens": _NEW_TOKENS, "do_sample": False}
            return lambda starts: [result.text for result in complete(*self.load(), starts, 32, **options)]
        if name == "closed-book":
            return peers.with_backbone(None, are_questions)
        retrieve = (peers.dense if name == "dense-reader" else peers.bm25)(self.passages)
        return peers.with_reader(retrieve) if name in READERS else peers.with_backbone(retrieve, are_questions)

    def without_documents(self, name: str) -> list[str | None]:
        """A key depends on its own document alone, so deleting the probed ones equals never indexing them."""
        shutil.rmtree(folder := self.work / "without", ignore_errors=True)
        base = KnowledgeBase.from_pretrained(shutil.copytree(self.work / name, folder))
        for document_id in {probe.document_id for probe in self.stated}:
            base.delete(document_id=document_id)
        return self.asking(base)([probe.question for probe in self.stated])

    def details(self, name: str) -> dict[str, float]:
        """Where our answers are lost: at the spans, at the keys, at the ranker, or at the threshold."""
        base, (model, tokenizer) = self.base(name), self.load()
        values: dict[str, list[str]] = {}
        for fact in base.list_facts():
            values.setdefault(fact.document_id if self.stated[0].document_id else "", []).append(fact.value)
        covered = mean(
            any(is_right(value, one.answers) for value in values.get(one.document_id, [])) for one in self.stated
        )
        questions = [probe.question for probe in self.stated]
        nearest = base._search(question_queries(model, tokenizer, recipe_of(base), questions), 1)
        found, unstated = (
            [result.lookups[0] for result in model.ask(own, base, retrieval_threshold=-1)]
            for own in (questions, [probe.question for probe in self.data.probes if not probe.answers])
        )
        figures = {
            "facts": len(base),
            "some_span_is_right": covered,
            "nearest_key_is_right": share_right([best.value for (best,) in nearest], self.stated),
            "right_without_threshold": share_right([one.value for one in found], self.stated),
        }
        for bar in _OTHER_THRESHOLDS if unstated else ():
            answers = [one.value if one.score >= bar else None for one in found]
            figures[f"right_at_{bar}"] = share_right(answers, self.stated)
            figures[f"no_answer_if_unstated_at_{bar}"] = mean(one.score < bar for one in unstated)
        return figures

    def figures(self, name: str, system: peers.System) -> dict[str, Any]:
        sample = random.Random(0).sample(self.stated, min(self.options.generated, len(self.stated)))
        probes = sample if name in GENERATORS else self.stated
        answers = self.kept(f"{name}-questions", lambda: system([probe.question for probe in probes]))
        figures = {"questions": len(probes), "right": share_right(answers, probes)}
        figures["answered"] = mean(answer is not None for answer in answers)
        figures["words"] = mean([len(answer.split()) for answer in answers if answer] or [0])
        for kind in sorted({probe.kind for probe in probes} - {""}):
            pairs = [pair for pair in zip(answers, probes, strict=True) if pair[1].kind == kind]
            figures[f"right_{kind}"] = share_right(*zip(*pairs, strict=True))
        if probes[0].start and name not in READERS:
            texts = self.kept(f"{name}-starts", lambda: self.system(name, False)([probe.start for probe in probes]))
            figures["starts_right"] = share_right(texts, probes)
        if name in OURS and probes[0].start:
            answers = self.kept(f"{name}-without", lambda: self.without_documents(name))
            figures["no_answer_without_documents"] = mean(answer is None for answer in answers)
        if name in OURS and (unstated := [probe.question for probe in self.data.probes if not probe.answers]):
            answers = self.kept(f"{name}-unstated", lambda: system(unstated))
            figures["no_answer_if_unstated"] = mean(answer is None for answer in answers)
        if name == "starter":
            figures |= self.kept(f"{name}-details", lambda: self.details(name))
        return figures

    def run(self) -> None:
        systems = {name: self.system(name) for name in self.options.systems}
        figures = {name: self.figures(name, system) for name, system in systems.items()}
        asked = [[probe.question] for probe in random.Random(1).sample(self.stated, _TIMED)]
        times = in_turns({name: partial(peers.afresh, system) for name, system in systems.items()}, asked)
        for name, own in figures.items():
            rounded = {key: round(value, 3) for key, value in {**own, "seconds": median(times[name])}.items()}
            print(json.dumps({"set": self.data.name, "system": name, **rounded, "hardware": hardware()}), flush=True)


def share_right(outputs: Sequence[str | None], probes: Sequence[Probe]) -> float:
    return mean(is_right(output, probe.answers) for output, probe in zip(outputs, probes, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leads", type=Path)
    parser.add_argument("--squad", type=Path)
    parser.add_argument("--workplace", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--work", type=Path, default=Path("runs/answers"))
    parser.add_argument("--model", default=STARTER)
    names = [*OURS, *READERS, *GENERATORS]
    parser.add_argument("--systems", nargs="+", choices=names, default=names)
    parser.add_argument("--generated", type=int, default=50, help="the probes of a set that the backbone answers")
    options = parser.parse_args()
    load = cache(lambda: load_model(options.model, dtype="auto"))
    for wanted, read in [
        (options.leads, lambda: question_sets.leads(options.leads)),
        (options.workplace, question_sets.workplace),
        (options.squad, lambda: question_sets.squad(options.squad)),
    ]:
        if wanted:
            Contest(read(), options, load).run()


if __name__ == "__main__":
    main()
