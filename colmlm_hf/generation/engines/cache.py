"""The keys and values of attention, with each token at its own position in its own row."""

from torch import Tensor


class RowCache:
    """So rows differ in length with no holes, and move separately. What lies beyond a row's length is never read."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.buffers: dict[tuple[int, str], Tensor] = {}  # by layer and kind: [batch, heads, capacity, head size]

    def capacity_for(self, end: int) -> int:
        return end * 5 // 4 + 32

    def buffer(self, name: tuple[int, str], like: Tensor, end: int) -> Tensor:
        """With room for `end` positions of states `like` [anything, heads, ..., head size]."""
        buffer = self.buffers.get(name)
        if buffer is None or buffer.shape[2] < end:
            grown = like.new_zeros(self.batch_size, like.shape[1], self.capacity_for(end), like.shape[-1])
            if buffer is not None:
                grown[:, :, : buffer.shape[2]] = buffer
            buffer = self.buffers[name] = grown
        return buffer

    def copy(self, source: int, target: int, length: int) -> None:
        for buffer in self.buffers.values():
            buffer[target, :, :length] = buffer[source, :, :length]
