"""Reading tokens before the loop has chosen them.

A pass costs little more for a few further tokens. So a splice is followed by a draft, which is the value again, and
rows that have nothing to read come along on their likeliest path, lookups included. The loop chooses as it always
would; where it chooses what was read, no pass is needed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from colmlm_hf.corpus.markup import visible_ids
from colmlm_hf.generation.engines.base import Engine
from colmlm_hf.generation.methods.base import Found, Method
from colmlm_hf.generation.rows import Row

_MOST_AHEAD = 16
Reading = tuple[list[int], int]  # a stream, and how many of its last tokens' outcomes to keep


@dataclass
class _Path:
    """What the engine has read of a row, and what came of it, by the number of tokens before."""

    row: Row
    read: list[int] = field(default_factory=list)
    outcomes: dict[int, Tensor] = field(default_factory=dict)  # logits, or the state of a query
    found: dict[int, Found] = field(default_factory=dict)

    def is_query(self, read: list[int]) -> bool:
        return len(read) > len(self.row.stream) and read[-1] == self.row.control.fact

    def context(self) -> list[int]:
        return self.row.prompt + self.row.new + visible_ids(self.read[len(self.row.stream) :], self.row.control)


class Lookahead:
    """`most_tokens` bounds a row's new visible tokens. With `guessing`, the likeliest token is the one to expect."""

    guesses = True

    def __init__(
        self,
        engine: Engine,
        method: Method,
        rows: list[Row],
        most_tokens: int,
        guessing: bool,
        use_cache: bool,
    ) -> None:
        self._engine, self._method, self._most_tokens, self._use_cache = engine, method, most_tokens, use_cache
        self._guessing = guessing and self.guesses and use_cache and not engine.pads
        self._paths = [_Path(row) for row in rows]

    def logits(self, indices: Sequence[int], splices: Mapping[int, list[int]] = {}) -> Tensor:
        """For the next token of each of these rows. `splices` are what some of them end in."""
        return torch.stack(self._outcomes({index: self._paths[index].row.stream for index in indices}, splices))

    def look_up(self, asking: Sequence[int], chosen: Mapping[int, int]) -> list[Found]:
        """Each asking row's lookup and splice. If that takes a pass, the others read their `chosen` tokens in it."""
        paths = self._paths
        waiting = {
            index: paths[index].row.control.fact
            for index in asking
            if len(paths[index].row.stream) not in paths[index].found
        }
        if waiting:
            tokens = {index: token for index, token in chosen.items() if index not in asking} | waiting
            self._read({index: [*paths[index].row.stream, token] for index, token in tokens.items()}, {})
            self._search()
        return [paths[index].found[len(paths[index].row.stream)] for index in asking]

    def drop(self, index: int) -> None:
        self._engine.drop(index)
        self._paths[index] = _Path(self._paths[index].row)

    def _outcomes(self, streams: Mapping[int, list[int]], splices: Mapping[int, list[int]]) -> list[Tensor]:
        self._read(streams, splices)
        return [self._paths[index].outcomes[len(stream)] for index, stream in streams.items()]

    def _wants_state(self, index: int, read: list[int]) -> bool:
        return self._paths[index].is_query(read)

    def _read(self, streams: Mapping[int, list[int]], splices: Mapping[int, list[int]]) -> None:
        readings = {
            index: self._drafted(self._paths[index], stream, splices.get(index, []))
            for index, stream in streams.items()
            if not self._follow(index, stream)
        }
        if not readings:
            return
        if self._guessing:
            readings |= self._guesses(readings)
        reads = {index: read for index, (read, _) in readings.items()}
        counts = {index: count for index, (_, count) in readings.items()}
        asking = {index for index, read in reads.items() if self._wants_state(index, read)}
        for index, outcomes in self._engine.outcomes(reads, counts, asking).items():
            self._paths[index].read = reads[index]
            self._paths[index].outcomes.update(enumerate(outcomes, len(reads[index]) - counts[index] + 1))

    def _follow(self, index: int, stream: list[int]) -> bool:
        """Whether the stream has been read. If not, what was read beyond the start that they share is taken back."""
        path = self._paths[index]
        path.outcomes = {length: one for length, one in path.outcomes.items() if length >= len(path.row.stream)}
        if len(stream) in path.outcomes and path.read[: len(stream)] == stream:
            return True
        shared = min(len(path.read), len(stream) - 1) if self._use_cache else 0
        while path.read[:shared] != stream[:shared]:
            shared -= 1
        self._take_back(index, shared)
        path.found = {length: one for length, one in path.found.items() if length <= shared}
        return False

    def _take_back(self, index: int, kept: int) -> None:
        path = self._paths[index]
        self._engine.roll_back(index, len(path.read) - kept)
        path.read = path.read[:kept]
        path.outcomes = {length: one for length, one in path.outcomes.items() if length <= kept}

    def _room(self, path: _Path, length: int) -> int:
        """How many more tokens could be of use after the first `length`. A row's very last one is never read."""
        row, ahead = path.row, len(visible_ids(path.read[len(path.row.stream) :], path.row.control))
        return max(0, min(min(_MOST_AHEAD, self._most_tokens - 1 - len(row.new)) - ahead, row.context_length - length))

    def _drafted(self, path: _Path, stream: list[int], splice: list[int]) -> Reading:
        draft = self._method.draft(splice)[: self._room(path, len(stream))] if splice else []
        return [*stream, *draft], 1 + len(draft)

    def _search(self) -> None:
        """One search for all rows that stand at a new query."""
        paths = [path for path in self._paths if path.is_query(path.read) and len(path.read) - 1 not in path.found]
        if paths:
            states = torch.stack([path.outcomes[len(path.read)] for path in paths])
            for path, found in zip(
                paths, self._method.retrieve(states, [path.context() for path in paths]), strict=True
            ):
                path.found[len(path.read) - 1] = found

    def _guesses(self, busy: Mapping[int, Reading]) -> dict[int, Reading]:
        self._search()
        guesses, choosing = {}, {}
        for index, path in enumerate(self._paths):
            if index in busy or path.row.stop_reason or not self._room(path, len(path.read)):
                continue
            if not path.is_query(path.read):
                choosing[index] = path.outcomes[len(path.read)]
            elif not (splice := path.found[len(path.read) - 1][1]):
                self._take_back(index, len(path.read) - 1)
                choosing[index] = path.outcomes[len(path.read)]
            elif len(path.read) + len(splice) < path.row.context_length:
                guesses[index] = self._drafted(path, path.read + splice, splice)
        if choosing:
            for index, best in zip(
                choosing, torch.stack(list(choosing.values())).topk(2).indices.tolist(), strict=True
            ):
                path = self._paths[index]
                banned = len(path.read) in path.found or path.read[-1] == path.row.control.fact_end
                guesses[index] = [*path.read, best[banned and best[0] == path.row.control.fact]], 1
        return guesses
