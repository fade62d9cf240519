"""Whether a question gives its answer away."""

import regex

from colmlm_hf.annotation.words import WORD

LEAKS_ANSWER = "question has its answer"
_ARTICLE = regex.compile(r"^(?:the|an?) (?=.)")


def plain_words(text: str) -> str:
    return " ".join(WORD.findall(text.casefold()))


def has_answer(question: str, *answers: str | None) -> bool:
    """Whether one of `answers` is in `question` as whole words, whatever their case and punctuation."""
    asked = f" {plain_words(question)} "
    return any(f" {words} " in asked for one in answers if (words := _ARTICLE.sub("", plain_words(one or ""))))
