"""FactScore from the `verdicts` on each text's atomic facts: True, False, or None for one that is ungraded.

It has the benchmark's penalty for fewer than ten facts, and `precision` has not.
"""

from typing import Any

import datasets
import evaluate

from colmlm_hf.evaluation.metrics import factscore

EXAMPLE = {"verdicts": [[True, False, True], [False, None]]}


class FactScore(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"verdicts": datasets.List(datasets.Value("bool"))})
        return evaluate.MetricInfo(description=__doc__, citation="", features=features)

    def _compute(self, verdicts: list[list[bool | None]]) -> dict[str, Any]:
        return factscore(verdicts)
