"""Running the model for keys and queries, with no LM head."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from colmlm_hf.corpus.documents import check_text
from colmlm_hf.corpus.encoding import Encoder, Passage
from colmlm_hf.generation.llama import Llama, attention, is_llama
from colmlm_hf.generation.prompts import check_length
from colmlm_hf.modeling.keys import KeyRecipe, distinct_tokens
from colmlm_hf.modeling.packing import allowed_keys, masked_inputs, pack
from colmlm_hf.modeling.text_encoder import TextEncoder

# On a CPU, larger batches leave the processor's cache and get slower.
_CPU_TOKENS, _GPU_TOKENS = 1024, 16384


def batches(passages: Sequence[Sized], device: torch.device) -> Iterator[list[int]]:
    """Indices of passages of like length, up to a budget of tokens at a time."""
    budget = _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS
    batch: list[int] = []
    for index in sorted(range(len(passages)), key=lambda index: -len(passages[index])):
        if batch and (len(batch) + 1) * len(passages[batch[0]]) > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def _states_at(model: Any, batch: dict[str, Tensor], places: Tensor) -> Tensor:
    """Among the flattened rows of `pack`."""
    if not is_llama(model.model):
        return model.model(**masked_inputs(batch, model.dtype)).last_hidden_state.flatten(0, 1)[places]
    llama, ids = Llama(model.model), batch["input_ids"]
    mask = llama.mask(allowed_keys(batch["reach"]))

    def attend(layer: int, queries: Tensor, *others: Tensor) -> Tensor:
        keys, values = (states.unflatten(0, ids.shape).transpose(1, 2) for states in others)
        return attention(queries, keys, values, mask)

    return llama(ids.flatten(), batch["position_ids"].flatten(), attend, places)


@torch.no_grad()
def read_states(
    model: Any, passages: Sequence[Passage], advance: Callable[[int], None] | None = None
) -> tuple[Tensor, Tensor]:
    """The final states at the passages' keys and at their late keys, in order: each [count, hidden]."""
    keys: dict[int, Tensor] = {}
    late_keys: dict[int, Tensor] = {}
    was_training = model.training
    if was_training:
        model.eval()
    try:
        for indices in batches(passages, model.device):
            chosen = [passages[index] for index in indices]
            batch = {name: tensor.to(model.device) for name, tensor in pack(chosen).items()}
            states = _states_at(model, batch, torch.cat([batch["keys"], batch["late_keys"]]))
            found = states.split([len(one.keys) for one in chosen] + [len(one.branches) for one in chosen])
            keys.update(zip(indices, found[: len(chosen)], strict=True))
            late_keys.update(zip(indices, found[len(chosen) :], strict=True))
            if advance:
                advance(len(batch["keys"]))
    finally:
        if was_training:
            model.train()
    order = range(len(passages))
    return torch.cat([keys[index] for index in order]), torch.cat([late_keys[index] for index in order])


@torch.no_grad()
def pool(model: Any, tokenizer: Any, texts: Sequence[str], last_words: int = 0) -> Tensor:
    bags = [distinct_tokens(tokenizer, text, last_words) for text in texts]
    return model.pooling(model.get_input_embeddings(), bags)


@torch.no_grad()
def projected(model: Any, recipe: KeyRecipe, states: Tensor) -> Tensor:
    return model.projection(states) if recipe.projection else states


def make_queries(model: Any, tokenizer: Any, recipe: KeyRecipe, states: Any, texts: Sequence[str]) -> np.ndarray:
    """`texts` are the visible ones that lead up to `states`. For the text encoder they are the queries, and suffice."""
    if recipe.encoded:
        return TextEncoder.of(model.config, model.device)(texts).numpy()
    pooled = pool(model, tokenizer, texts, recipe.query_words).to(states.device) if recipe.pooled_weight else None
    return recipe.vectors(projected(model, recipe, states), pooled=pooled).cpu().numpy()


def question_queries(model: Any, tokenizer: Any, recipe: KeyRecipe, questions: Sequence[str]) -> np.ndarray:
    encoder = Encoder(tokenizer, model.config.control_ids, model.config.context_length)
    passages = [encoder.question(check_text(question, "A question").strip()) for question in questions]
    for passage in passages:
        check_length(len(passage) - len(encoder.start) - 1, encoder.window - len(encoder.start), "question")
    return make_queries(model, tokenizer, recipe, None if recipe.encoded else model._query_states(passages), questions)
