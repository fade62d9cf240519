"""Asker's and Rel-LMLM's method: the model writes its query as text, which a text encoder turns into a vector."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from colmlm_hf.corpus.markup import decode, visible_ids
from colmlm_hf.corpus.queries import query_text
from colmlm_hf.generation.lookahead import Lookahead
from colmlm_hf.generation.methods.base import Found, Method
from colmlm_hf.knowledge.records import Record

Read = Callable[[Mapping[int, list[int]]], Tensor]  # the logits after each of some rows' streams


@dataclass
class Written:
    """What follows the opening token. `text` is None if the query is malformed or was never closed."""

    ids: list[int] = field(default_factory=list)
    loss: float = 0.0  # the negative log-likelihood of `ids`
    text: str | None = None
    parts: list[list[int]] = field(default_factory=lambda: [[]])


def write_queries(config: Any, tokenizer: Any, read: Read, streams: Mapping[int, list[int]]) -> list[Written]:
    """Greedily, after each of `streams`, which end in the opening token."""
    marks, ends = config.query_token_ids, {*config.reserved_ids, tokenizer.eos_token_id}
    queries = {index: Written() for index in streams}
    room = {index: min(config.query_length, config.context_length - len(ids)) for index, ids in streams.items()}
    writing = [index for index in streams if room[index] > 0]
    while writing:
        best = read({index: streams[index] + queries[index].ids for index in writing}).log_softmax(-1).max(-1)
        for index, token, chance in zip(list(writing), best.indices.tolist(), best.values.tolist(), strict=True):
            query = queries[index]
            query.ids.append(token)
            query.loss -= chance
            expected = token == marks[len(query.parts)]
            if expected and token == marks[-1]:
                query.text = query_text([decode(tokenizer, part) for part in query.parts])
            elif expected:
                query.parts.append([])
            else:
                query.parts[-1].append(token)
            if (token in ends and not expected) or token == marks[-1] or len(query.ids) == room[index]:
                writing.remove(index)
    return list(queries.values())


class _Writing(Lookahead):
    """Rows that are not asking wait, and a query that misses is taken back like a `<FACT>`."""

    guesses = False
    _method: "WrittenQuery"

    def _wants_state(self, index: int, read: list[int]) -> bool:
        return False

    def look_up(self, asking: Sequence[int], chosen: Mapping[int, int]) -> list[Found]:
        rows = {index: self._paths[index].row for index in asking}
        streams = {index: [*row.stream, row.control.fact] for index, row in rows.items()}
        return self._method.write_and_retrieve(lambda longer: torch.stack(self._outcomes(longer, {})), streams)


class WrittenQuery(Method):
    """A lookup also has the `query` that the model wrote."""

    reader = _Writing

    def write_and_retrieve(self, read: Read, streams: Mapping[int, list[int]]) -> list[Found]:
        return self.answer(write_queries(self.config, self.tokenizer, read, streams), list(streams.values()))

    def answer(self, queries: Sequence[Written], streams: Sequence[list[int]]) -> list[Found]:
        texts = [query.text for query in queries if query.text]
        best = iter(self._search(None, texts) if texts else ())
        contexts = self._texts([visible_ids(stream, self.config.control_ids) for stream in streams])
        found = []
        for query, context in zip(queries, contexts, strict=True):
            lookup, splice = self._found(next(best) if query.text else [], context)
            found.append((Record(lookup, query=query.text), query.ids + splice if splice else []))
        return found

    def draft(self, splice: list[int]) -> list[int]:
        return splice[splice.index(self.config.query_token_ids[-1]) + 1 : -1]
