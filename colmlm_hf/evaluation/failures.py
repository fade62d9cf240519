"""Why an answer was wrong, and whether the base could have given the right one."""

from collections.abc import Sequence

from colmlm_hf.evaluation.metrics import names_answer
from colmlm_hf.evaluation.probes import Probe
from colmlm_hf.evaluation.runs import Result
from colmlm_hf.evaluation.system import System

CAUSES = ("no_lookup", "miss", "wrong_fact", "fact_not_used")


def in_time(lookups: Sequence[Result], scored: str) -> list[Result]:
    """The lookups that could change the part of the output that is scored."""
    return [lookup for lookup in lookups if lookup["position"] < max(1, len(scored))]


def naming(lookups: Sequence[Result], answers: Sequence[str]) -> list[Result]:
    return [lookup for lookup in lookups if lookup["hit"] and names_answer(lookup["value"], answers)]


def cause_of(lookups: Sequence[Result], answers: Sequence[str]) -> str:
    """Of a wrong answer: how far the best of its lookups got."""
    if naming(lookups, answers):
        return "fact_not_used"
    return "wrong_fact" if any(lookup["hit"] for lookup in lookups) else "miss" if lookups else "no_lookup"


def covered(system: System, probes: Sequence[Probe]) -> list[bool]:
    """Whether one of the facts nearest to each probe names its answer, and its subject where both have one."""

    def answers(fact: Result, probe: Probe) -> bool:
        if not names_answer(fact["value"], probe.answers):
            return False
        return not (probe.subject and fact["sentence"]) or names_answer(
            f"{fact['title']} {fact['sentence']}", [probe.subject]
        )

    nearest = system.nearest([probe.text for probe in probes])
    return [any(answers(fact, probe) for fact in facts) for probe, facts in zip(probes, nearest, strict=True)]
