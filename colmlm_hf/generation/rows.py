"""One sequence while it is decoded, as plain token ids."""

import re
from typing import Any

from colmlm_hf.corpus.markup import ControlIds, decode, visible_ids
from colmlm_hf.knowledge.records import Record

# A copied value may follow a few characters after its block, behind an article or a quotation mark.
_COPY_SLACK = 16
_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\ud7af]"  # a letter or digit of a script whose words end at spaces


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

    def append(self, token: int, eos: list[int], stopped: bool) -> None:
        """Add a visible token. `stopped` is the verdict of the stopping criteria, which include the one for EOS."""
        self.stream.append(token)
        self.new.append(token)
        if stopped:
            self.stop_reason = "eos" if token in eos else "criteria"
        elif len(self.stream) >= self.context_length:
            self.stop_reason = "context"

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

    def lookup_steps(self) -> list[int]:
        """How many new visible tokens came before each lookup."""
        return [count for count, _ in self._lookups]

    def citations(self, tokenizer: Any) -> list[Record]:
        """The lookups, each with its place in the finished text and whether the text took up its value."""
        text = continuation(tokenizer, self.prompt, self.new) if self._lookups else ""
        for count, lookup in self._lookups:
            lookup["position"] = len(continuation(tokenizer, self.prompt, self.new[:count]))
            lookup["used"] = lookup.hit and _begins_with(text[lookup.position :], lookup.value)
        return [lookup for _, lookup in self._lookups]


def value_span(text: str, lookup: Record) -> tuple[int, int]:
    """Where a used lookup's value stands in the continuation `text`."""
    value = re.compile(r"\s+".join(map(re.escape, lookup.value.split())), re.IGNORECASE)
    return match.span() if (match := value.search(text, lookup.position)) else (lookup.position, lookup.position)


def _begins_with(text: str, value: str) -> bool:
    text, value = (" ".join(part.casefold().split()) for part in (text, value))
    start = text.find(value, 0, len(value) + _COPY_SLACK)
    if start < 0:
        return False
    before, after = text[:start], text[start + len(value) :]
    longer_word = re.search(rf"{_LETTER}\Z", before) or re.match(_LETTER, after)
    longer_number = (value[0].isdigit() and re.search(r"(\d[.,:]|(?<!\w)[-−.])\Z", before)) or (
        value[-1].isdigit() and re.match(r"[.,:]\d", after)
    )
    return not longer_word and not longer_number
