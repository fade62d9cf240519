"""The loss of one optimizer step, whichever way its batch is split over ranks and accumulation steps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from colmlm_hf.modeling.attention import model_inputs
from colmlm_hf.modeling.contrastive import contrast, summed
from colmlm_hf.modeling.fusion import Memory
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.losses import next_tokens, token_loss
from colmlm_hf.modeling.packing import IGNORED
from colmlm_hf.modeling.text_encoder import TextEncoder
from colmlm_hf.training.anchoring import Anchor
from colmlm_hf.training.arguments import CONTRASTIVE, CoLMLMTrainingArguments
from colmlm_hf.training.choosing import choice_terms

States = dict[str, Tensor]  # at a batch's "keys", "late_keys" and "queries": each [count, hidden]


def forward(
    model: Any, config: Any, batch: dict[str, Any], scorer: Callable[..., Tensor], targets: Tensor, **more: Tensor
) -> tuple[Tensor, States]:
    """`more` are other places whose final states are wanted, by name."""
    memory = None
    if config.method == "cross-attention":
        memory = Memory(batch["memory"], TextEncoder.of(config, targets.device).recalled(batch["texts"]))
    outputs = model(**model_inputs(batch), scorer=partial(scorer, targets=targets), memory=memory)
    places = {name: batch[name] for name in ("keys", "late_keys", "queries")}
    found = outputs.queries.flatten(0, 1)[torch.cat(list(places.values()))]
    states = dict(zip(places, found.split([len(one) for one in places.values()]), strict=True))
    return outputs.scores, states | {name: outputs.last_hidden_state.flatten(0, 1)[at] for name, at in more.items()}


def contrastive_terms(
    states: Sequence[States], batches: Sequence[dict[str, Any]], args: CoLMLMTrainingArguments, recipe: KeyRecipe
) -> tuple[dict[str, Tensor], list[States]]:
    """The figures of these batches' pairs with those of the other ranks, and by batch the gradients of `weighted`."""
    joined = {name: torch.cat([part[name].detach() for part in states]) for name in states[0]}
    if recipe.blocks:
        figures, gradients = _pair_terms(joined, batches, args)
    else:
        figures, gradients = choice_terms(joined, batches, args, recipe)
    parts = {name: whole.split([len(part[name]) for part in states]) for name, whole in gradients.items()}
    return figures, [{name: parts[name][index] for name in parts} for index in range(len(states))]


def _pair_terms(
    joined: States, batches: Sequence[dict[str, Any]], args: CoLMLMTrainingArguments
) -> tuple[dict[str, Tensor], States]:
    masked = args.mask_same_questions or args.method == "cross-attention"  # whose questions have a key for each token
    questions = torch.cat([batch["questions"] for batch in batches]) if masked else None
    keys = contrast(joined["keys"], joined["queries"], args.contrastive_temperature, questions)
    figures = {"contrastive_loss": keys.loss, "right": keys.right, "pairs": keys.right.new_tensor(keys.pairs)}
    figures["weighted"] = args.contrastive_weight * keys.loss
    gradients = {"keys": keys.key_gradients, "queries": keys.query_gradients}
    for gradient in gradients.values():
        gradient *= args.contrastive_weight
    if args.late_key_weight:
        late = contrast(joined["late_keys"], joined["queries"], args.contrastive_temperature, questions)
        figures["late_key_loss"] = late.loss
        figures["weighted"] += args.late_key_weight * late.loss
        gradients["late_keys"] = args.late_key_weight * late.key_gradients
        gradients["queries"] += args.late_key_weight * late.query_gradients
    return figures, gradients


class Step:
    """Hands out one loss for each of this rank's `batches`, to be backpropagated before the next is asked for.

    Their gradients, summed over the batches and averaged over the ranks, are those of the whole batch's loss. With
    gradient caching, the later batches are first run without gradients, so that InfoNCE has all pairs at once. Its
    gradient for each state is kept, and enters that batch's backward pass. The first batch needs no such run.
    """

    def __init__(self, batches: Sequence[dict[str, Any]], args: CoLMLMTrainingArguments, config: Any) -> None:
        self._batches, self._args, self._config, self._control = batches, args, config, config.control_ids
        self._recipe = KeyRecipe(**config.key_recipe)
        self._done = 0
        self._gradients: list[States] = []
        self._random_states: dict[int, Any] = {}
        self._device = batches[0]["input_ids"].device
        self._token_sum = torch.zeros((), device=self._device)
        self._divergence = torch.zeros((), device=self._device)
        self._anchors: list[Anchor] = []
        self._contrasts: list[dict[str, Tensor]] = []

    @property
    def finished(self) -> bool:
        return self._done == len(self._batches)

    def _targets_of(self, batch: dict[str, Any]) -> Tensor:
        targets, fraction = next_tokens(batch["labels"]), self._args.token_loss_fraction
        if fraction == 1:
            return targets
        sampled = torch.rand(targets.shape, device=self._device) < fraction
        return targets.where(sampled | (targets == self._control.fact), IGNORED)

    def _random_state(self) -> Any:
        return torch.get_rng_state(), *get_device_states(self._token_sum)

    def _restore(self, state: Any) -> None:
        torch.set_rng_state(state[0])
        if state[1]:
            set_device_states(*state[1:], device_type=self._device.type)

    @torch.no_grad()
    def _preview(self, model: Any, index: int) -> States:
        self._random_states[index] = self._random_state()  # dropout has to fall the same way the second time
        nothing = torch.full_like(self._targets[index], IGNORED)
        return forward(model, self._config, self._batches[index], token_loss, nothing)[1]

    def _begin(self, model: Any) -> None:
        self._targets = [self._targets_of(batch) for batch in self._batches]
        self._scored = summed(torch.stack([(one != IGNORED).sum() for one in self._targets]).sum()).clamp_min(1)
        if self._args.backbone_weight:
            self._anchors = [Anchor(model, one, self._control, self._args.token_loss_fraction) for one in self._batches]
            count = self._scored.new_tensor(sum(len(anchor.places) for anchor in self._anchors))
            self._anchored = summed(count).clamp_min(1)

    def next_loss(self, model: Any) -> Tensor:
        args, index, contrastive = self._args, self._done, self._args.method in CONTRASTIVE
        if index == 0:
            self._begin(model)
        group = range(index, len(self._batches) if args.gradient_caching else index + 1)
        later = [self._preview(model, other) for other in group[1:]] if contrastive and not self._gradients else []

        resumed = self._random_state() if index in self._random_states else None
        if resumed:
            self._restore(self._random_states[index])
        more = {"anchored": self._anchors[index].places} if self._anchors else {}
        token_sum, states = forward(model, self._config, self._batches[index], token_loss, self._targets[index], **more)
        if resumed:
            self._restore(resumed)
        self._token_sum += token_sum.detach()
        self._done += 1
        loss = token_sum * args.world_size / self._scored
        if self._anchors:
            divergence = self._anchors[index].divergence(states.pop("anchored")) / self._anchored
            self._divergence += divergence.detach()
            loss = loss + args.backbone_weight * args.world_size * divergence
        if not contrastive:
            return loss

        if not self._gradients:
            batches = self._batches[index : group.stop]
            figures, self._gradients = contrastive_terms([states, *later], batches, args, self._recipe)
            self._contrasts.append(figures)
        pull = torch.stack([(states[name] * slope).sum() for name, slope in self._gradients.pop(0).items()]).sum()
        scale = args.world_size / (1 if args.gradient_caching else len(self._batches))
        # `pull` is there for its gradient alone. The value comes from the contrast, shared out among the batches.
        return loss + scale * (pull - pull.detach()) + self._contrasts[-1]["weighted"] / len(self._batches)

    def figures(self) -> dict[str, float]:
        """Over all ranks, each of which has to call this after its last loss."""
        read = sum(batch["input_ids"].numel() for batch in self._batches)
        token_loss, tokens = summed(torch.stack([self._token_sum / self._scored, self._token_sum.new_tensor(read)]))
        sums: dict[str, float] = defaultdict(float)
        for figures in self._contrasts:
            for name, value in figures.items():
                sums[name] += value.item() / (len(self._contrasts) if name.endswith("_loss") else 1)
        sums.pop("weighted", None)
        if self._anchors:
            sums["backbone_loss"] = summed(self._divergence.clone()).item()
        return {"token_loss": token_loss.item(), "tokens": tokens.item(), **sums}
