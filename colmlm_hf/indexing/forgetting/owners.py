"""Whom a value in an English sentence is said of. These are rules of thumb, so `forget` shows its findings first."""

import re
from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple

from colmlm_hf.annotation.phrases import FUNCTION_WORDS
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.indexing.forgetting.names import Mention, Name, find_mentions, titled

_VERB = (
    r"(?:(?:also|now|then|still|too|both|each|all|[a-z]+ly)\s+)?(?:is|was|are|were|has|had|have|will|would|can|did"
    r"|(?!as\b|his\b|its\b|this\b|whereas\b)[a-z]+(?:ed|s)|came|grew|went|took|got|made|began|left|won|paid|spent|met|led"
    r"|ran|gave|wed|learnt|taught|became|brought|drew|held|kept|wrote|said|told|found|sent|lost|built|sold|born"
    r"|bought|chose|drove|flew|fought|knew|sang|sat|saw|spoke|stood)\b"
)
_ACTS = re.compile(rf"\s+{_VERB}|\s*[(:–—|]|\s+-\s|,?\s+(?:who|whose)\b|['’]s?\s")
_PARTICIPLE = (
    r"[a-z]+ed|born|bought|bred|brought|built|caught|chosen|drawn|driven|found|given|grown|held|hit|hurt|kept|known|laid"
    r"|left|lent|lost|made|met|paid|put|run|seen|sent|set|shot|shown|sold|struck|sworn|taken|taught|told|won|written"
)
_DESCRIBED = re.compile(rf",\s+(?:an?|the|our|of|from|formerly|originally|now|{_PARTICIPLE})\b")
_RESUMES = re.compile(rf"[,)–—]\s*{_VERB}")
_ELIDED = re.compile(rf"\s*{_VERB}")
_CLAUSE = re.compile(r";|,?\s(?:while|whilst|whereas|but|although|though|because|and|just as|as(?=\s[A-Z]))\s")
_AND = re.compile(r",?\s(?:and|&)\s(?:(?:[a-z]+\s){1,2})?|,\s")
_LIST_GOES_ON = re.compile(r"\s*(?:[.;!?)]|\Z|,?\sand\s|,\s[A-Z]|\s(?:alike|both|together)\b)")
_GAPPED = re.compile(r"\s(?:in|at|on|with|for|from|under|since)\s(?:the\s)?")  # "..., Jon Pell in Tarvik"
_MAX_SENTENCE = 1200
_PIECE = re.compile(rf"\S.{{0,{_MAX_SENTENCE}}}(?!\S)")
_PLACE = re.compile(r"\b(?:the|in|at|near|on)\s\Z", re.IGNORECASE)
_ATTACHED = re.compile(r",?\s(?:of|from)\s(?:the\s)?|\s\((?:[\w.]+\s){0,3}")
_RELATIVE = re.compile(
    r"\s(?:late\s)?(?:mother|father|parents|brother|sister|son|daughter|wife|husband)\s(?:was|were)\b"
)
_LIKEWISE = re.compile(
    r"\b(?:(?:as|so)\s(?:was|were|is|did|does|has)|like|along with|together with)\s\Z", re.IGNORECASE
)


class Owners(NamedTuple):
    mentions: list[Mention]  # several where one value is said of them all; none if the sentence names nobody
    who: set[Name]  # everyone that it may be said of


def _short_sentences(text: str) -> list[int]:
    """Their starts. What runs on with no punctuation is cut at its line breaks, or else anywhere."""
    starts = []
    for start, end in pairwise([*Sentences(text).starts, len(text)]):
        long = end - start > _MAX_SENTENCE
        starts += [start, *(piece.start() for piece in (_PIECE.finditer(text, start, end) if long else ()))]
    return sorted(set(starts))


class Reading:
    """One text, read with one subject in mind."""

    def __init__(self, text: str, title: str, subject: Name) -> None:
        self.text, self.subject, self.title = text, subject, titled(title, subject)
        self.starts = _short_sentences(text)
        self.mentions = find_mentions(text, self.starts, title, subject)
        self._topics: list[set[Name]] = []  # whom each sentence is about if it names nobody
        self._referents: dict[int, set[Name]] = {}
        self._follow_topics()

    def sentence(self, offset: int) -> tuple[int, int]:
        number = bisect_right(self.starts, offset)
        return self.starts[number - 1], self.starts[number] if number < len(self.starts) else len(self.text)

    def between(self, start: int, end: int) -> list[Mention]:
        first, last = (bisect_left(self.mentions, edge, key=lambda mention: mention.start) for edge in (start, end))
        return self.mentions[first:last]

    def referents(self, mention: Mention) -> set[Name]:
        return self._referents.get(mention.start, {mention.who})

    def _is_peer(self, mention: Mention) -> bool:
        """Whether it could be a subject like ours, and not a place or a thing."""
        if mention.pronoun:
            return mention.pronoun != "it"
        placed = _PLACE.search(self.text, max(0, mention.start - 6), mention.start)
        return mention.who == self.subject or (len(mention.who) > 1 and not placed)

    def _follow_topics(self) -> None:
        topic, genders = {self.title}, dict[Name, str]()
        for start, end in pairwise([*self.starts, len(self.text)]):
            is_heading = self.text.startswith("#", start)
            self._topics.append(topic)
            named: list[Mention] = []
            for mention in self.between(start, end):
                if not mention.pronoun:
                    named += [mention] * self._is_peer(mention)
                    continue
                actors = [one for one in named if self.acts(one)] or named[:1]
                options = {actors[-1].who} if actors else topic
                if not actors and genders.get(self.title) == mention.pronoun not in map(genders.get, options):
                    options = options | {self.title}
                fitting = {who for who in options if genders.get(who, mention.pronoun) == mention.pronoun}
                if mention.pronoun in ("he", "she") and len(options := fitting or {self.title}) == 1:
                    genders.setdefault(min(options), mention.pronoun)
                self._referents[mention.start] = options
            first = next((one for one in self.between(start, end) if self._is_peer(one)), None)
            actor = next((one for one in self.between(start, end) if self._is_peer(one) and self.acts(one)), first)
            if actor:
                # The next "she" may well be someone who was only named in passing, so our subject stays in view.
                topic = self.referents(actor) | {one.who for one in named if one.who == self.subject}
            elif is_heading:
                topic = {self.title}

    def acts(self, mention: Mention) -> bool:
        """Whether what follows is said of it."""
        if mention.pronoun:
            return self.text[mention.start : mention.end].lower() in ("he", "she", "they")
        return bool(_ACTS.match(self.text, mention.end))

    def leads(self, mention: Mention) -> bool:
        """Whether it starts a statement of its own, perhaps with the verb left out: "..., and Jon Pell for Pellam"."""
        return self.acts(mention) or bool(_GAPPED.match(self.text, mention.end))

    def _group(self, mention: Mention, others: list[Mention], clause: int) -> list[Mention]:
        """With those that it is listed with: "Mira Oxley and Jon Pell"."""
        group = [mention]
        for other in reversed([one for one in others if clause <= one.start < mention.start]):
            if self._is_peer(other) and _AND.fullmatch(self.text, other.end, group[0].start):
                group.insert(0, other)
        for other in (one for one in others if one.start > mention.start):
            listed = _AND.fullmatch(self.text, group[-1].end, other.start)
            if listed and self._is_peer(other) and _LIST_GOES_ON.match(self.text, other.end):
                group.append(other)
        return group if " and " in self.text[group[0].end : group[-1].start].replace("&", "and") else [mention]

    def _clause(self, start: int, end: int, others: list[Mention]) -> tuple[int, int]:
        first, last = self.sentence(start)
        for match in _CLAUSE.finditer(self.text, first, last):
            # An "and" between two names starts a clause only when there has been a verb and another is to come.
            ending = any(one.end == match.start() for one in others)
            following = next((one for one in others if _AND.fullmatch(self.text, match.start(), one.start)), None)
            if "and" in match[0] and ending and following:
                begun = any(self.acts(one) and first <= one.start and one.end < match.start() for one in others)
                if not begun or (match.start() >= end and not self.acts(following)):
                    continue
            if match.end() <= start:
                first = match.end()
            elif match.start() >= end:
                return first, match.start()
        return first, last

    def _opens_aside(self, mention: Mention, inner: Mention) -> bool:
        """Whether a remark on `mention`, between commas or brackets, is still going on at `inner`."""
        opened = self.text.startswith((",", " (", " –", " —"), mention.end)
        return opened and not _RESUMES.search(self.text, mention.end + 2, inner.start)

    def _ends_aside(self, mention: Mention, peers: list[Mention]) -> bool:
        """Whether the comma after it ends a remark on someone else: "Mira, hired by Jon, sat"."""
        outer = (one for one in peers if one.start < mention.start)
        return bool(_RESUMES.match(self.text, mention.end)) and any(self._opens_aside(one, mention) for one in outer)

    def _leader(self, before: list[Mention], clause: int, start: int) -> Mention | None:
        """The last of `before` that the words at `start` can still be about."""
        peers = [one for one in before if self._is_peer(one)]
        for number, mention in reversed(list(enumerate(peers))):
            following = self.text[mention.end : start]
            aside = any(self._opens_aside(one, mention) and not self._ends_aside(one, peers) for one in peers[:number])
            if aside and _RESUMES.search(following):  # "Mira, whom Jon hired, was born in"
                continue
            chained = number and self.text[peers[number - 1].end : mention.start] in (" of ", " from ")
            opens = not self.text[clause : mention.start].strip("-*•# \n")
            opens = opens or bool(self.text.endswith(", ", 0, mention.start) and _GAPPED.fullmatch(following))
            described = _DESCRIBED.match(following) and (number == 0 or following.count(",") == 1)
            if not chained and (opens or described or self.acts(mention)):
                return mention
        return None

    def owners(self, start: int, end: int) -> Owners:
        """Of the value at `text[start:end]`."""
        text, (first, last) = self.text, self.sentence(start)
        others = [one for one in self.between(first, last) if one.end <= start or one.start >= end]
        opening, closing = self._clause(start, end, others)
        before = [one for one in others if opening <= one.start < start]
        after = [one for one in others if end <= one.start < closing and self._is_peer(one)]
        earlier = [one for one in others if one.start < opening]
        near = next((one for one in reversed(before) if self._is_peer(one)), None)

        if after and not after[0].pronoun and _modifies(text[end : after[0].start]):  # "Tarvik-born Mira Oxley"
            owner: Mention | None = after[0]
        elif near and not near.pronoun and _ATTACHED.fullmatch(text, near.end, start):  # "Mira Oxley of Tarvik"
            owner = near
        else:
            owner = self._leader(before, opening, start)
            if owner is None and earlier and _ELIDED.match(text, opening):  # "... and was born in Tarvik"
                owner = self._leader(earlier, first, opening)
            fronted = "," in text[end : after[0].start] if after else False  # "Born in Tarvik, Mira Oxley"
            actor = next((one for one in after if self.acts(one)), None) if fronted else None
            owner = owner or (actor if not near or near.pronoun else near) or near or next(iter(after), None)
            owner = owner or self._leader(earlier, first, opening) or next(filter(self._is_peer, earlier), None)
        if owner is None:
            if any(
                len(one.who) > 1 and (self.acts(one) or text[one.end : one.end + 1] == ";")
                for one in self.between(start, end)
            ):
                return Owners([], {self.title})  # the value is a name with a statement, or a table's row, of its own
            things = {self.title for one in others if one.pronoun == "it"}
            return Owners([], self._topics[bisect_right(self.starts, start) - 1] | things)
        if _RELATIVE.match(text, owner.end + 2 * (not owner.pronoun)):  # "Her mother was born in"
            return Owners([], set())

        group = self._group(owner, others, opening)
        group += [one for one in others if one not in group and self._is_peer(one) and self._likewise(one, first)]
        who = {name for one in group for name in self.referents(one)}
        # "The firm pays Mira Oxley 4,500" and "... pays 4,500 to Mira Oxley" may be about her too.
        if near and re.fullmatch(r"(?:['’]s)?(?:\s(?!and\b)\w+){0,4}\s\W?", text[near.end : start]):
            who |= self.referents(near)
        if after and re.fullmatch(r"(?:\s\w+){0,2}\s(?:to|for)\s", text[end : after[0].start]):
            who |= self.referents(after[0])
        return Owners(group, who)

    def _likewise(self, mention: Mention, first: int) -> bool:
        """As in "..., as was Jon Pell", where he gets no value of his own."""
        cue = _LIKEWISE.search(self.text, max(first, mention.start - 16), mention.start)
        return bool(cue) and not _ACTS.match(self.text, mention.end) and not _DESCRIBED.match(self.text, mention.end)


def _modifies(gap: str) -> bool:
    words = re.findall(r"\w+", gap)
    plain = re.fullmatch(r"(?:['’]s|-\w+)?(?:\s[a-z]+){0,2}\s", gap)
    return bool(plain) and not _ELIDED.match(gap) and not FUNCTION_WORDS.intersection(words)
