"""Next-token loss and scores that never hold all the logits. Each function is a `scorer` for the model's forward."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, linear_cross_entropy, pad

from colmlm_hf.modeling.packing import IGNORED


def next_tokens(labels: Tensor) -> Tensor:
    """What each position has to predict."""
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def logit_rows(device: torch.device) -> int:
    """How many tokens' logits exist at once."""
    return 1024 if device.type == "cpu" else 8192


def _operands(head: nn.Module, states: Tensor) -> tuple[Tensor, Tensor]:
    """The states and the head's matrix, in bf16 under its autocast. Not in fp16, where a sum of losses overflows."""
    device = states.device.type
    half = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
    dtype = torch.bfloat16 if half else torch.float32
    if type(head) is nn.Linear:
        return states.to(dtype), head.weight.to(dtype)
    # An adapted head is more than its `weight`, and a sharded one must be called exactly once on every rank.
    identity = torch.eye(states.shape[-1], dtype=states.dtype, device=states.device)
    return states.to(dtype), head(identity).T.contiguous().to(dtype)


def token_loss(head: nn.Module, states: Tensor, targets: Tensor) -> Tensor:
    """The negative log-likelihood of the targets that are not `IGNORED`, summed."""
    scored = targets != IGNORED
    states, targets = states[scored], targets[scored]
    if len(targets) <= logit_rows(states.device):
        return cross_entropy(head(states).float(), targets, reduction="sum")
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=logit_rows(states.device), chunking_method=None)
    states, weight = _operands(head, states)
    # PyTorch keeps its running sum in the operands' precision, and in bf16 that drifts.
    size = logit_rows(states.device) if states.dtype == torch.bfloat16 else len(targets)
    parts = zip(states.split(size), targets.split(size), strict=True)
    with torch.autocast(states.device.type, enabled=False):
        sums = [linear_cross_entropy(part, weight, wanted, reduction="sum", options=options) for part, wanted in parts]
    return torch.stack(sums).float().sum()


@torch.no_grad()
def token_scores(head: nn.Module, states: Tensor, targets: Tensor) -> Tensor:
    """For each target that is not `IGNORED`, its negative log-likelihood and the likeliest token: [targets, 2]."""
    scored = targets != IGNORED
    states, weight = _operands(head, states[scored])
    scores, rows = [], logit_rows(states.device)
    for part, wanted in zip(states.split(rows), targets[scored].split(rows), strict=True):
        logits = linear(part, weight).float()
        scores.append(torch.stack([cross_entropy(logits, wanted, reduction="none"), logits.argmax(-1).float()], -1))
    return torch.cat(scores)
