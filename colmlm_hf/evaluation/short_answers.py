"""Short-form questions and T-REx's completions (the paper's section 4.3), in each of its conditions."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import ClassVar

from colmlm_hf.evaluation import failures, intervals, metrics
from colmlm_hf.evaluation.options import LOOKUPS, RAG, Data, Options, Outcome, Task
from colmlm_hf.evaluation.probes import Probe, read_completions, read_questions
from colmlm_hf.evaluation.rag import Rag
from colmlm_hf.evaluation.runs import Result, Run
from colmlm_hf.evaluation.system import System

_CUE = "\nThe answer is"


def shares(results: Sequence[Result], names: Sequence[str]) -> tuple[Result, Result]:
    """The share of results in which each field is true, and its interval. None counts neither way."""
    outcomes = {name: [one[name] for one in results if one.get(name) is not None] for name in names}
    outcomes = {name: own for name, own in outcomes.items() if own}
    return {name: fmean(own) for name, own in outcomes.items()}, {n: intervals.of_share(o) for n, o in outcomes.items()}


class ShortAnswers(Task):
    takes = LOOKUPS | RAG | {"subset", "split", "max_new_tokens", "sweep"}
    metric: ClassVar = "exact_match"
    cue: ClassVar = _CUE
    scored_words: ClassVar[int | None] = None

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name, options)
        self.data, self._rag = self._read(), Rag.of(options)

    def _read(self) -> Data:
        return read_questions(self.name, self.options)

    def settings(self, system: System) -> Result:
        length = self.options.max_new_tokens or 32
        system.check_prompts([probe.text + self.cue for probe in self.data.examples], length)
        sweep = sorted(self.options.sweep or ())
        return {"max_new_tokens": length, "rag": self._rag and self._rag.description, "sweep": sweep}

    def scored(self, text: str) -> str:
        return metrics.scored_part(text, self.scored_words)

    def answer(self, system: System, prompts: Sequence[str], probes: Sequence[Probe], length: int) -> list[Result]:
        return [
            {**output, self.metric: metrics.exact_match(output.text, probe.answers, self.scored_words)}
            for probe, output in zip(probes, system.complete(prompts, length), strict=True)
        ]

    def _work(self, system: System, settings: Result, probes: list[Probe]) -> list[Result]:
        prompts, passages = [probe.text + self.cue for probe in probes], None
        if self._rag:
            passages = self._rag([probe.text for probe in probes])
            prompts = [self._rag.prompt(own, probe.text + _CUE) for own, probe in zip(passages, probes, strict=True)]
        answered = self.answer(system, prompts, probes, settings["max_new_tokens"])
        results = [
            {"question": one.text, "answers": one.answers, **own} for one, own in zip(probes, answered, strict=True)
        ]
        for result, probe, own in zip(results, probes, passages or (), strict=False):
            result["passage_coverage"] = any(failures.could_answer(one, one, probe) for one in own)
        if system.base is not None:
            for result, is_covered in zip(results, failures.covered(system, probes), strict=True):
                result.update(coverage=is_covered, sweep=[])
            for threshold in settings["sweep"]:
                self._sweep(system.at(threshold), probes, results, settings["max_new_tokens"])
        return results

    def _sweep(self, system: System, probes: list[Probe], results: list[Result], length: int) -> None:
        """An output is written again only if one of its lookups falls the other way at this threshold."""
        changed = [
            index
            for index, one in enumerate(results)
            if any((lookup["score"] >= system.threshold) != lookup["hit"] for lookup in self._lookups(one))
        ]
        again = self.answer(system, [results[i]["prompt"] for i in changed], [probes[i] for i in changed], length)
        renewed = dict(zip(changed, again, strict=True))
        for index, result in enumerate(results):
            output = renewed.get(index, result)
            hit = any(lookup["hit"] for lookup in self._lookups(output))
            result["sweep"].append({"text": output["text"], self.metric: output[self.metric], "hit": hit})

    def _lookups(self, result: Result) -> list[Result]:
        return failures.in_time(result["lookups"], self.scored(result["text"]))

    def outputs(self, system: System, run: Run) -> list[Result]:
        if self._rag:
            self._rag.open(run)
        work = partial(self._work, system, run.settings)
        return run.map("answers", self.data.examples, work, self.options.batch_size, lambda probe: len(probe.text))

    def outcome(self, system: System, run: Run, results: list[Result], right: Sequence[bool | None]) -> Outcome:
        """`right` is None for an ungraded answer."""
        figures, ranges = shares(results, [self.metric, "coverage", "passage_coverage"])
        if system.base is None:
            return Outcome(len(results), figures, ranges, results)
        for result, is_right in zip(results, right, strict=True):
            if is_right is not None:
                result["cause"] = None if is_right else failures.cause_of(self._lookups(result), result["answers"])
        judged = [{name: one["cause"] == name for name in failures.CAUSES} for one in results if "cause" in one]
        causes, their_ranges = shares(judged, failures.CAUSES)
        sweep = []
        for index, threshold in enumerate(run.settings["sweep"]):
            values, bounds = shares([one["sweep"][index] for one in results], [self.metric, "hit"])
            sweep.append({"threshold": threshold, "metrics": values, "intervals": bounds})
        return Outcome(len(results), figures | causes, ranges | their_ranges, results, {"sweep": sweep})

    def run(self, system: System, run: Run) -> Outcome:
        results = self.outputs(system, run)
        return self.outcome(system, run, results, [one[self.metric] for one in results])


class Completions(ShortAnswers):
    """The paper's five "content tokens" are words, as in the code of its predecessor, LMLM."""

    takes = ShortAnswers.takes | {"templates"}
    cue, scored_words = "", 5

    def _read(self) -> Data:
        return read_completions(self.options)

    def settings(self, system: System) -> Result:
        return {**super().settings(system), "templates": bool(self.options.templates)}
