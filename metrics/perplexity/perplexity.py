"""Perplexity from each document's summed negative log-likelihood and its number of tokens, blocks left out of both.

With the `fact_losses` of emitting each <FACT>, the normalised variant comes too. They do not count as tokens.
"""

import datasets
import evaluate

from colmlm_hf.evaluation.metrics import perplexity

EXAMPLE = {"losses": [20.0, 31.5], "tokens": [10, 12], "fact_losses": [1.5, 0.0]}


class Perplexity(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"losses": datasets.Value("float64"), "tokens": datasets.Value("int64")})
        return evaluate.MetricInfo(description=__doc__, citation="", features=features)

    def _compute(
        self, losses: list[float], tokens: list[int], fact_losses: list[float] | None = None
    ) -> dict[str, float]:
        normalised = {} if fact_losses is None else {"normalised": perplexity([*losses, *fact_losses], tokens)}
        return {"perplexity": perplexity(losses, tokens), **normalised}
