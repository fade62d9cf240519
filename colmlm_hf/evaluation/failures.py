"""Why an answer was wrong, and whether the base could have given the right one."""

import re
from collections.abc import Sequence

from colmlm_hf.evaluation.metrics import names_answer
from colmlm_hf.evaluation.probes import Probe
from colmlm_hf.evaluation.runs import Result
from colmlm_hf.evaluation.system import System

CAUSES = ("no_lookup", "miss", "wrong_fact", "fact_not_used")
_LONG_WORD = re.compile(r"\w{5,}")


def in_time(lookups: Sequence[Result], scored: str) -> list[Result]:
    """The lookups that could change the part of the output that is scored."""
    return [lookup for lookup in lookups if lookup["position"] < max(1, len(scored.rstrip()))]


def naming(lookups: Sequence[Result], answers: Sequence[str]) -> list[Result]:
    return [lookup for lookup in lookups if lookup["hit"] and names_answer(lookup["value"], answers)]


def cause_of(lookups: Sequence[Result], answers: Sequence[str]) -> str:
    """Of a wrong answer: how far the best of its lookups got."""
    if naming(lookups, answers):
        return "fact_not_used"
    return "wrong_fact" if any(lookup["hit"] for lookup in lookups) else "miss" if lookups else "no_lookup"


def mentions(text: str, names: Sequence[str]) -> bool:
    """As whole words, unlike the paper's scoring rule."""
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE) for name in names)


def could_answer(value: str, context: str, probe: Probe) -> bool:
    """It names the answer, and any context has the subject, or if that is unknown half the question's long words."""
    if not mentions(value, probe.answers):
        return False
    if not context:
        return True
    if probe.subject:
        return mentions(context, [probe.subject])
    asked, there = (set(_LONG_WORD.findall(text.casefold())) for text in (probe.text, context))
    return 2 * len(asked & there) >= len(asked)


def context_of(fact: Result) -> str:
    """An imported base has none."""
    return f"{fact['title']} {fact['sentence']}" if fact["sentence"] else ""


def covered(system: System, probes: Sequence[Probe]) -> list[bool]:
    """Whether one of the facts nearest to each probe could answer it."""
    pairs = zip(probes, system.nearest([probe.text for probe in probes]), strict=True)
    return [any(could_answer(fact["value"], context_of(fact), probe) for fact in facts) for probe, facts in pairs]
