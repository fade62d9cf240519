"""The likelihood of given text, with real lookups on the way if the system has a base.

Every token is read once: a lookup goes on from the cache, and so does a text that begins like another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.system import System
from colmlm_hf.generation.engines.flat import torch_engine
from colmlm_hf.generation.methods.written import write_queries
from colmlm_hf.knowledge.records import Record
from colmlm_hf.modeling.config import check_backbone
from colmlm_hf.modeling.losses import logit_rows

_CACHED_TOKENS = {"cpu": 24_000, "mps": 24_000, "cuda": 96_000}
_TOKENS_AT_ONCE = {"cpu": 1024, "mps": 4096, "cuda": 16384}
_FORWARD_COST = 32  # a pass costs about as much as this many tokens, so that much padding is worth it
_WORTH_SHARING = 12


class Score(NamedTuple):
    """Negative log-likelihoods, summed."""

    loss: float  # of the predicted text
    fact_loss: float  # of emitting each <FACT>, or each written query
    tokens: int
    greedy: bool  # each token of the text was the likeliest
    lookups: list[Record]


def emptied(passage: Passage, system: System, keep_openings: bool) -> Passage:
    """Without its blocks, or with their `<FACT>` alone, which `score` then looks up at."""
    kept, inside, control = Passage([], []), False, system.control
    keep_openings &= not system.fuses  # it looks up at every token
    for token, predicted in zip(passage.ids, passage.predicted, strict=True):
        if not inside and (keep_openings or token != control.fact):
            kept.extend([token], predicted)
        inside = token == control.fact or (inside and token != control.fact_end)
    return kept


@dataclass
class _Step:
    """What came of one of a passage's tokens."""

    end: int  # the length of the stream after it, and after its block
    loss: float | None = None
    greedy: bool = True
    lookup: Record | None = None


@dataclass
class _Row:
    passage: Passage
    stream: list[int] = field(default_factory=list)  # what the model reads
    steps: list[_Step] = field(default_factory=list)
    read: int = 0  # how much of the stream is in the cache
    shared: int = 0  # how many of its first tokens are taken over from the row `source`
    source: int = 0
    wave: int = 0  # it is read after the rows of earlier waves

    @property
    def is_done(self) -> bool:
        return len(self.steps) == len(self.passage.ids)

    def score(self, fact: int) -> Score:
        scored = [
            (token, step) for token, step in zip(self.passage.ids, self.steps, strict=True) if step.loss is not None
        ]
        text = [step for token, step in scored if token != fact]
        opening = sum(step.loss or 0 for token, step in scored if token == fact)
        lookups = [step.lookup for step in self.steps if step.lookup]
        return Score(sum(step.loss or 0 for step in text), opening, len(text), all(s.greedy for s in text), lookups)


def _shared(one: Passage, other: Passage) -> int:
    tokens = (zip(passage.ids, passage.predicted, strict=True) for passage in (one, other))
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(*tokens, strict=False)))


class _Reading:
    def __init__(self, system: System, passages: Sequence[Passage], mask_control: bool) -> None:
        """`passages` are sorted, so each shares the most with the one before it."""
        self.system, self.mask_control, self.fact = system, mask_control, system.control.fact
        self.pauses = system.base is not None or system.writes_queries  # at each block
        self.rows = [_Row(passage) for passage in passages]
        self.engine = torch_engine(system.model, len(self.rows))
        for index, row in list(enumerate(self.rows))[1:]:
            if (shared := _shared(passages[index - 1], row.passage)) >= _WORTH_SHARING:
                row.shared, row.source = shared, index - 1
                while self.rows[row.source].shared >= shared:
                    row.source = self.rows[row.source].source
                row.wave = self.rows[row.source].wave + 1

    def run(self) -> list[Score]:
        for wave in sorted({row.wave for row in self.rows}):
            indices = [index for index, row in enumerate(self.rows) if row.wave == wave]
            for index in indices if wave else ():
                self._fork(index)
            self._finish(indices)
        return [row.score(self.fact) for row in self.rows]

    def _fork(self, index: int) -> None:
        row = self.rows[index]
        source = self.rows[row.source]
        row.steps = source.steps[: row.shared]
        row.stream = source.stream[: row.steps[-1].end]
        row.read = min(len(row.stream) - 1, source.read)  # the last shared token is read again, for its state
        self.engine.fork(row.source, index, row.read)

    def _finish(self, indices: list[int]) -> None:
        while live := [index for index in indices if not self.rows[index].is_done]:
            targets = {index: self._next_stretch(self.rows[index]) for index in live}
            asking: dict[int, Tensor] = {}
            for group in self._alike(live):
                pieces: dict[int, list[Tensor]] = {index: [] for index in group}
                for index, piece in self.engine.read({index: self.rows[index].stream for index in group}):
                    pieces[index].append(piece)
                states = {index: torch.cat(own) for index, own in pieces.items()}
                self._judge([(states[index][at], *rest) for index in group for at, *rest in targets[index]])
                for index in group:
                    row = self.rows[index]
                    row.read = len(row.stream)
                    if self.pauses and row.stream[-1] == self.fact:
                        asking[index] = states[index][-1]
            if asking:
                (self._write if self.system.writes_queries else self._look_up)(asking)

    def _next_stretch(self, row: _Row) -> list[tuple[int, int, bool, _Step]]:
        """Extend the stream up to its next lookup. A target is its state's place, its token, a mask and its step."""
        targets, passage = [], row.passage
        missed = bool(row.steps and row.steps[-1].lookup and not row.steps[-1].lookup.hit)
        while not row.is_done:
            token, step = passage.ids[len(row.steps)], _Step(len(row.stream) + 1)
            if passage.predicted[len(row.steps)] and row.stream:
                # After a miss, decoding bans <FACT> for one step.
                masked = (self.mask_control or missed) and token != self.fact and not self.system.is_plain
                targets.append((len(row.stream) - 1 - row.read, token, masked, step))
            row.stream.append(token)
            row.steps.append(step)
            missed = False
            if token == self.fact and self.pauses:
                break
        if len(row.stream) > (room := self.system.context_length):
            raise CoLMLMError(
                f"A text with its blocks is over the model's context of {room} tokens. Lower --max-length."
            )
        return targets

    def _alike(self, indices: list[int]) -> Iterator[list[int]]:
        """Groups of rows that have about as much to read."""
        left = {index: len(self.rows[index].stream) - self.rows[index].read for index in indices}
        budget, group, padding = _TOKENS_AT_ONCE[self.system.model.device.type], list[int](), 0
        for index in sorted(left, key=left.__getitem__, reverse=True):
            padding += left[group[0]] - left[index] if group else 0
            if group and (padding > _FORWARD_COST * budget // 1024 or (len(group) + 1) * left[group[0]] > budget):
                yield group
                group, padding = [], 0
            group.append(index)
        yield group

    def _judge(self, targets: list[tuple]) -> None:
        size = logit_rows(self.system.model.device)
        for first in range(0, len(targets), size):
            states, tokens, masks, steps = zip(*targets[first : first + size], strict=True)
            stacked = torch.stack(states)
            if self.system.fuses and self.system.base is not None:
                stacked = self._method.fused(stacked)[0]
            logits = self.engine.logits(stacked)
            if masked := [[number] for number, mask in enumerate(masks) if mask]:
                logits[torch.tensor(masked), torch.tensor(self.system.model.config.reserved_ids)] = -torch.inf
            for step, loss, greedy in zip(steps, *_losses(logits, tokens), strict=True):
                step.loss, step.greedy = loss, greedy

    @property
    def _method(self) -> Any:
        return self.system.method

    def _look_up(self, states: dict[int, Tensor]) -> None:
        rows = [self.rows[index] for index in states]
        contexts = [[one for one in row.passage.ids[: len(row.steps)] if one != self.fact] for row in rows]
        for index, found in zip(states, self._method.retrieve(torch.stack([*states.values()]), contexts), strict=True):
            self._splice(index, *found)

    def _write(self, states: dict[int, Tensor]) -> None:
        """The model writes its own query. With no base, the passage's value follows, whatever it wrote."""
        system, streams = self.system, {index: self.rows[index].stream for index in states}
        queries = write_queries(system.model.config, system.tokenizer, self.engine.next_logits, streams)
        if system.base is None:
            found = [(None, one.ids if one.text else system.model.config.query_token_ids[1:]) for one in queries]
        else:
            found = self._method.answer(queries, list(streams.values()))
        for index, query, (lookup, splice) in zip(states, queries, found, strict=True):
            if (step := self.rows[index].steps[-1]).loss is not None:
                step.loss += query.loss
            self._splice(index, lookup, splice)

    def _splice(self, index: int, lookup: Record | None, splice: list[int]) -> None:
        row = self.rows[index]
        row.stream += splice
        if not splice:  # the <FACT> goes, and the token before it is read again for its state
            row.stream.pop()
            row.read = max(0, row.read - 2)
        self.engine.keep(index, row.read)
        row.steps[-1].end, row.steps[-1].lookup = len(row.stream), lookup


def _losses(logits: Tensor, tokens: Sequence[int]) -> tuple[list[float], list[bool]]:
    wanted = torch.tensor(tokens, dtype=torch.long, device=logits.device)
    losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
    if not losses.isfinite().all():
        raise CoLMLMError("The model's scores are not finite. Load it with --dtype float32.")
    return losses.tolist(), (logits.argmax(-1) == wanted).tolist()


def _score_alone(system: System, passage: Passage) -> Score:
    """For a plain model of a type that the engine does not know."""
    places = [place for place, predicted in enumerate(passage.predicted) if predicted and place]
    logits = system.model(torch.tensor([passage.ids], device=system.model.device)).logits[0]
    losses, greedy = _losses(logits[[place - 1 for place in places]].float(), [passage.ids[one] for one in places])
    return Score(sum(losses), 0, len(losses), all(greedy), [])


def _fits_engine(system: System) -> bool:
    try:
        check_backbone(system.model.config.get_text_config())
    except CoLMLMError:
        return False
    return True


@torch.no_grad()
def score(system: System, passages: Sequence[Passage], mask_control: bool = False) -> list[Score]:
    """With a base, each `<FACT>` is a lookup, and must come without its value. Otherwise passages are read as given.

    `mask_control` takes the control tokens out of the distribution for the text's own tokens.
    """
    if not _fits_engine(system):
        return [_score_alone(system, passage) for passage in passages]
    groups: list[list[int]] = []
    longest = 0
    for index in sorted(range(len(passages)), key=lambda index: passages[index].ids):
        longest = max(longest, len(passages[index]))
        if not groups or (len(groups[-1]) + 1) * longest > _CACHED_TOKENS[system.model.device.type]:
            groups.append([])
            longest = len(passages[index])
        groups[-1].append(index)
    scores: dict[int, Score] = {}
    for group in groups:
        reading = _Reading(system, [passages[index] for index in group], mask_control)
        scores.update(zip(group, reading.run(), strict=True))
    return [scores[index] for index in range(len(passages))]
