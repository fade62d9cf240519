"""Word boundaries in any script."""

import regex

# Scripts that put no space between words. Each of their characters, with its marks, counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_SPACED = rf"(?:(?!{_UNSPACED})(?=[\p{{L}}\p{{N}}])\X)"
WORD = regex.compile(rf"{_SPACED}(?:{_SPACED}|(?<=\d)[.,](?=\d))*+|(?={_UNSPACED})\X")
SIGN = r"(?:\p{Regional_Indicator}{1,2}|\X)"  # on its own, \X counts back through a whole run of flags
_UNIT = regex.compile(rf"{WORD.pattern}|(?![\s\x1c-\x1f]){SIGN}")


def units(text: str) -> list[tuple[int, int]]:
    """The words, numbers and single other signs of `text`. A span begins and ends where one of them does."""
    return [match.span() for match in _UNIT.finditer(text)]
