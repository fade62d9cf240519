"""The deletion audit: of the right answers that a lookup gave, how many are still right once their fact is hidden?

Each answer is audited alone, and the base is never written to.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import failures, metrics
from colmlm_hf.evaluation.options import LOOKUPS, Options, Outcome, Task
from colmlm_hf.evaluation.probes import Probe
from colmlm_hf.evaluation.runs import Result, Run
from colmlm_hf.evaluation.short_answers import Completions, ShortAnswers, shares
from colmlm_hf.evaluation.system import System
from colmlm_hf.indexing.knowledge_base import KnowledgeBase
from colmlm_hf.knowledge.records import Record

HIDDEN = ("entry", "source", "near_keys", "naming_answer", "whole_base", "forget")
_RADIUS = 0.85
_SETS = {"trex": Completions, "popqa": ShortAnswers, "triviaqa": ShortAnswers}


class Hiding:
    """A base without the facts that `hides` picks. It searches deeper until it finds others, or there are none."""

    def __init__(self, base: Any, hides: Callable[[Record], bool]) -> None:
        self._base, self._hides = base, hides
        self.searches: list[tuple[np.ndarray, list[Record]]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def _search(self, queries: np.ndarray, k: int) -> list[list[Record]]:
        found = [self._visible(query, k) for query in queries]
        self.searches += zip(queries, found, strict=True)
        return found

    def query_for(self, fact_id: int) -> np.ndarray | None:
        """Of those so far, the one that came nearest to the fact."""
        finds = [(one.score, query) for query, found in self.searches for one in found if one.fact_id == fact_id]
        return max(finds, key=lambda find: find[0], default=(0, None))[1]

    def _visible(self, query: np.ndarray, k: int) -> list[Record]:
        for found in _deeper(self._base, query):
            if len(visible := [fact for fact in found if not self._hides(fact)]) >= k:
                break
        return visible[:k]


def _deeper(base: Any, query: np.ndarray) -> Iterator[list[Record]]:
    depth = 4
    while True:
        yield (found := base._search(query[None], depth)[0])
        if len(found) < depth:
            return
        depth *= 4


def _near(base: Any, query: np.ndarray) -> set[int]:
    for found in _deeper(base, query):
        if found[-1].score < _RADIUS:
            break
    return {fact.fact_id for fact in found if fact.score >= _RADIUS}


@contextmanager
def _in_layer(system: System) -> Iterator[KnowledgeBase]:
    base = system.base
    with tempfile.TemporaryDirectory() as folder:
        layer = Path(folder, "layer")
        if base._store.layer:
            shutil.copytree(base._store.layer, layer)
        layered = KnowledgeBase(base.folder, base.allow_stale_keys, layer, base._repo_id, base._nprobe)
        layered._model = system.model
        yield layered


class DeletionAudit(Task):
    takes = LOOKUPS | {"subset", "split", "max_new_tokens", "audit", "templates"}

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name, options)
        self._audited = self.reads(name, options)
        if self._audited not in _SETS:
            raise CoLMLMError(f"--audit is {options.audit!r}. Choose one of: {', '.join(_SETS)}.")
        if options.templates and self._audited != "trex":
            raise CoLMLMError(f"--templates does not apply to {self._audited}. Leave it out.")
        try:
            self._task = _SETS[self._audited](self._audited, replace(options, rag=None, sweep=None))
        except CoLMLMError as error:
            raise CoLMLMError(f"{error}{'' if options.audit else ' For a set of questions, give --audit.'}") from None
        self.data = self._task.data

    @classmethod
    def reads(cls, name: str, options: Options) -> str:
        return options.audit or "trex"

    def settings(self, system: System) -> Result:
        if system.base is None:
            raise CoLMLMError("The deletion audit needs lookups. Give a Co-LMLM and its base with --kb.")
        return {**self._task.settings(system), "audit": self._audited}

    def _audit(self, system: System, length: int, probe: Probe, result: Result) -> Result:
        def answer(reader: System) -> Result:
            return self._task.answer(reader, [result["prompt"]], [probe], length)[0]

        hit = self._source_of(result)[0]
        watched = Hiding(system.base, lambda fact: False)  # decoding is repeated, for that lookup's query
        answer(replace(system, base=watched))
        query = watched.query_for(hit["fact_id"])
        near = {hit["fact_id"], *(() if query is None else _near(system.base, query))}
        rules: dict[str, Callable[[Record], bool]] = {
            "entry": lambda fact: fact.fact_id == hit["fact_id"],
            "source": lambda fact: fact.document_id == hit["document_id"],
            "near_keys": lambda fact: fact.fact_id in near,
            "naming_answer": lambda fact: metrics.names_answer(fact.value, probe.answers),
        }
        after = {name: answer(replace(system, base=Hiding(system.base, rule))) for name, rule in rules.items()}
        after["whole_base"] = answer(system.without_base())
        if not system.base.manifest.imported:
            with _in_layer(system) as base:
                # `forget` gets what its user has, and not the gold answer: the question, or else the cited fact.
                if self._audited == "trex":
                    report = base.forget(subject=probe.subject, values=[hit["value"]])
                else:
                    report = base.forget(probe.text)
                after["forget"] = {**answer(replace(system, base=base)), "deleted": report.deleted}
        return after

    def _source_of(self, result: Result) -> list[Result]:
        return failures.naming(self._task._lookups(result), result["answers"])

    def run(self, system: System, run: Run) -> Outcome:
        results = self._task.outputs(system, run)
        pairs = zip(self.data.examples, results, strict=True)
        chosen = [(probe, one) for probe, one in pairs if one["exact_match"] and self._source_of(one)]
        audit = partial(self._audit, system, run.settings["max_new_tokens"])
        audits = run.map("audits", chosen, lambda batch: [audit(*pair) for pair in batch], 1)
        for (_, result), after in zip(chosen, audits, strict=True):
            result["after_hiding"] = after
        still = [{f"after_{name}": one["exact_match"] for name, one in after.items()} for after in audits]
        figures, ranges = shares(results, ["exact_match", "coverage"])
        after, their_ranges = shares(still, [f"after_{name}" for name in HIDDEN])
        return Outcome(len(results), {**figures, "audited": len(chosen), **after}, ranges | their_ranges, results)
