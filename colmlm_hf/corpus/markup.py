"""The three control tokens, and the blocks that they make in a stream of ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

_WORDS_KEPT = 50_000
_words: WeakKeyDictionary[Any, dict[str, list[int]]] = WeakKeyDictionary()
CONTROL_TOKENS = ("<FACT>", "</FACT>", "<FACT-q>")


class ControlIds(NamedTuple):
    fact: int
    fact_end: int
    question: int


def tokenize(tokenizer: Any, text: str | list[str], **options: Any) -> Any:
    """The one call through which users' text becomes ids: a literal special token in it stays text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False, **options)


def text_ids(tokenizer: Any, text: str) -> list[int]:
    return tokenize(tokenizer, text)["input_ids"]


def texts_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """In one call, whose overhead is far more than the work on a short text."""
    return tokenize(tokenizer, texts, return_attention_mask=False)["input_ids"] if texts else []


def words_ids(tokenizer: Any, words: list[str]) -> list[list[int]]:
    """Each word's ids after a space. Those of a tokenizer's recent words are kept, since lookups meet them again."""
    known = _words.setdefault(tokenizer, {})
    if len(known) > _WORDS_KEPT:
        known = _words[tokenizer] = {}
    new = [word for word in words if word not in known]
    known.update(zip(new, texts_ids(tokenizer, [f" {word}" for word in new]), strict=True))
    return [known[word] for word in words]


def start_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text: BOS for some, nothing for others."""
    first = tokenizer("a", split_special_tokens=True)["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def visible_ids(ids: Sequence[int], control: ControlIds) -> list[int]:
    """`ids` without blocks or stray control tokens."""
    visible, inside = [], False
    for token in ids:
        if token in control:
            inside = token == control.fact
        elif not inside:
            visible.append(token)
    return visible
