"""Corpora mixed by weight and packed into an endless series of rows.

Rows are made in rounds: draw a pool of pieces, pack it, shuffle the rows. A position is therefore small: the cursors
at the start of a round, and how many of its rows are taken. Going on from it repeats that one round.
"""

import random
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from colmlm_hf.training.corpora import Cursor, MappedCorpus, Order, StreamedCorpus
from colmlm_hf.training.pieces import Piece

_MAPPED_ROUND_ROWS = 1024
_STREAMED_ROUND_ROWS = 64  # few, since a stream's round is tokenized in one go

Position = dict[str, Any]  # plain JSON


class Draw(NamedTuple):
    corpus: int
    length: int
    handle: Any


def fill_rows(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Indices by row: longest first, each into the fullest row that takes it. One that is too long stands alone."""
    rows: list[list[int]] = []
    spare: list[tuple[int, int]] = []  # (tokens left, row), sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect_left(spare, (lengths[index], 0))
        if place == len(spare):
            spare.append((room, len(rows)))
            rows.append([])
        left, row = spare.pop(place)
        rows[row].append(index)
        insort(spare, (left - lengths[index], row))
    return rows


@dataclass
class Mixture:
    """Weights are shares of tokens. Without `packing`, a row is one piece."""

    corpora: Sequence[MappedCorpus | StreamedCorpus]
    weights: Sequence[float] = (1,)
    cooldown_weights: Sequence[float] | None = None
    packing: bool = True

    @property
    def streamed(self) -> bool:
        return isinstance(self.corpora[0], StreamedCorpus)

    @property
    def row_length(self) -> int:
        return self.corpora[0].encode.length

    def start(self) -> Position:
        cursors = [asdict(Cursor()) for _ in self.corpora]
        return {"rows": 0, "taken": 0, "cursors": cursors, "drawn": [0] * len(cursors), "skipped": 0}

    def pieces(self, row: list[Draw]) -> list[Piece]:
        return [self.corpora[draw.corpus].piece(draw.handle) for draw in row]

    def _pool(self, readers: list[Iterator[Any]], drawn: list[int], weights: Sequence[float]) -> list[Draw]:
        """It ends early where a pass does, so that no piece is in it twice, unless a mix would then pack badly."""
        pool: list[Draw] = []
        limit = sum(drawn) + self.row_length * (_STREAMED_ROUND_ROWS if self.streamed else _MAPPED_ROUND_ROWS)
        used = [index for index, weight in enumerate(weights) if weight]
        least = sum(drawn) + self.row_length * _STREAMED_ROUND_ROWS * (len(used) > 1)
        while sum(drawn) < limit:
            behind = min(used, key=lambda index: drawn[index] / weights[index])
            if not (found := next(readers[behind])) and sum(drawn) >= least:
                break
            pool += [Draw(behind, length, handle) for length, handle in found]
            drawn[behind] += sum(length for length, _ in found)
        return pool

    def _packed(self, pool: list[Draw]) -> list[list[Draw]]:
        if not self.packing:
            return [[draw] for draw in pool]
        return [[pool[index] for index in row] for row in fill_rows([draw.length for draw in pool], self.row_length)]

    def rows(self, position: Position, order: Order, cooldown_row: int) -> Iterator[tuple[list[Draw], Position]]:
        """Each row after `position`, with the position after it. The cooldown's weights hold from `cooldown_row` on."""
        cursors, drawn = [Cursor(**cursor) for cursor in position["cursors"]], list(position["drawn"])
        readers = [corpus.read(cursor, order) for corpus, cursor in zip(self.corpora, cursors, strict=True)]
        taken = position["taken"]
        first = position["rows"] - taken  # of the round
        while True:
            start: Position = {"cursors": [asdict(cursor) for cursor in cursors], "drawn": list(drawn)}
            weights = self.cooldown_weights if self.cooldown_weights and first >= cooldown_row else self.weights
            rows = self._packed(self._pool(readers, drawn, weights))
            if order.seed is not None:
                random.Random(f"{order.seed} {first}").shuffle(rows)
            if self.cooldown_weights and first < cooldown_row <= first + len(rows):
                rows, drawn = rows[: cooldown_row - first], [0] * len(drawn)
            start["skipped"] = sum(cursor.skipped for cursor in cursors)
            for count, row in enumerate(rows[taken:], taken + 1):
                yield row, {**start, "rows": first + count, "taken": count}
            first, taken = first + len(rows), 0

    def first_round(self, order: Order) -> list[list[Draw]]:
        readers = [corpus.read(Cursor(), order) for corpus in self.corpora]
        return self._packed(self._pool(readers, [0] * len(readers), self.weights))
