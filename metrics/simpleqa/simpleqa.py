"""SimpleQA's shares from `grades`: correct, incorrect, not_attempted, or ungraded, which counts neither way."""

from typing import Any

import datasets
import evaluate

from colmlm_hf.evaluation.metrics import GRADES, simpleqa

EXAMPLE = {"grades": ["correct", "incorrect", "not_attempted", "ungraded"]}


class SimpleQa(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"grades": datasets.Value("string")})
        return evaluate.MetricInfo(description=__doc__, citation="", features=features)

    def _compute(self, grades: list[str | None]) -> dict[str, Any]:
        if unknown := set(grades) - {*GRADES, "ungraded", None}:
            raise ValueError(f"{unknown} are not grades. Use {', '.join(GRADES)} or ungraded.")
        return simpleqa([grade if grade in GRADES else None for grade in grades])
