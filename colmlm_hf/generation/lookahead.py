"""Reading tokens before the loop has chosen them.

A pass costs little more for a few further tokens. So a splice is followed by a draft, which is the value again, and
rows that have nothing to read come along with their likeliest token. The loop chooses as it always would; where it
chooses what was read, no pass is needed.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from colmlm_hf.generation.engines.base import Engine
from colmlm_hf.generation.rows import Row

_MOST_AHEAD = 16


class Lookahead:
    """`most_tokens` bounds a row's new visible tokens. With `guessing`, the likeliest token is the one to expect."""

    def __init__(self, engine: Engine, rows: list[Row], most_tokens: int, guessing: bool, use_cache: bool) -> None:
        self._engine, self._rows, self._most_tokens, self._use_cache = engine, rows, most_tokens, use_cache
        self._guessing = guessing and use_cache and not engine.pads
        self._read: list[list[int]] = [[] for _ in rows]
        self._known: list[dict[int, Tensor]] = [{} for _ in rows]  # by the number of tokens read

    def after(self, streams: Mapping[int, list[int]], drafts: Mapping[int, Sequence[int]] = {}) -> dict[int, Tensor]:
        """For each stream, the next token's logits; or the final state, if it adds `<FACT>` to its row's."""
        reads, counts = {}, {}
        for index, stream in streams.items():
            if not self._follow(index, stream):
                draft = drafts.get(index, ())[: self._room(index, len(stream))]
                reads[index], counts[index] = [*stream, *draft], 1 + len(draft)
        if reads:
            guesses = self._guesses(reads) if self._guessing else {}
            self._run(reads | guesses, counts | dict.fromkeys(guesses, 1))
        return {index: self._known[index][len(stream)] for index, stream in streams.items()}

    def drop(self, index: int) -> None:
        self._engine.drop(index)
        self._read[index], self._known[index] = [], {}

    def _is_query(self, index: int, read: list[int]) -> bool:
        return read[-1] == self._rows[index].control.fact and len(read) > len(self._rows[index].stream)

    def _room(self, index: int, length: int) -> int:
        """How many more tokens could be of use after the first `length`. The very last one is never read."""
        row = self._rows[index]
        ahead = length - len(row.stream)
        return max(0, min(min(_MOST_AHEAD, self._most_tokens - 1 - len(row.new)) - ahead, row.context_length - length))

    def _follow(self, index: int, stream: list[int]) -> bool:
        """Whether the stream has been read. If not, what was read beyond the start that they share is taken back."""
        read, known = self._read[index], self._known[index]
        for length in [length for length in known if length < len(stream)]:
            del known[length]
        if len(stream) in known and read[: len(stream)] == stream:
            return True
        shared = min(len(read), len(stream) - 1) if self._use_cache else 0
        while read[:shared] != stream[:shared]:
            shared -= 1
        self._engine.roll_back(index, len(read) - shared)
        known.clear()
        return False

    def _guesses(self, busy: Mapping[int, list[int]]) -> dict[int, list[int]]:
        idle = [
            index
            for index, read in enumerate(self._read)
            if read and index not in busy and not self._is_query(index, read) and self._room(index, len(read))
        ]
        if not idle:
            return {}
        likeliest = torch.stack([self._known[index][len(self._read[index])].argmax() for index in idle]).tolist()
        return {index: [*self._read[index], token] for index, token in zip(idle, likeliest, strict=True)}

    def _run(self, reads: dict[int, list[int]], counts: dict[int, int]) -> None:
        """Keeps the outcomes of each row's last `counts` tokens."""
        asking = {index for index, read in reads.items() if self._is_query(index, read)}
        for index, outcomes in self._engine.outcomes(reads, counts, asking).items():
            self._read[index] = reads[index]
            self._known[index].update(enumerate(outcomes, len(reads[index]) - counts[index] + 1))
