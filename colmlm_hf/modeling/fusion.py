"""Cross-attention from the final states to retrieved values, which a frozen text encoder has embedded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize

from colmlm_hf.knowledge.records import Record
from colmlm_hf.modeling.config import PAPER_THRESHOLD
from colmlm_hf.modeling.text_encoder import TextEncoder

_TEMPERATURE = 0.07


class Fusion(nn.Module):
    """One head. A fact's retrieval score adds to its logit, and a further slot stands for no fact at all."""

    def __init__(self, hidden: int, embedded: int) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Linear(embedded, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, 2 * hidden))
        self.ask = nn.Linear(hidden, 2 * hidden + 1)
        self.out = nn.Linear(hidden, hidden, bias=False)

    def forward(self, states: Tensor, embeddings: Tensor, chosen: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """`states` [count, hidden] attend to their `chosen` [count, k] of the unit `embeddings`.

        Returns the fused states and the weights [count, k]. A state whose `scores` are all -inf stays as it is.
        """
        hidden = states.shape[-1]
        tables = self.read(embeddings.to(states) * embeddings.shape[-1] ** 0.5).chunk(2, -1)
        keys, values = (embedding(chosen, table) for table in tables)
        query, gate, nothing = self.ask(states).split([hidden, hidden, 1], -1)
        logits = (keys * query[:, None]).mean(-1).float() + (scores - PAPER_THRESHOLD) / _TEMPERATURE
        weights = torch.cat([nothing.float(), logits], -1).softmax(-1)[:, 1:]
        # The gate lets the state choose the part of a value that comes next.
        return states + self.out((weights[..., None].to(values) * values).sum(1) * (1 + gate)), weights


class Memory(NamedTuple):
    """What stands in for the base in training: a batch's facts, each under the query of its own question.

    Questions are sequences of their own, so no key has read a document, and all positions search the same facts.
    """

    places: Tensor  # in the flattened batch
    embeddings: Tensor

    def fused(self, model: Any, states: Tensor, queries: Tensor) -> Tensor:
        """With the threshold, or the model would come to lean on far facts that decoding does not give it."""
        queries = normalize(queries.flatten(0, 1).float(), dim=-1)
        with torch.autocast(states.device.type, enabled=False):
            scores, chosen = (queries @ queries[self.places].T).topk(min(model.config.attended_facts, len(self.places)))
        scores = scores.masked_fill(scores < model.config.retrieval_threshold, -torch.inf)
        return model.fusion(states.flatten(0, 1), self.embeddings, chosen, scores)[0].view_as(states)


def fuse(model: Any, states: Tensor, found: list[list[Record]]) -> tuple[Tensor, Tensor]:
    """Each state with its facts from a base."""
    facts, width = [fact for own in found for fact in own], max(map(len, found))
    real = torch.arange(width) < torch.tensor(list(map(len, found)))[:, None]
    chosen = torch.zeros(real.shape, dtype=torch.long).masked_scatter_(real, torch.arange(len(facts)))
    scores = torch.full(real.shape, -torch.inf).masked_scatter_(real, torch.tensor([fact.score for fact in facts]))
    embeddings = TextEncoder.of(model.config, states.device).recalled([fact.value for fact in facts])
    return model.fusion(states, embeddings, chosen.to(states.device), scores.to(states.device))
