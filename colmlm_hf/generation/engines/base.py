"""What the decoding loop asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor


class Engine(ABC):
    """Runs any subset of a batch's rows, each by its own number of tokens, in one forward pass."""

    pads = False  # whether a row costs as much as the longest in its pass

    def __init__(self, batch_size: int) -> None:
        self._lengths = [0] * batch_size

    @abstractmethod
    def outcomes(
        self, streams: Mapping[int, Sequence[int]], counts: Mapping[int, int], asking: Container[int] = ()
    ) -> dict[int, list[Tensor]]:
        """Read what is new in each row's stream.

        Returns the fp32 logits after each of its last `counts` tokens; for the rows `asking`, the final states.
        """

    def next_logits(self, streams: Mapping[int, Sequence[int]]) -> Tensor:
        """[streams, vocabulary]. A stream may go on from any start of what its row has read."""
        for row, stream in streams.items():
            self.keep(row, len(stream) - 1)
        outcomes = self.outcomes(streams, dict.fromkeys(streams, 1))
        return torch.stack([outcomes[row][0] for row in streams])

    def keep(self, row: int, length: int) -> None:
        self.roll_back(row, max(0, self._lengths[row] - length))

    def roll_back(self, row: int, count: int) -> None:
        self._lengths[row] -= count

    def drop(self, row: int) -> None:
        self.roll_back(row, self._lengths[row])

    def close(self) -> None:  # noqa: B027
        """Hand on what is costly to make. The engine is not used again."""
