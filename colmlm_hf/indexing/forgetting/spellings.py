"""The forms under which two pieces of text count as the same value. They are plain strings, so they can be hashed."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from colmlm_hf.annotation.quantities import DATE

_CJK = "\u2e80-\u9fff\uac00-\ud7af"
_WORD = re.compile(
    rf"[{_CJK}]|\d+(?:[.,'’ \u00a0\u202f]\d{{3}}(?!\d))*(?:[.,]\d+)?(?:(?:st|nd|rd|th|k)\b)?"
    rf"|(?:[^\W\d_{_CJK}][\u0300-\u036f]*)+"
)
_THOUSANDS = re.compile(r"[.,'’ ](?=\d{3}(?!\d))|[.,]0+$|(?<=\d)(?:st|nd|rd|th)$|^0+(?=\d)")
_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th"})
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBERS = {word: value for value, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())}
_NUMBERS |= {
    word: 10 * n
    for n, word in enumerate(["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"], 2)
}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FILLERS = re.compile(
    r"^(?:(?:the|a|an|about|around|approximately|roughly|nearly|almost|over|mr|mrs|ms|dr|prof|professor|sir) )+"
    r"|(?: (?:s|inc|ltd|limited|llc|plc|gmbh|co|corp))+$"
)
_SOUNDS = [
    (re.compile(a), b) for a, b in [("ph", "f"), ("ck|c|q", "k"), ("w", "v"), ("z", "s"), ("(?<=.)[aeiouyh ]", "")]
]
_WORDS_IN_CAPITALS = frozenset(["AI", "AM", "BA", "CV", "DJ", "GP", "HR", "IT", "PC", "PM", "PR", "QA", "TV", "VP"])
MAX_WORDS = 12  # of a value that is looked for outside the spans


class Word(NamedTuple):
    text: str  # folded
    start: int
    end: int


@lru_cache(maxsize=65536)
def fold(text: str) -> str:
    """Without case and accents."""
    letters = unicodedata.normalize("NFKD", text).casefold().translate(_LETTERS)
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def words_of(text: str) -> list[Word]:
    """A number is one word of plain digits, however it is written."""
    words: list[Word] = []
    tens = False
    for match in _WORD.finditer(text):
        word, start = fold(match[0]), match.start()
        number = _NUMBERS.get(word)
        if number and tens and number < 10 and start == words[-1].end + 1:
            number, start = number + int(words[-1].text), words.pop().start
        tens = word in _NUMBERS and _NUMBERS[word] >= 20
        if word[:1].isdigit():
            word = _THOUSANDS.sub("", word).replace(",", ".").replace("k", "000")
        words.append(Word(word if number is None else str(number), start, match.end()))
    return words


def _date(text: str) -> str | None:
    """Day and month in either order, since 03/04 may be either."""
    numbers = [int(digits) for digits in re.findall(r"\d+", text)]
    numbers += [_MONTHS.index(word.text[:3]) + 1 for word in words_of(text) if word.text[:3] in _MONTHS]
    is_date = DATE.fullmatch(text) and len(numbers) > 1 and not re.search(r":|[ap]\.?m\b", text)
    return "date " + " ".join(map(str, sorted(number % 100 for number in numbers))) if is_date else None


def _joined(words: list[Word]) -> str:
    return " ".join(word.text.removesuffix("s") if len(word.text) > 3 else word.text for word in words)


def full_form(text: str) -> str:
    return _date(text) or _FILLERS.sub("", _joined(words_of(text))) or text.strip()


def phrases(text: str) -> Iterator[tuple[int, int, str]]:
    """Each run of words and each date, with its full form."""
    words = words_of(text)
    for first, word in enumerate(words):
        for last in range(first, min(len(words), first + MAX_WORDS)):
            yield word.start, words[last].end, _joined(words[first : last + 1])
    for match in DATE.finditer(text):
        if date := _date(match[0]):
            yield *match.span(), date


def written_form(text: str) -> str:
    """What a name or number is compared by, to the short forms of another."""
    letters = text.replace(".", "")
    if letters.isupper() and letters.isalpha() and len(letters) <= 5:
        return fold(letters).upper()
    return f"'{text[1:]}" if re.fullmatch(r"['’]\d\d", text) else full_form(text)


def short_forms(text: str) -> set[str]:
    """What `text` may be cut down to: "Voss" for "Henrietta Voss", "MT" for "Montana", "1961" for a date."""
    words = full_form(text).split()
    if _date(text) or any(word[0].isdigit() for word in words):
        years = re.findall(r"\b(?:1\d|20)\d\d\b", text)
        amounts = [word for word in words if word[0].isdigit() and len(word) > 2 and not _date(text)]
        return {*years, *(f"'{year[2:]}" for year in years), *amounts}
    if not any(map(str.isupper, text)) or written_form(text).isupper():
        return set()
    letters = "".join(words)
    forms = {f"{letters[0]}{letter}".upper() for letter in letters[1:]} if len(words) == 1 else set()
    if len(words) > 1:
        initials = "".join(word[0] for word in words if word not in ("of", "and", "the", "for"))
        forms |= {initials.upper(), words[0], words[-1], f"{words[0][0]} {words[-1]}", letters}
    return (forms | {letters[:4], letters[:5]}) - _WORDS_IN_CAPITALS


def sound(text: str) -> str | None:
    """The consonants of a name, which variants such as "Tarvik" and "Tarwick" share."""
    letters = full_form(text)
    if not text[:1].isupper() or any(map(str.isdigit, letters)):
        return None
    for pattern, replacement in _SOUNDS:
        letters = pattern.sub(replacement, letters)
    letters = re.sub(r"(.)\1+", r"\1", letters)
    return letters if len(letters) > 3 else None


def marks_of(value: str) -> set[str]:
    """What to remember of a value so that `probes_of` any spelling of it finds it."""
    marks = {
        f"full {full_form(value)}",
        f"written {written_form(value)}",
        *(f"short {one}" for one in short_forms(value)),
    }
    return marks | {f"sound {sound(value)}"} if sound(value) else marks


def probes_of(text: str) -> set[str]:
    """For a whole name, number or span. Any run of words is probed by its full form alone."""
    shorter = (f"written {form}" for form in short_forms(text))
    return {f"full {full_form(text)}", f"short {written_form(text)}", f"sound {sound(text)}", *shorter}
