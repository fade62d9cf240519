"""The names and pronouns of an English text, and which of them stand for one subject."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from colmlm_hf.annotation.phrases import FUNCTION_WORDS
from colmlm_hf.annotation.quantities import DATE
from colmlm_hf.indexing.forgetting.spellings import Word, words_of

Name = tuple[str, ...]
MAX_NAME_WORDS = 6
_PARTICLES = frozenset(
    [
        "al",
        "da",
        "de",
        "del",
        "della",
        "den",
        "der",
        "di",
        "dos",
        "du",
        "el",
        "la",
        "le",
        "ten",
        "10",
        "van",
        "von",
        "zu",
    ]
)
_TITLES = frozenset(
    ["mr", "mrs", "ms", "miss", "mx", "dr", "prof", "professor", "sir", "dame", "captain", "councillor"]
)
_PRONOUNS = {"he": "he", "his": "he", "him": "he", "she": "she", "her": "she", "they": "they", "their": "they"}
_PRONOUNS |= {"it": "it", "its": "it"}
_JOINT = re.compile(r"[^\S\n]+|[-'’]|[^\S\n]*\n[^\S\n]*| & ")


@dataclass
class Mention:
    start: int
    end: int
    words: Name = ()
    who: Name = ()  # the fullest name that it stands for
    pronoun: str | None = None
    guessed: bool = False  # a part of the subject's name, in a text that does not give the whole


def name_of(text: str) -> Name:
    words = tuple(word.text for word in words_of(re.sub(r"['’]s\b", "", text)))
    while len(words) > 1 and (words[0] in _TITLES or words[0] == "the"):
        words = words[1:]
    return words


def name_key(name: Sequence[str]) -> str:
    return " ".join(name[:MAX_NAME_WORDS])


def occurrences(text: str, words: list[Word], name: Name) -> Iterator[tuple[int, int]]:
    """Where the whole name is written, in any case: "Mira Oxley", "Oxley, Mira", "mira_oxley", "MiraOxley"."""
    orders = {name, (name[-1], *name[:-1])}
    for first, word in enumerate(words):
        run = words[first : first + len(name)]
        if word.text == "".join(name):
            yield word.start, word.end
        elif word.text in name and tuple(one.text for one in run) in orders:
            gaps = [text[one.end : other.start] for one, other in zip(run, run[1:], strict=False)]  # noqa: RUF007
            # "Jon Oxley, Mira Pell" holds the two words too.
            around = words[first - 1 : first] + words[first + len(name) : first + len(name) + 1]
            touching = [one for one in around if " " in (text[one.end : word.start], text[run[-1].end : one.start])]
            listed = word.text != name[0] and sum(text[one.start].isupper() for one in touching) == 2
            if (
                not listed
                and all(len(gap) <= 3 for gap in gaps)
                and (word.text == name[0] or gaps[0] in (", ", ",", "_", "-", "."))
            ):
                yield word.start, run[-1].end


def _runs(text: str, words: list[Word], openers: set[int], known: set[str], taken: bytearray) -> Iterator[Mention]:
    """Runs of capitalised words, and pronouns."""
    run: list[Word] = []
    for word in [*words, Word("", len(text), len(text))]:
        free = bool(word.text) and not any(taken[word.start : word.end])
        written = text[word.start : word.end]
        capital = free and written[0].isupper() and (word.text not in FUNCTION_WORDS or written.isupper())
        capital = capital and (written not in ("A", "I") or text[word.end : word.end + 1] == ".")
        gap = text[run[-1].end : word.start] if run else ""
        initial = gap in (". ", ".") and (len(run[-1].text) == 1 or run[-1].text in _TITLES)
        joined = (_JOINT.fullmatch(gap) or initial) and word.start not in openers
        if run and not (joined and (capital or (free and word.text in _PARTICLES))):
            while run and text[run[-1].start].islower():
                run.pop()
            # Any word is capitalised at the start of a sentence, so there it needs other evidence.
            if len(run) > 1 or (run and (run[0].start not in openers or run[0].text in known)):
                yield Mention(run[0].start, run[-1].end, name_of(text[run[0].start : run[-1].end]))
            run = []
        if run or capital:
            run.append(word)
        elif free and word.text in _PRONOUNS:
            yield Mention(word.start, word.end, pronoun=_PRONOUNS[word.text])


def is_name_of(words: Name, subject: Name) -> bool:
    """The whole name, perhaps with a middle name, a title or an initial."""
    if len(subject) < 2 or len(words) < 2:
        return words == subject
    given = subject[0] in words[:-1] or words[0] == subject[0][0]
    return given and words[-1] == subject[-1] and (len(words) >= len(subject) or set(words[1:]) <= set(subject))


def find_mentions(text: str, starts: Sequence[int], title: str = "", subject: Name = ()) -> list[Mention]:
    """In order. `starts` are those of the sentences. Pronouns are not resolved yet."""
    words, taken = words_of(text), bytearray(len(text))
    offsets = iter(word.start for word in words)
    openers, offset = set(), -1
    for start in starts:
        while offset < start:
            offset = next(offsets, len(text))
        openers.add(offset)
    mentions = []
    for start, end in occurrences(text, words, subject) if subject else ():
        if not any(taken[start:end]) and (len(subject) > 1 or not text[start].islower()):
            taken[start:end] = b"\1" * (end - start)
            mentions.append(Mention(start, end, subject))
    for match in DATE.finditer(text):
        taken[match.start() : match.end()] = b"\1" * len(match[0])
    known = {word.text for word in words if word.start not in openers and text[word.start].isupper()}
    mentions += _runs(text, words, openers, known | {*subject, *name_of(title)}, taken)
    mentions.sort(key=lambda mention: mention.start)
    _resolve(mentions, titled(title, subject), subject)
    return mentions


def titled(title: str, subject: Name) -> Name:
    """Whom or what a title names."""
    return subject if subject and any(occurrences(title, words_of(title), subject)) else name_of(title)


def _resolve(mentions: list[Mention], title: Name, subject: Name) -> None:
    """A part of a name, such as a surname, stands for the last fuller name that has it, else for the next."""
    for mention in mentions:
        mention.who = subject if subject and is_name_of(mention.words, subject) else mention.words
    fuller: dict[str, Name] = {}
    for name in [*(mention.who for mention in reversed(mentions)), title]:
        fuller.update(dict.fromkeys(name if len(name) > 1 else (), name))
    for mention in mentions:
        core = [word for word in mention.who if word not in _PARTICLES]
        longer = fuller.get(core[-1], ()) if core else ()
        if set(mention.who) < set(longer) and mention.who != subject:
            mention.who = longer
        elif core and set(mention.who) < set(subject):
            mention.who, mention.guessed = subject, True
        elif len(mention.who) > 1:
            fuller.update(dict.fromkeys(mention.who, mention.who))
