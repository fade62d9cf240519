"""Fitting the ranker and choosing the retrieval threshold, on documents that the model was not trained on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from colmlm_hf.corpus.documents import Document
from colmlm_hf.modeling.ranker import Ranker
from colmlm_hf.training.arguments import RunArguments
from colmlm_hf.training.ranking import Choice, fit
from colmlm_hf.training.subjects import subject_number, subject_of
from colmlm_hf.training.trial import FOREIGN_DEPTH, Trial

_FOLDS = 3
_FOREIGN_WEIGHT = 0.3


class Outcome(NamedTuple):
    """By probe."""

    right: np.ndarray  # whether its best fact is
    score: np.ndarray  # of that fact
    foreign: np.ndarray  # the best score with its subject left out of the base


def threshold_for(unanswerable: np.ndarray, facts: int, abstention: float, base_size: int) -> float:
    """The score that the share `abstention` of unanswerable questions stays under, in a base of `base_size` facts.

    `unanswerable` are their best scores among `facts` facts. A base m times as large gives each question m such
    chances of a false hit, so it must stay under the threshold here with probability abstention ** (1 / m).
    """
    return float(np.quantile(unanswerable, abstention ** (facts / base_size)))


def by_keys(trial: Trial) -> Outcome:
    rows = []
    for number in range(len(trial.probes)):
        (best,), (score,) = trial.nearest(number, 1)
        rows.append((trial.is_right(number, best), score, trial.nearest(number, 1, own_subject=False)[1][0]))
    return Outcome(*map(np.array, zip(*rows, strict=True)))


def by_ranker(trial: Trial, ranker: Ranker) -> Outcome:
    """Fits `ranker` on all probes. Each probe's outcome is that of another, which has not seen its subject."""
    numbers = range(len(trial.probes))
    places = [trial.nearest(number, trial.recipe.reranked)[0] for number in numbers]
    own = [trial.choice(number, places[number]) for number in numbers]
    foreign = [trial.choice(number, trial.nearest(number, FOREIGN_DEPTH, False)[0]) for number in numbers]

    def lessons(chosen: Sequence[int]) -> list[Choice]:
        """An answer that no near fact holds teaches nothing, and would only lower the scores of its neighbours."""
        choices = [own[number] for number in chosen if own[number].right.any() or not trial.probes[number].fact]
        return choices + [foreign[number]._replace(weight=_FOREIGN_WEIGHT) for number in chosen]

    outcome = Outcome(np.zeros(len(numbers), bool), np.zeros(len(numbers)), np.zeros(len(numbers)))
    subjects = sorted({subject_of(probe.document) for probe in trial.probes}, key=subject_number)
    fold_of = {subject: place % _FOLDS for place, subject in enumerate(subjects)}
    folds = np.array([fold_of[subject_of(probe.document)] for probe in trial.probes])
    for fold in set(folds):
        fit(other := Ranker(), lessons(np.flatnonzero(folds != fold).tolist() or numbers))
        for number in np.flatnonzero(folds == fold).tolist():
            score, best = other(own[number].matches).max(0)
            outcome.right[number], outcome.score[number] = trial.is_right(number, places[number][best]), score
            outcome.foreign[number] = other(foreign[number].matches).max()
    fit(ranker, lessons(numbers))
    return outcome


def calibrate(model: Any, tokenizer: Any, documents: Sequence[Document], run: RunArguments) -> dict[str, float]:
    """Index `documents` as plain text, and ask their questions with and without their own subject in the base."""
    return settle(Trial(model, tokenizer, documents, run.calibration_spans), run)


def settle(trial: Trial, run: RunArguments) -> dict[str, float]:
    """Sets the model's threshold, and its ranker if that beats the keys alone."""
    model, outcome = trial.model, by_keys(trial)
    stated = np.array([probe.fact is not None for probe in trial.probes])
    figures: dict[str, float] = {"questions": int(stated.sum()), "facts": len(trial.stored)}
    figures["right_by_keys_alone"] = outcome.right[stated].mean().item()
    if model.ranker is not None:
        ranked = by_ranker(trial, ranker := Ranker())
        better = ranked.right.sum() > outcome.right.sum()
        model.ranker.load_state_dict((ranker if better else Ranker()).state_dict())
        outcome = ranked if better else outcome

    threshold = threshold_for(
        outcome.foreign[stated], len(trial.stored), run.calibration_abstention, run.calibration_base_size
    )
    if run.calibration_unstated:
        threshold = max(threshold, float(np.quantile(outcome.score[~stated], run.calibration_unstated)))
    model.config.retrieval_threshold = threshold = round(threshold, 3)
    shares = {
        "right_without_threshold": outcome.right[stated],
        "right": (outcome.right & (outcome.score >= threshold))[stated],
        "abstention": outcome.foreign[stated] < threshold,
        "abstention_on_unstated": outcome.score[~stated] < threshold,
    }
    return {"threshold": threshold, **figures, **{name: one.mean().item() for name, one in shares.items() if one.size}}
