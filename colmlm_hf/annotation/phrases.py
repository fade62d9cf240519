"""Spans that are runs of words: names, and short descriptions such as "a retired harbour pilot"."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from colmlm_hf.corpus.sentences import ABBREVIATIONS, Sentences

_LETTERS = r"\w[\w\u0300-\u036f]*"
_WORD = re.compile(
    rf"(?:[^\W\d_]\.){{2,}}|(?:{ABBREVIATIONS}|[A-Z])\.(?=\s+\w)|{_LETTERS}(?:(?:[-&]|['’](?!s\b)){_LETTERS})*(?:\+\+|#)?|&"
)
_SPACE = re.compile(r"[^\S\n]+|[^\S\n]*\n[^\S\n]*")
_POSSESSIVE = re.compile(r"['’]s? ")


def _words(listing: str) -> frozenset[str]:
    return frozenset(listing.split())


FUNCTION_WORDS = _words(
    """a about above according across after against all along also although among an and another any are around as at
    be because been before being below besides between both but by can could currently despite did do does due during
    each either even every except few following for formerly from had has have he hence her here hers him his how
    however i if in including instead into is it its later like many may meanwhile more most much must my near neither
    never no nor not now of off often on once one only onto or originally other our out outside over per please
    previously several shall she should since so some such than that the their them then there therefore these they
    this those though through throughout thus to today together too toward towards under unless unlike until up upon us
    usually versus very via was we well were what when where whereas whether which while who whom whose why will with
    within without would yet you your"""
)
_PARTICIPLES = _words(
    """born built drawn found grown held known led made run seen set shot sold sung written
    consisting containing depicting featuring involving serving starring using"""
)
_PARTICLES = _words("& al am an da das de del della der des di do dos du el la le of the upon van von y zu for")
_ARTICLES = _words("a an")
_INTRODUCERS = _words("is was are were as became becomes remains")
# What follows one of these is a description even with no article.
_CUE = re.compile(
    r"\b(?:(?:such|known|used|serves?|served|works?|worked|plays?|played)\sas|(?:known|famous|responsible)\sfor"
    r"|(?:made|consists?|consisting|composed|died)\s(?:of|from)|(?:work|degree|speciali[sz]\w+)\sin|caused\sby"
    r"|called|including|includes?|meaning|studied|produces)(?:\s(?:an?|the))?\s\Z"
)
_MAX_DESCRIPTION_WORDS, _MAX_LIST_CHARACTERS = 8, 110


def _stem(word: str) -> str:
    return re.split("['’]", word)[0]


class _Word(NamedTuple):
    text: str
    start: int
    end: int


class Phrases:
    """The words of a text that other rules have left free. `taken` is nonzero for each character that they hold."""

    def __init__(self, text: str, title: str, taken: bytearray) -> None:
        self.text = text
        found = [_Word(match[0], *match.span()) for match in _WORD.finditer(text)]
        self.words = [word for word in found if not any(taken[word.start : word.end])]
        starts = set(Sentences(text).starts)
        self.openers = {
            word.start
            for before, word in zip([_Word("", 0, 0), *found], found, strict=False)
            if not before.text or any(offset in starts for offset in range(before.end, word.start + 1))
        }
        self.lower_case = {word.text for word in found if word.text.islower()}
        self.proper = {word.text for word in found if word.start not in self.openers} | set(_WORD.findall(title))

    def _gap(self, index: int) -> str:
        """The text between a word and the next, with plain spacing as " "; "." at the end of the text."""
        if index + 1 >= len(self.words):
            return "."
        if self.words[index + 1].start in self.openers:
            return "."
        return _SPACE.sub(" ", self.text[self.words[index].end : self.words[index + 1].start])

    def _capitalised(self, index: int) -> bool:
        text = self.words[index].text
        return any(map(str.isupper, text[:4])) and any(map(str.isalpha, text))

    def _starts_name(self, index: int) -> bool:
        word = self.words[index]
        if not self._capitalised(index) or _stem(word.text) == "I":
            return False
        if word.text.isupper() and len(word.text) > 1:
            return True
        if word.start not in self.openers:
            return word.text.lower() not in FUNCTION_WORDS or word.text == "May" or self._name_end(index) > index
        # Any word is capitalised at the start of a sentence, so there it needs other evidence.
        lower = _stem(word.text).lower()
        if lower in FUNCTION_WORDS or (lower in self.lower_case and word.text not in self.proper):
            return False
        return word.text in self.proper or (self._gap(index) == " " and self._capitalised(index + 1))

    def _name_end(self, index: int) -> int:
        """The last word of the name that starts at `index`."""
        while True:
            reach = index
            while reach - index < 2 and self._gap(reach) == " " and self.words[reach + 1].text in _PARTICLES:
                reach += 1
            between = [word.text for word in self.words[index + 1 : reach + 1]]
            gap = self._gap(reach)
            joined = gap == " " or (reach == index and (gap == "–" or _POSSESSIVE.fullmatch(gap)))
            if not joined or between in (["an"], ["for", "the"]):
                return index
            following = self.words[reach + 1].text
            if not self._capitalised(reach + 1) and not (following.isdigit() and not between):
                return index
            index = reach + 1

    def _next_item(self, last: int) -> int | None:
        """Where the next name starts, if only a comma or "and" stands after the name that ends at `last`."""
        if self._gap(last) not in (", ", " "):
            return None
        index = last + 1
        for filler in ("and", "the"):
            if self.words[index].text == filler and self._gap(index) == " ":
                index += 1
            elif filler == "and" and self._gap(last) == " ":
                return None
        if index == last + 2 and self.words[last + 1].text == "the":  # "Orlan, the ..." explains and does not list
            return None
        return index if self._starts_name(index) else None

    def _names_end(self, first: int) -> int:
        """A place with its region, and a short list of names, are each one span."""
        last = self._name_end(first)
        while (item := self._next_item(last)) is not None:
            end = self._name_end(item)
            if self.words[end].end - self.words[first].start > _MAX_LIST_CHARACTERS:
                break
            closes = any(word.text == "and" for word in self.words[last + 1 : item])
            last = end
            if closes:
                break
        return last

    def _describes(self, index: int) -> bool:
        text = self.words[index].text
        return text.lower() not in FUNCTION_WORDS and text not in _PARTICIPLES and not text.isdigit()

    def _description_end(self, first: int) -> int:
        last = first
        while last - first < _MAX_DESCRIPTION_WORDS and self._gap(last) in (" ", ", ", "/", "- "):
            index = last + 1
            if self.words[index].text == "and" and self._gap(index) == " ":
                index += 1
            text = self.words[index].text
            modifies = self._gap(index) == " " and self._describes(index + 1)
            verb = text.endswith(("ed", "ly")) and (not modifies or index > last + 1 or self._gap(last) != " ")
            named = self._capitalised(index) and not self._capitalised(last) and last > first
            if not self._describes(index) or verb or named or (text.endswith("ing") and not modifies and last > first):
                break
            last = index
        return last

    def _starts_description(self, index: int) -> bool:
        """After "is a" and its like, even where a year or an ordinal that another rule took stands between."""
        if index < 2 or not self._describes(index) or self.words[index].start in self.openers:
            return False
        start = self.words[index].start
        if self.words[index - 1].text in _ARTICLES and self.words[index - 2].text in _INTRODUCERS:
            return start - self.words[index - 1].end < 16
        return not self._capitalised(index) and bool(_CUE.search(self.text, max(0, start - 24), start))

    def spans(self) -> Iterator[tuple[int, int]]:
        index = 0
        while index < len(self.words):
            last = None
            if self._starts_description(index):
                last = self._description_end(index)
            if self._starts_name(index):
                last = max(last or 0, self._names_end(index))
            if last is not None:
                yield self.words[index].start, self.words[last].end
                index = last
            index += 1
