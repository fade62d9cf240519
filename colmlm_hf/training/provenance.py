"""What a run records for the card of its result."""

from collections.abc import Iterable, Mapping
from typing import Any

from transformers import TrainerCallback

from colmlm_hf.hub.download import is_hub_id

_FIGURES = ("static_perplexity", "retrieval_accuracy", "fact_precision", "fact_recall")


def sources(base_model: str | None, corpora: Iterable[str | None]) -> dict[str, Any]:
    """Only what is on the Hub: a local path tells others nothing, and may tell them too much."""
    return {"base_model": base_model if is_hub_id(base_model) else None, "datasets": list(filter(is_hub_id, corpora))}


def held_out_results(figures: Mapping[str, float]) -> list[dict[str, Any]]:
    names = {name: name.removeprefix("eval_").replace("_", " ") for name in figures}
    return [
        {"dataset": "held-out documents", "metric": names[name], "value": round(figures[name], 4)} for name in names
    ]


class RecordProvenance(TrainerCallback):
    """Results stay only as long as the weights that had them."""

    def __init__(self, model: Any, corpora: list[str]) -> None:
        self._model, self._corpora = model, corpora

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        origin, earlier = self._model._origin, self._model.config.provenance or {}
        parent = origin.source if origin and is_hub_id(origin.source) else earlier.get("base_model")
        self._sources = sources(parent, dict.fromkeys([*earlier.get("datasets", ()), *self._corpora]))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._model.config.provenance = self._sources

    def on_evaluate(self, *args: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        figures = {name: value for name, value in metrics.items() if name.endswith(_FIGURES)}
        self._model.config.provenance = {**(self._model.config.provenance or {}), "results": held_out_results(figures)}

    def on_train_end(self, args: Any, *rest: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end:
            self.on_step_end()
