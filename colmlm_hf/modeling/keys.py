"""Key recipes: how the model's states become a fact's key and a context's query."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from colmlm_hf.corpus.markup import text_ids
from colmlm_hf.errors import CoLMLMError

_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class KeyRecipe:
    """With the defaults, a key or query is the normalised final state and nothing else, as in the paper."""

    name: str = "paper"
    late_weight: float = 0.0  # the share of a key's state that is read after the span's sentence
    pooled_weight: float = 0.0  # the share of a score that comes from pooled input embeddings
    query_words: int = 0  # how many of a context's last words its query pools
    window: int | None = None  # the tokens of a document that are read at once; None is the model's context
    blocks: bool = True  # whether a document is read with its facts' blocks in it, or as plain text
    reranked: int = 0  # how many of the nearest facts the model's ranker scores anew
    projection: int = 0  # the size that a learned matrix brings states to
    marked: bool = True  # whether a state is read at `<FACT>`, or at the token before the span
    encoded: int = 0  # the size of keys that the text encoder makes of written queries, with no state in them

    @classmethod
    def named(cls, name: str) -> "KeyRecipe":
        if name not in _RECIPES:
            raise CoLMLMError(f"There is no key recipe {name!r}. Choose one of: {', '.join(_RECIPES)}.")
        return _RECIPES[name]

    def dimension(self, hidden_size: int) -> int:
        return self.encoded or (self.projection or hidden_size) * (2 if self.pooled_weight else 1)

    def vectors(self, states: Tensor, late: Tensor | None = None, pooled: Tensor | None = None) -> Tensor:
        """Unit vectors whose inner product is the weighted mean of the states' cosine and the pooled cosine."""
        vectors = normalize(states.float(), dim=-1)
        if late is not None:
            vectors = normalize(vectors.lerp(normalize(late.float(), dim=-1), self.late_weight), dim=-1)
        if pooled is not None:
            pooled = pooled[..., -vectors.shape[-1] :]  # the widest axes of the embeddings, under a projection
            parts = [(1 - self.pooled_weight) ** 0.5 * vectors, self.pooled_weight**0.5 * normalize(pooled, dim=-1)]
            vectors = torch.cat(parts, dim=-1)
        return vectors


_RECIPES = {
    "paper": KeyRecipe(),
    "late": KeyRecipe("late", 0.5, 0.5, query_words=32, window=384),
    "starter": KeyRecipe("starter", 0.5, 0.5, query_words=32, window=384, blocks=False, reranked=32),
}


def distinct_tokens(tokenizer: Any, text: str, last_words: int = 0) -> list[int]:
    """The tokens of a text's words, each word spelt the same way wherever it stands and whatever its case."""
    words = _WORD.findall(text.casefold())[-last_words:]
    return sorted(set(text_ids(tokenizer, "".join(f" {word}" for word in words))))


class Pooling(nn.Module):
    """Sums the backbone's own input embeddings, whitened and weighted by inverse document frequency. Not trained."""

    mean: Tensor
    whitening: Tensor
    idf: Tensor

    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(hidden_size))
        self.register_buffer("whitening", torch.eye(hidden_size))
        self.register_buffer("idf", torch.ones(vocab_size))

    @torch.no_grad()
    def fit(self, embeddings: nn.Module, documents: Iterable[list[int]]) -> None:
        """`documents` are the distinct tokens of each text of a corpus."""
        table = embeddings(torch.arange(len(self.idf), device=self.idf.device)).float().cpu()
        variances, axes = torch.linalg.eigh(table.T.cov())
        self.mean.copy_(table.mean(0))
        self.whitening.copy_(axes * variances.clamp_min(variances.max() * 1e-6).rsqrt())
        counts, total = torch.zeros(len(self.idf)), 0
        for tokens in documents:
            counts[tokens] += 1
            total += 1
        self.idf.copy_(((total + 1) / (counts + 0.5)).log())

    def forward(self, embeddings: nn.Module, bags: Sequence[list[int]]) -> Tensor:
        """One unit vector per bag of tokens, and zeros for an empty bag: [bags, hidden]."""
        device = self.idf.device
        ids = torch.tensor([token for bag in bags for token in bag], dtype=torch.long, device=device)
        owners = torch.tensor([row for row, bag in enumerate(bags) for _ in bag], dtype=torch.long, device=device)
        weighted = (embeddings(ids).float() - self.mean.float()) * self.idf[ids, None].float()
        sums = weighted.new_zeros(len(bags), len(self.mean)).index_add_(0, owners, weighted)
        return normalize(sums @ self.whitening.float(), dim=-1)
