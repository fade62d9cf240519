"""Co-LMLM's own method: the query is the model's state at `<FACT>`."""

from collections.abc import Sequence

from torch import Tensor

from colmlm_hf.generation.methods.base import Found, Method


class ContinuousQuery(Method):
    def retrieve(self, states: Tensor, contexts: Sequence[list[int]]) -> list[Found]:
        texts = self._texts(contexts)
        return list(map(self._found, self._search(states, texts), texts))
