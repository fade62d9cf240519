"""What the page shows of an answer: pieces of text, some of which stand for a lookup."""

import queue
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from colmlm_hf.generation.completion import complete
from colmlm_hf.generation.rows import Row, continuation, value_span
from colmlm_hf.knowledge.records import Record


class Piece(NamedTuple):
    text: str
    lookup: Record | None = None


def pieces_of(prompt: str, text: str, lookups: list[Record]) -> list[Piece]:
    """Only a value that the text took up is marked: an unused hit supports nothing."""
    pieces, done = [Piece(prompt)], 0
    for lookup in lookups:
        start, end = value_span(text, lookup) if lookup.used else (0, 0)
        if done <= start < end:
            pieces[-1:] = [Piece(pieces[-1].text + text[done:start]), Piece(text[start:end], lookup), Piece("")]
            done = end
    pieces[-1] = Piece(pieces[-1].text + text[done:])
    return [piece for piece in pieces if piece.text]


class _Watcher:
    """A streamer that is shown the row, and so its lookups. As a stopping criterion, it ends an abandoned run."""

    def __init__(self, prompt: str, tokenizer: Any) -> None:
        self.states: queue.Queue[list[Piece] | BaseException | None] = queue.Queue()
        self.abandoned = False
        self._prompt, self._tokenizer = prompt, tokenizer
        self._row: Row | None = None
        self._ids: list[list[int]] = []

    def _watch(self, rows: list[Row]) -> None:
        (self._row,) = rows

    def put(self, ids: torch.Tensor) -> None:
        self._ids.append(ids.flatten().tolist())
        text = continuation(self._tokenizer, self._ids[0], [token for step in self._ids[1:] for token in step])
        lookups = [Record(one) for one in self._row.citations(self._tokenizer)] if self._row else []
        self.states.put(pieces_of(self._prompt, text, lookups))

    def end(self) -> None:
        pass

    def __call__(self, ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        return torch.full((len(ids),), self.abandoned, device=ids.device)


def continued(model: Any, tokenizer: Any, prompt: str, tokens: int, base: Any = None) -> Iterator[list[Piece]]:
    """The text so far, after each token. With no base, lookups are off."""
    watcher = _Watcher(prompt, tokenizer)
    options = {"max_new_tokens": tokens, "do_sample": False, "streamer": watcher, "stopping_criteria": [watcher]}

    def work() -> None:
        try:
            (result,) = complete(model, tokenizer, [prompt], 1, knowledge_base=base, **options)
            watcher.states.put(pieces_of(prompt, result.text, result.lookups))
            watcher.states.put(None)
        except BaseException as error:
            watcher.states.put(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        while (state := watcher.states.get()) is not None:
            if isinstance(state, BaseException):
                raise state
            yield state
    finally:
        watcher.abandoned = True


def answered(model: Any, question: str, base: Any) -> list[Piece]:
    (lookup,) = model.ask(question, base).lookups
    return [Piece(lookup.value.strip(), lookup) if lookup.hit else Piece("The documents have no answer to that.")]


def guessed(model: Any, tokenizer: Any, question: str) -> Iterator[list[Piece]]:
    """What the weights alone make of a question, by the paper's prompt."""
    prompt = f"{question}\nThe answer is"
    for piece, *_ in continued(model, tokenizer, prompt, 16):
        line, ended, _ = piece.text[len(prompt) :].lstrip(" :\n").partition("\n")
        yield [Piece(line)]
        if ended:
            return


def describe(lookup: Record) -> str:
    """The citation, as plain text."""
    within = [f"{name} {lookup.metadata[name]}" for name in ("heading", "page") if lookup.metadata.get(name)]
    place = ", ".join(filter(None, [lookup.title, lookup.metadata.get("source") or lookup.document_id, *within]))
    lines = [lookup.sentence or "(An imported value, which has no sentence.)", "", f"From: {place}"]
    lines.append(f"Score: {'about ' * lookup.approximate}{lookup.score:.2f}")
    if lookup.edited or lookup.sentence_edited:
        lines.append(
            f"{'This value' if lookup.edited else 'Part of this sentence'} is a correction, not the source's wording."
        )
    return "\n".join(lines)
