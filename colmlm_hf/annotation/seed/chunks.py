"""A text as chunks that a model can copy in one reply."""

import math
from bisect import bisect_right
from collections.abc import Iterator

import regex

from colmlm_hf.annotation.words import SIGN, WORD
from colmlm_hf.corpus.documents import MAX_VALUE_CHARACTERS
from colmlm_hf.corpus.sentences import Sentences

_CHARACTERS_PER_TOKEN = 4
_STEP = regex.compile(rf"{WORD.pattern}|{SIGN}")
_JOINS_PREVIOUS = regex.compile(r"[\p{Grapheme_Extend}\p{M}\p{Emoji_Modifier}\u200d]")


def estimate_tokens(text: str) -> int:
    """Four characters to a token in English, about two in Cyrillic or Arabic, and one in Chinese."""
    return math.ceil(len(text) / _CHARACTERS_PER_TOKEN + (len(text.encode()) - len(text)) / 3)


def chunks(sentences: Sentences, tokens: int) -> Iterator[tuple[int, str]]:
    """The offset and the stripped text of each chunk. What cannot hold a span is left out."""
    text, start = sentences.text, 0
    while start < len(text):
        end = _end(sentences, start, tokens)
        piece = text[start:end]
        if (word := WORD.search(piece)) and not (word.end() == len(piece) and len(word[0]) > MAX_VALUE_CHARACTERS):
            yield end - len(piece.lstrip()), piece.strip()
        start = end


def _reach(text: str, start: int, tokens: int) -> int:
    window = text[start : start + tokens * _CHARACTERS_PER_TOKEN]
    return start + bisect_right(range(1, len(window) + 1), tokens, key=lambda size: estimate_tokens(window[:size]))


def _end(sentences: Sentences, start: int, tokens: int) -> int:
    text = sentences.text
    # A short remainder joins this chunk, since a request of its own would pay for the whole conversation again.
    if _reach(text, start, tokens + tokens // 4) == len(text):
        return len(text)
    limit = _reach(text, start, tokens)
    end = sentences.starts[bisect_right(sentences.starts, limit) - 1]
    if end > start and not _JOINS_PREVIOUS.match(text, end):
        return end
    word = next(step for step in _STEP.finditer(text, start) if step.end() > limit)
    return word.start() if word.start() > start else word.end()
