"""Scoring a query's nearest facts anew. A fact's score never depends on the other facts of the base."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from colmlm_hf.knowledge.records import Record
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.matching import FACT_FEATURES, WORD_FEATURES, Matches, match

# Keys and the ranker judge whether a value suits the query, and would pass over a correction that goes against
# expectation. Its logit gets the least lead with which 95% of such edits held, on held-out training documents.
CORRECTION_LEAD = 3.0
_WORD_WIDTH, _SUMMARY_WIDTH, _FACT_WIDTH = 32, 12, 48
LAYERS = {
    "word_in": (_WORD_WIDTH, WORD_FEATURES),
    "word_out": (_SUMMARY_WIDTH, _WORD_WIDTH),
    "fact_in": (_FACT_WIDTH, 2 * _SUMMARY_WIDTH + FACT_FEATURES),
    "fact_out": (1, _FACT_WIDTH + FACT_FEATURES),
}


def logits_of(layers: Mapping[str, Tensor], matches: Matches) -> Tensor:
    """[..., facts]. A layer's last column is its bias. Query words of weight 0 are padding."""

    def through(name: str, inputs: Tensor) -> Tensor:
        return linear(inputs, layers[name][:, :-1], layers[name][:, -1])

    facts = (matches.facts - layers["mean"]) / layers["spread"]
    words = through("word_out", gelu(through("word_in", 4 * matches.words - 1))).sigmoid()
    weights = matches.weights[..., None, :, None]
    summary = 4 * torch.cat([(words * weights).sum(-2), (words * (weights > 0)).amax(-2)], -1) - 2
    hidden = gelu(through("fact_in", torch.cat([summary, facts], -1)))
    return through("fact_out", torch.cat([hidden, facts], -1))[..., 0]


class Ranker(nn.Module):
    """Its weights are buffers, since calibration fits them and no optimizer of the model should."""

    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, (rows, columns) in LAYERS.items():
            self.register_buffer(name, torch.zeros(rows, columns + 1))
        self.register_buffer("mean", torch.zeros(FACT_FEATURES))
        self.register_buffer("spread", torch.zeros(FACT_FEATURES))

    @property
    def is_fitted(self) -> bool:
        return bool(self.spread.all())

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """An adapter's ranker that was fitted on fewer word features gives the later ones no weight."""
        if (table := state_dict.get(name := f"{prefix}word_in")) is not None:
            lacking = table.new_zeros(len(table), max(0, WORD_FEATURES + 1 - table.shape[1]))
            state_dict[name] = torch.cat([table[:, :-1], lacking, table[:, -1:]], 1)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, matches: Matches, edited: Sequence[bool] = (False,)) -> Tensor:
        """From 0 to 1: how likely each fact is to be the answer, if the choice were between it and none."""
        logits = logits_of({name: table.float().cpu() for name, table in self.named_buffers()}, matches)
        return (logits + CORRECTION_LEAD * torch.tensor(edited)).sigmoid()


def cosines(recipe: KeyRecipe, query: np.ndarray, keys: np.ndarray) -> Tensor:
    """[keys, 2]: the two cosines that a score is the weighted mean of."""
    halves = torch.from_numpy(keys * query).float().unflatten(1, (2, -1)).sum(2)
    return halves / torch.tensor([1 - recipe.pooled_weight, recipe.pooled_weight])


def best_facts(
    model: Any, base: Any, queries: np.ndarray, texts: Sequence[str], k: int, are_questions: bool
) -> list[list[Record]]:
    """For each query and the text that it was made from, the citations of the best `k` facts with their `score`."""
    recipe = KeyRecipe(**base.manifest.key_recipe)
    if not (recipe.reranked and model.ranker.is_fitted):
        return base._search(queries, k)
    found = []
    for query, text, nearest in zip(queries, texts, base._search(queries, max(k, recipe.reranked)), strict=True):
        facts, around, keys = base._surroundings(nearest)
        if facts:
            matches = match(model, base.tokenizer, text, are_questions, around, cosines(recipe, query, keys))
            scores = model.ranker(matches, [fact.edited for fact in facts]).tolist()
            facts = [Record(fact, score=score) for fact, score in zip(facts, scores, strict=True)]
        found.append(sorted(facts, key=lambda fact: -fact.score)[:k])
    return found
