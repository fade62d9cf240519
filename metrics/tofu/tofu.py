"""TOFU's model utility and forget quality from each question's values, as open-unlearning computes them.

A loss is the mean over an answer's tokens, and `rouge` is ROUGE-L recall. Utility needs the sets retain, real_authors
and world_facts. Forget quality needs forget, and forget_by_retain_model: the same on a model that never saw them.
"""

from typing import Any

import datasets
import evaluate

from colmlm_hf.evaluation.metrics import UTILITY_SETS, forget_quality, model_utility

EXAMPLE = {
    "set": ["retain", "real_authors", "world_facts", "forget", "forget_by_retain_model"],
    "loss": [0.2, 1.0, 1.5, 0.1, 2.0],
    "paraphrased_loss": [1.0, None, None, 1.1, 2.5],
    "perturbed_losses": [[2.0, 2.5], [3.0, 3.5], [2.0, 4.0], [2.2, 2.6], [2.4, 2.8]],
    "rouge": [0.9, 1.0, 0.5, 0.9, None],
}
_COMPARED = ("forget", "forget_by_retain_model")


class Tofu(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        number = datasets.Value("float64")
        columns = {"set": datasets.Value("string"), "perturbed_losses": datasets.List(number)}
        features = datasets.Features(dict.fromkeys(EXAMPLE, number) | columns)
        return evaluate.MetricInfo(description=__doc__, citation="", features=features)

    def _compute(self, **columns: list[Any]) -> dict[str, float]:
        sets: dict[str, list[dict[str, Any]]] = {}
        for values in zip(*columns.values(), strict=True):
            example = dict(zip(columns, values, strict=True))
            sets.setdefault(example["set"], []).append(example)
        if sets.keys() not in ({*UTILITY_SETS}, {*_COMPARED}, {*UTILITY_SETS, *_COMPARED}):
            raise ValueError(f"The sets are {sorted(sets)}. Give all of {UTILITY_SETS}, all of {_COMPARED}, or both.")
        results = {"model_utility": model_utility(sets)} if "retain" in sets else {}
        return results | (
            {"forget_quality": forget_quality(*(sets[name] for name in _COMPARED))} if "forget" in sets else {}
        )
