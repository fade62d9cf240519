"""Making whole the English names and phrases that an annotator cut short: "[Monday] evenings", "[Sefa] [Leota]"."""

import re
from collections.abc import Sequence

from colmlm_hf.annotation.phrases import FUNCTION_WORDS
from colmlm_hf.annotation.rules import column_names, list_markers
from colmlm_hf.corpus.outline import Outline
from colmlm_hf.corpus.sentences import Sentences

# Not a label, nor a word with an object, which would be a verb.
_NEXT = re.compile(r"([ \n–-])(\w[\w\u0300-\u036f]*+(?:[-&'’]\w+)*+)(?!:|\s(?:an?|the|it|them|his|her|their|your)\b)")
_PREVIOUS = re.compile(r"(?<![\w'’.-])([^\W\d_]+)[ –-]\Z")
_VERB_OR_ADVERB = re.compile(
    r"[a-z]{2,}(?:[^e]ed|ly|ing)|said|took|wrote|won|led|made|gave|began|became|came|went|left|held|built|born|known"
)
_YEAR, _DAY = re.compile(r"(?:1\d|20)\d\d"), re.compile(r"[A-Z][a-z]+day")
_MONTH = re.compile(r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*")
_MAX_WORDS, _MAX_ADDED = 6, 2


def _goes_on(last: str, joint: str, word: str, opens_sentence: bool) -> bool:
    """Whether `word`, which is in no span, belongs to the span that ends in `last`."""
    if joint in "–-":
        return True
    if word.lower() in FUNCTION_WORDS or _VERB_OR_ADVERB.fullmatch(word) or _YEAR.fullmatch(last):
        return False
    if not word.islower():
        return last[0].isupper() and joint == " "
    # After a name, a word is likely to be its verb.
    return not last[0].isupper() or bool(_DAY.fullmatch(last)) or not (opens_sentence or word.endswith("s"))


def _are_one(left: list[str], joint: str, right: list[str]) -> bool:
    """Whether two spans, given as their words, are parts of one."""
    last, first = left[-1], right[0]
    if joint in "–-" or (last.isdigit() and _MONTH.fullmatch(first)) or (_MONTH.fullmatch(last) and first.isdigit()):
        return True
    if last[0].isupper() and first[0].isupper():
        return joint == " " and 1 in (len(left), len(right))
    return not last[0].isupper() and not _YEAR.fullmatch(last) and first.islower() and len(left + right) <= 3


def mend(text: str, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """`spans`, which are in order, grown and joined. None is made shorter."""
    barred = bytearray(len(text) + 1)
    headings = [(heading.start, heading.end + 1) for heading in Outline(text).headings]
    for start, end in (*headings, *column_names(text), *list_markers(text)):
        barred[start:end] = b"\1" * (end - start)
    openings = set(Sentences(text).starts)
    mended: list[tuple[int, int]] = []
    for (start, end), (limit, _) in zip(spans, [*spans[1:], (len(text), 0)], strict=False):
        first, last = mended[-1] if mended else (0, 0)
        left, right = text[first:last].split(), text[start:end].split()
        touches = left and start == last + 1 and text[last] in " \n–-" and not barred[last]
        if touches and len(left + right) <= _MAX_WORDS and _are_one(left, text[last], right):
            start = mended.pop()[0]
        elif text[start].isupper() and (before := _PREVIOUS.search(text, max(last, start - 30), start)):
            is_name = before[1][0].isupper() and before[1].lower() not in FUNCTION_WORDS
            if is_name and before.start() not in openings and not barred[before.start()]:
                start = before.start()
        for _ in range(_MAX_ADDED):
            words, after = text[start:end].split(), _NEXT.match(text, end)
            if not after or after.end() > limit or barred[end] or barred[end + 1] or len(words) >= _MAX_WORDS:
                break
            if not (text[end - 1].isalnum() and _goes_on(words[-1], after[1], after[2], start in openings)):
                break
            end = after.end()
        mended.append((start, end))
    return mended
