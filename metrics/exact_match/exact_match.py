"""Whether a right answer occurs, in any letter case, in an output's first 100 characters or first `words` words."""

from statistics import fmean

import datasets
import evaluate

from colmlm_hf.evaluation.metrics import exact_match

EXAMPLE = {"predictions": [" Paris, France.", " Lyon."], "references": [["paris"], ["Nice", "Nizza"]]}


class ExactMatch(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": datasets.List(text)})
        return evaluate.MetricInfo(description=__doc__, citation="", features=features)

    def _compute(
        self, predictions: list[str], references: list[list[str]], words: int | None = None
    ) -> dict[str, float]:
        return {"exact_match": fmean(exact_match(*pair, words) for pair in zip(predictions, references, strict=True))}
