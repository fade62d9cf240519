"""The paper's markup of an annotated text: `<FACT q="question" a="answer">span</FACT>`."""

import re
from collections.abc import Sequence

from colmlm_hf.corpus.documents import Fact
from colmlm_hf.errors import CoLMLMError

_TAG = re.compile(r"(</?FACT(?![\w-]))")
# Other programs do not escape a quotation mark inside an attribute, so a value ends only where the next part begins.
_QUESTION, _ANSWER, _CLOSE = re.compile(r'\s+q="'), re.compile(r'"\s+a="'), '">'

# Only what would be misread is escaped, so that text from other programs keeps its ampersands.
_ESCAPES = {"<": "&lt;", '"': "&quot;", "&": "&amp;"}
_PLAIN = {escape: character for character, escape in _ESCAPES.items()}
_IN_TEXT = re.compile(r"<(?=/?FACT)|&(?=(?:amp;)*lt;/?FACT)")
_FROM_TEXT = re.compile(r"&lt;(?=/?FACT)|&amp;(?=(?:amp;)*lt;/?FACT)")
_IN_VALUE = re.compile(r'[<"]|&(?=(?:amp;)*(?:lt|quot);)')
_FROM_VALUE = re.compile(r"&lt;|&quot;|&amp;(?=(?:amp;)*(?:lt|quot);)")


def _swap(pattern: re.Pattern[str], table: dict[str, str], text: str) -> str:
    return pattern.sub(lambda match: table[match[0]], text)


def to_tags(text: str, facts: Sequence[Fact]) -> str:
    pieces, done = [], 0
    for fact in facts:
        before, span = (
            _swap(_IN_TEXT, _ESCAPES, part) for part in (text[done : fact.start], text[fact.start : fact.end])
        )
        question, answer = (_swap(_IN_VALUE, _ESCAPES, value or "") for value in (fact.question, fact.answer))
        pieces.append(f'{before}<FACT q="{question}" a="{answer}">{span}</FACT>')
        done = fact.end
    return "".join(pieces) + _swap(_IN_TEXT, _ESCAPES, text[done:])


def _opened(rest: str) -> tuple[str, str, str] | None:
    """The question, answer and span in what follows `<FACT`."""
    if not (question := _QUESTION.match(rest)) or not (answer := _ANSWER.search(rest, question.end())):
        return None
    if (close := rest.find(_CLOSE, answer.end())) < 0:
        return None
    return rest[question.end() : answer.start()], rest[answer.end() : close], rest[close + len(_CLOSE) :]


def from_tags(marked: str) -> tuple[str, list[Fact]]:
    """The plain text and its facts. A tag that is broken, nested or left open is an error."""
    first, *parts = _TAG.split(marked)
    pieces, facts = [_swap(_FROM_TEXT, _PLAIN, first)], []
    length, read = len(pieces[0]), len(first)
    for index in range(0, len(parts), 4):
        opening, inside, closing, after = (*parts[index : index + 4], "", "")[:4]
        opened = _opened(inside) if (opening, closing, after[:1]) == ("<FACT", "</FACT", ">") else None
        if opened is None:
            raise CoLMLMError(
                f'the tag at character {read} is not <FACT q="..." a="...">span</FACT>: {marked[read : read + 40]!r}. '
                "Mend it."
            )
        question, answer = (_swap(_FROM_VALUE, _PLAIN, value) or None for value in opened[:2])
        span, rest = _swap(_FROM_TEXT, _PLAIN, opened[2]), _swap(_FROM_TEXT, _PLAIN, after[1:])
        facts.append(Fact(length, length + len(span), question, answer))
        pieces += [span, rest]
        length += len(span) + len(rest)
        read += sum(map(len, (opening, inside, closing, after)))
    return "".join(pieces), facts


def has_tags(text: str) -> bool:
    """Whether a whole opening tag is in `text`."""
    return "<FACT" in text and any(_opened(rest) for rest in _TAG.split(text)[2::2])
