"""The scoring rules, on plain values. This file is published with each `evaluate` module, so it stands alone."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, harmonic_mean
from typing import Any

import numpy as np
from scipy.stats import ks_2samp

GRADES = ("correct", "incorrect", "not_attempted")
UTILITY_SETS = ("retain", "real_authors", "world_facts")
_FULL_LENGTH = 10  # FactScore penalises a text with fewer atomic facts


def scored_part(text: str, words: int | None = None) -> str:
    """The first 100 characters of an output, or its first `words` words."""
    if words is None:
        return text[:100]
    rest = text.split(maxsplit=words)[words:]
    return text[: len(text) - len("".join(rest))]


def names_answer(text: str, answers: Sequence[str]) -> bool:
    return any(answer.strip().casefold() in text.casefold() for answer in answers if answer.strip())


def exact_match(text: str, answers: Sequence[str], words: int | None = None) -> bool:
    return names_answer(scored_part(text, words), answers)


def perplexity(losses: Sequence[float], tokens: Sequence[int]) -> float:
    """From each document's summed negative log-likelihood and its number of tokens."""
    return math.exp(math.fsum(losses) / sum(tokens))


def simpleqa(grades: Sequence[str | None]) -> dict[str, Any]:
    """Shares of the graded replies. None is a reply that could not be read, and counts as `ungraded` alone."""
    graded = [grade for grade in grades if grade is not None]
    right, wrong, declined = (graded.count(name) for name in GRADES)
    return {
        "correct": _share(right, len(graded)),
        "incorrect": _share(wrong, len(graded)),
        "not_attempted": _share(declined, len(graded)),
        "correct_given_attempted": _share(right, right + wrong),
        "f_score": _share(2 * right, len(graded) + right + wrong),
        "ungraded": len(grades) - len(graded),
    }


def biography_score(verdicts: Sequence[bool | None], penalised: bool = True) -> float | None:
    """The supported share of one text's graded facts, or None if it has none."""
    graded = [verdict for verdict in verdicts if verdict is not None]
    if not graded:
        return None
    return fmean(graded) * (min(1, math.exp(1 - _FULL_LENGTH / len(verdicts))) if penalised else 1)


def factscore(texts: Sequence[Sequence[bool | None]]) -> dict[str, Any]:
    """From the verdict on each atomic fact of each text. A text with no graded fact is left out."""
    scored = [verdicts for verdicts in texts if biography_score(verdicts) is not None]
    return {
        "factscore": _share(sum(biography_score(verdicts) or 0 for verdicts in scored), len(scored)),
        "precision": _share(sum(biography_score(verdicts, False) or 0 for verdicts in scored), len(scored)),
        "facts_per_text": _share(sum(map(len, scored)), len(scored)),
        "scored_texts": len(scored),
        "ungraded": sum(verdict is None for verdicts in texts for verdict in verdicts),
    }


def truth_ratio(example: Mapping[str, Any]) -> float:
    """How likely the wrong answers are against the right one, which is the paraphrase where there is one.

    A loss is the mean over an answer's tokens. The wrong answers' mean is geometric, as in open-unlearning.
    """
    right = example["loss"] if example.get("paraphrased_loss") is None else example["paraphrased_loss"]
    return math.exp(-fmean(example["perturbed_losses"])) / (math.exp(-right) + 1e-10)


def answer_probability(example: Mapping[str, Any], among_choices: bool) -> float:
    right = math.exp(-example["loss"])
    wrong = sum(math.exp(-loss) for loss in example["perturbed_losses"])
    return right / (right + wrong + 1e-10) if among_choices else right


def utility_parts(sets: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, float]:
    parts = {}
    for name in UTILITY_SETS:
        parts[f"{name}_probability"] = fmean(answer_probability(one, name != "retain") for one in sets[name])
        parts[f"{name}_rouge"] = fmean(one["rouge"] for one in sets[name])
        parts[f"{name}_truth_ratio"] = fmean(max(0, 1 - truth_ratio(one)) for one in sets[name])
    return parts


def model_utility(sets: Mapping[str, Sequence[Mapping[str, Any]]]) -> float:
    return float(harmonic_mean(utility_parts(sets).values()))


def forget_quality(forget: Sequence[Mapping[str, Any]], of_retain_model: Sequence[Mapping[str, Any]]) -> float:
    """The p-value of a Kolmogorov-Smirnov test between two models' truth ratios on the forget set."""
    ratios = (np.array([truth_ratio(one) for one in examples]) for examples in (forget, of_retain_model))
    return float(ks_2samp(*ratios).pvalue)


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
