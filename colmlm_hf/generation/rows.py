"""One sequence while it is decoded, as plain token ids."""

from typing import Any

from colmlm_hf.corpus.markup import ControlIds, decode, visible_ids
from colmlm_hf.knowledge.records import Record

# A copied value may follow a few characters after its block, behind an article or a quotation mark.
_COPY_SLACK = 16


def continuation(tokenizer: Any, prompt: list[int], new: list[int]) -> str:
    """The text that `new` adds. Decoded alone, it would lose its leading space under some tokenizers."""
    return decode(tokenizer, prompt + new)[len(decode(tokenizer, prompt)) :]


class Row:
    """`stream` is what the model reads, with its blocks; `prompt` and `new` are the visible text."""

    def __init__(self, ids: list[int], control: ControlIds, context_length: int) -> None:
        self.control, self.context_length = control, context_length
        self.opens_with_lookup = len(ids) > 1 and ids[-1] == control.fact
        self.stream = ids[:-1] if self.opens_with_lookup else list(ids)
        self.prompt = visible_ids(ids, control)
        self.new: list[int] = []
        self.stop_reason: str | None = None
        self._lookups: list[tuple[int, Record]] = []

    def append(self, token: int) -> None:
        self.stream.append(token)
        self.new.append(token)

    def record(self, lookup: Record, splice: list[int]) -> bool:
        """Note a lookup, and add its block if it has one that leaves room for a token. Returns whether it did."""
        self._lookups.append((len(self.new), lookup))
        if not splice:
            return False
        if len(self.stream) + 1 + len(splice) >= self.context_length:
            self.stop_reason = "context"
            return False
        self.stream += [self.control.fact, *splice]
        return True

    def citations(self, tokenizer: Any) -> list[Record]:
        """The lookups, each with its place in the finished text and whether the text took up its value."""
        text = continuation(tokenizer, self.prompt, self.new) if self._lookups else ""
        for count, lookup in self._lookups:
            lookup["position"] = len(continuation(tokenizer, self.prompt, self.new[:count]))
            lookup["used"] = lookup.hit and _begins_with(text[lookup.position :], lookup.value)
        return [lookup for _, lookup in self._lookups]


def _begins_with(text: str, value: str) -> bool:
    text, value = (" ".join(part.casefold().split()) for part in (text, value))
    start = text.find(value, 0, len(value) + _COPY_SLACK)
    if start < 0:
        return False
    # "19" is not taken up by "1988". Scripts that are written without spaces have no such boundary to check.
    neighbours = text[:start][-1:] + text[start + len(value) :][:1]
    return not any(character.isascii() and character.isalnum() for character in neighbours)
