"""The loss that keeps an adapted model, with lookups off, close to its backbone.

It compares the two with the control tokens masked. So unlike the next-token loss on plain text, it does not teach the
model to stop looking things up, and it covers the places where `<FACT>` has taken nearly all the probability.
"""

from itertools import pairwise
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor
from torch.nn.functional import linear

from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.corpus.markup import ControlIds
from colmlm_hf.modeling.attention import concatenate, model_inputs
from colmlm_hf.modeling.losses import logit_rows

_SHORTEST = 32  # tokens; what is shorter is mostly a question


def plain_runs(batch: dict[str, Any], control: ControlIds) -> list[range]:
    """Where in the batch's row each passage begins as plain text: up to its first block or branch."""
    ids, positions = batch["input_ids"][0].tolist(), batch["position_ids"][0].tolist()
    firsts = [place for place, position in enumerate(positions) if position == 0]
    runs = []
    for first, end in pairwise([*firsts, len(ids)]):
        others = (place for place in range(first, end) if ids[place] in control or positions[place] != place - first)
        runs.append(range(first, next(others, end)))
    return [run for run in runs if len(run) >= _SHORTEST]


class Anchor:
    """One batch's sampled positions, and the backbone's states there."""

    @torch.no_grad()
    def __init__(self, model: Any, batch: dict[str, Any], control: ControlIds, fraction: float) -> None:
        adapted, ids = extract_model_from_parallel(model), batch["input_ids"][0]
        self._head, self._masked = adapted.get_output_embeddings().weight, list(control)
        runs = plain_runs(batch, control)
        places = torch.tensor([place for run in runs for place in run], dtype=torch.long, device=ids.device)
        sampled = torch.rand(len(places), device=ids.device) < fraction
        self.places, self._wanted = places[sampled], self._head[:0]
        if runs:
            plain = concatenate([Passage.prompt(ids[run.start : run.stop].tolist()) for run in runs])
            plain = {name: one.to(ids.device) if isinstance(one, Tensor) else one for name, one in plain.items()}
            with adapted.disable_adapter():
                self._wanted = adapted.get_base_model().model(**model_inputs(plain)).last_hidden_state[0, sampled]

    def _log_probabilities(self, states: Tensor) -> Tensor:
        logits = linear(states, self._head).float()
        logits[:, self._masked] = torch.finfo(logits.dtype).min / 2
        return logits.log_softmax(-1)

    def divergence(self, states: Tensor) -> Tensor:
        """KL(backbone, model), summed over `places`, whose `states` these are. It never holds all the logits."""
        total, slopes, rows = states.new_zeros((), dtype=torch.float32), [], logit_rows(states.device)
        with torch.no_grad():
            for own, wanted in zip(states.split(rows), self._wanted.split(rows), strict=True):
                own, wanted = self._log_probabilities(own), self._log_probabilities(wanted)
                chances = wanted.exp()
                total += (chances * (wanted - own)).sum()
                slopes.append((own.exp_() - chances).to(self._head.dtype) @ self._head)
        pull = (states * torch.cat(slopes)).sum()  # for its gradient alone
        return total + (pull - pull.detach())
