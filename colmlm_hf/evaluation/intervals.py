"""95% confidence intervals, for the choice of examples alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

Interval = list[float] | None


def of_share(outcomes: Sequence[bool]) -> Interval:
    """Wilson's, which stays sound near 0 and 1."""
    if not outcomes:
        return None
    return list(map(float, stats.binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")))


def by_bootstrap(statistic: Callable[..., float], *groups: Sequence[Any]) -> Interval:
    """`statistic` takes one list of examples for each group, and each group is resampled by itself."""
    if min(map(len, groups)) < 2:
        return None

    def of_indices(*chosen: np.ndarray) -> float:
        return statistic(*([group[int(index)] for index in some] for group, some in zip(groups, chosen, strict=True)))

    indices = [np.arange(len(group), dtype=float) for group in groups]
    options = {"n_resamples": 1000, "batch": 100, "method": "percentile", "vectorized": False, "rng": 0}
    return list(map(float, stats.bootstrap(indices, of_indices, **options).confidence_interval))
