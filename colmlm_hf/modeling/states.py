"""Running the model for keys and queries, with no LM head."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from colmlm_hf.corpus.documents import check_text
from colmlm_hf.corpus.encoding import Encoder, Passage
from colmlm_hf.generation.prompts import check_length
from colmlm_hf.modeling.keys import KeyRecipe, distinct_tokens
from colmlm_hf.modeling.packing import masked_inputs, pack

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
            states = model.model(**masked_inputs(batch, model.dtype)).last_hidden_state.flatten(0, 1)
            found = states[batch["keys"]].split([len(passage.keys) for passage in chosen])
            keys.update(zip(indices, found, strict=True))
            found = states[batch["late_keys"]].split([len(passage.branches) for passage in chosen])
            late_keys.update(zip(indices, found, strict=True))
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


def make_queries(model: Any, tokenizer: Any, recipe: KeyRecipe, states: Tensor, contexts: Sequence[str]) -> np.ndarray:
    """`contexts` are the visible texts that lead up to `states`."""
    pooled = pool(model, tokenizer, contexts, recipe.query_words).to(states.device) if recipe.pooled_weight else None
    return recipe.vectors(states, pooled=pooled).cpu().numpy()


def question_queries(model: Any, tokenizer: Any, recipe: KeyRecipe, questions: Sequence[str]) -> np.ndarray:
    encoder = Encoder(tokenizer, model.config.control_ids, model.config.context_length)
    passages = [encoder.question(check_text(question, "A question").strip()) for question in questions]
    for passage in passages:
        check_length(len(passage) - len(encoder.start) - 1, encoder.window - len(encoder.start), "question")
    return make_queries(model, tokenizer, recipe, read_states(model, passages)[0], questions)
