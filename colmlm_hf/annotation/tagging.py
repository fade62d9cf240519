"""BIO tagging: a document as overlapping windows of tokens, and the tokens' scores as spans on word boundaries."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from colmlm_hf.annotation.words import units
from colmlm_hf.corpus.documents import MAX_VALUE_CHARACTERS, Document
from colmlm_hf.corpus.markup import text_ids, tokenize

LABELS = ("O", "B", "I")
OUTSIDE, BEGIN, INSIDE = range(3)
IGNORED = -100


class Window(NamedTuple):
    ids: list[int]
    kept: slice  # of `ids`: the tokens that no other window sees more context for
    tokens: slice  # the same, among the text's tokens


class Tagged:
    """One document's tokens. Every window begins with the title."""

    def __init__(self, tokenizer: Any, document: Document, max_length: int) -> None:
        self.text = document.text
        encoding = tokenize(tokenizer, document.text, return_offsets_mapping=True)
        ids = encoding["input_ids"]
        self.starts, self.ends = ([pair[side] for pair in encoding["offset_mapping"]] for side in (0, 1))

        frame = tokenizer("a", return_special_tokens_mask=True)
        special = frame["special_tokens_mask"]
        head, tail = frame["input_ids"][: special.index(0)], frame["input_ids"][len(special) - special[::-1].index(0) :]
        head += text_ids(tokenizer, f"{document.title}\n\n")[: max_length // 4] if document.title else []
        room = max_length - len(head) - len(tail)
        margin = room // 8

        self.windows, done = [], 0
        while done < len(ids) and not document.text.isspace():
            first = max(0, done - margin)
            last = min(len(ids), first + room)
            until = last if last == len(ids) else last - margin
            kept = slice(len(head) + done - first, len(head) + until - first)
            self.windows.append(Window([*head, *ids[first:last], *tail], kept, slice(done, until)))
            done = until

    def labels(self, spans: Sequence[tuple[int, int]]) -> list[list[int]]:
        """For each window, a label for each of its ids."""
        labels = [OUTSIDE] * len(self.starts)
        for start, end in spans:
            tokens = range(bisect_right(self.ends, start), bisect_left(self.starts, end))
            for token in tokens:
                labels[token] = BEGIN if token == tokens[0] else INSIDE
        rows = [[IGNORED] * len(window.ids) for window in self.windows]
        for row, window in zip(rows, self.windows, strict=True):
            row[window.kept] = labels[window.tokens]
        return rows

    def spans(self, scores: Sequence[np.ndarray], bias: float = 0.0) -> list[tuple[int, int]]:
        """`scores` are each window's log-probabilities [ids, LABELS]. A positive `bias` gives more spans."""
        if not self.windows:
            return []
        by_token = np.concatenate([one[window.kept] for one, window in zip(scores, self.windows, strict=True)])
        # A word is scored by its first token. Words that share a token, as in Chinese, go together.
        words: dict[int, tuple[int, int]] = {}
        for start, end in units(self.text):
            token = bisect_right(self.ends, start)
            if token < len(self.starts) and self.starts[token] < end:
                words[token] = words.get(token, (start, end))[0], end
        places = list(words.values())
        new_line = [True, *("\n\n" in self.text[a[1] : b[0]] for a, b in pairwise(places))]
        lean = np.array([0, bias, bias / 2])
        spans: list[tuple[int, int]] = []
        for (start, end), label in zip(
            places, _best_path((by_token[list(words)] + lean).tolist(), new_line), strict=True
        ):
            if label != OUTSIDE:
                spans.append((spans.pop()[0] if label == INSIDE else start, end))
        return [(start, end) for start, end in spans if _is_value(self.text[start:end])]


def _is_value(span: str) -> bool:
    return len(span) <= MAX_VALUE_CHARACTERS and any(map(str.isalnum, span)) and span == span.strip()


def _best_path(scores: list[list[float]], fresh: list[bool]) -> list[int]:
    """The likeliest labels in which I only follows B or I, and never stands where `fresh` is true."""
    totals, previous = [0.0, -np.inf, -np.inf], []
    for score, is_fresh in zip(scores, fresh, strict=False):
        best = max(range(3), key=totals.__getitem__)
        going_on = max((BEGIN, INSIDE), key=totals.__getitem__)
        inside = -np.inf if is_fresh else totals[going_on] + score[INSIDE]
        totals = [totals[best] + score[OUTSIDE], totals[best] + score[BEGIN], inside]
        previous.append((best, best, going_on))
    path = [max(range(3), key=totals.__getitem__)]
    for steps in reversed(previous):
        path.append(steps[path[-1]])
    return path[-2::-1]
