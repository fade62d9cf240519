"""The contrastive term of the paper's loss."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize


def info_nce(keys: Tensor, queries: Tensor, temperature: float) -> Tensor:
    """Bidirectional InfoNCE over the pairs (keys[i], queries[i]), each [pairs, hidden]. Zero when there are none."""
    # Dividing by a small temperature magnifies rounding, so this stays in fp32 under mixed precision.
    with torch.autocast(keys.device.type, enabled=False):
        scores = normalize(keys.float(), dim=-1) @ normalize(queries.float(), dim=-1).T / temperature
        if not len(keys):
            return scores.sum()
        pairs = torch.arange(len(keys), device=keys.device)
        return (cross_entropy(scores, pairs) + cross_entropy(scores.T, pairs)) / 2
