"""Batches of a stream, by size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def in_batches(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """A batch ends with the item that brings it to `limit`. Every item counts for at least 1."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + max(1, size(item))) >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
