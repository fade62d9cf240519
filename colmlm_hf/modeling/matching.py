"""What the ranker sees: how each word of a query matches the words around each of the nearest facts.

Words are compared by the model's own pooled input embeddings, so that "begin" is near "start". Nothing here is trained.
"""

import math
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from colmlm_hf.corpus.markup import words_ids
from colmlm_hf.corpus.surroundings import Surroundings

WORD_FEATURES, FACT_FEATURES = 20, 24
_WORD = re.compile(r"\w+")
_QUERY_WORDS, _STEM_LETTERS, _STEM_LIKENESS, _NEAR_CHARACTERS = 32, 5, 0.8, 200
_WIDTHS = {"title": 12, "headings": 16, "earlier": 48, "left": 32, "value": 8, "right": 24}  # in words
_STARTS = dict(zip(_WIDTHS, accumulate(_WIDTHS.values(), initial=0), strict=False))


def _slots(part: str, words: int = 0) -> slice:
    return slice(_STARTS[part], _STARTS[part] + (words or _WIDTHS[part]))


_PARTS, _NEAR = [*map(_slots, _WIDTHS)], [_slots("left", 1), _slots("left", 4), _slots("right", 3)]


class Matches(NamedTuple):
    words: Tensor  # [facts, query words, WORD_FEATURES]
    weights: Tensor  # [query words]: each one's share of the query's rarity
    facts: Tensor  # [facts, FACT_FEATURES]


def _words_around(fact: Surroundings) -> list[str]:
    """Each part at its fixed width. Those before the value run backwards, so that a slot is a distance from it."""
    words: list[str] = []
    for name, width in _WIDTHS.items():
        part = _WORD.findall(getattr(fact, name).casefold())[:: -1 if name in ("earlier", "left") else 1]
        words += part[:width] + [""] * (width - len(part))
    return words


def _form(fact: Surroundings) -> list[float]:
    return [
        math.log(len(fact.value.split()) or 1),
        any(map(str.isdigit, fact.value)),
        fact.value[:1].isupper(),
        not fact.left.rstrip()[-1:].isalnum(),
        not fact.right.lstrip()[:1].isalnum(),
        not fact.title,
    ]


def _mentions(facts: Sequence[Surroundings], stems: list[str]) -> Tensor:
    """[facts, stems, 3]: whether the document has each stem, how often, and how near to the value.

    A word that the sentence lacks may be a paraphrase. If the document has it elsewhere, it is about that place.
    """
    texts = [(one.title.casefold(), one.before.casefold(), one.after.casefold()) for one in facts]
    searches = [(title.count, before.count, after.count, before.rfind, after.find) for title, before, after in texts]
    found = torch.from_numpy(np.array([[list(map(search, stems)) for search in own] for own in searches], np.float32))
    count, last, first = found[:, :3].sum(1), found[:, 3], found[:, 4]
    back = (torch.tensor([[len(before)] for _, before, _ in texts]) - last).masked_fill(last < 0, math.inf)
    distance = back.minimum(first.masked_fill(first < 0, math.inf))
    return torch.stack([count > 0, (count.log1p() / 3).clamp_max(1), 1 / (1 + distance / _NEAR_CHARACTERS)], -1)


def _likeness(model: Any, tokenizer: Any, words: list[str], asked: list[int]) -> tuple[Tensor, Tensor]:
    """[asked, words] from 0 to 1, and each word's rarity. The first word is the empty one."""
    bags = [[], *words_ids(tokenizer, words[1:])]
    vectors, idf = model.pooling(model.get_input_embeddings(), bags).cpu(), model.pooling.idf.float().cpu().numpy()
    numbers: dict[str, int] = {}
    stems = torch.tensor([numbers.setdefault(w[:_STEM_LETTERS] if w.isalpha() else w, len(numbers)) for w in words])
    likeness = (vectors[asked] @ vectors.T).maximum(_STEM_LIKENESS * (stems[asked, None] == stems))
    likeness[:, 0] = 0
    return likeness, torch.tensor([max(map(idf.item, bag), default=0.0) for bag in bags]) / idf.max()


@torch.no_grad()
def match(
    model: Any, tokenizer: Any, query: str, is_question: bool, facts: Sequence[Surroundings], cosines: Tensor
) -> Matches:
    """`cosines` [facts, 2] are those of the query with each key: of the states, and of the pooled embeddings."""
    spelt = _WORD.findall(query)[-_QUERY_WORDS:] or ["_"]
    places = {"": 0}
    asked = [places.setdefault(word.casefold(), len(places)) for word in spelt]
    slots = [[places.setdefault(word, len(places)) for word in _words_around(one)] for one in facts]
    around = torch.from_numpy(np.array(slots))
    likeness, rarity = _likeness(model, tokenizer, list(places), asked)
    grid = likeness[:, around].transpose(0, 1)  # [facts, query words, slots]

    best = [grid[..., part].amax(-1) for part in (*_PARTS, *_NEAR)]
    best += [(grid[..., _slots(side)] / (1 + torch.arange(_WIDTHS[side]) / 4)).amax(-1) for side in ("left", "right")]
    named, in_sentence = best[0].maximum(best[1]), best[3].maximum(best[5])
    anywhere = named.maximum(in_sentence).maximum(best[2])
    last_sentence = len(_WORD.findall(re.split(r"[.!]\s", query)[-1]))
    own = [
        [rarity[place], word[0].isupper(), word[0].isdigit(), 1 / distance, distance > last_sentence]
        for place, word, distance in zip(asked, spelt, range(len(spelt), 0, -1), strict=True)
    ]
    mentions = _mentions(facts, [word.casefold()[:_STEM_LETTERS] for word in spelt])
    words = torch.cat([torch.stack([*best, anywhere], -1), torch.tensor(own).expand(len(facts), -1, -1), mentions], -1)

    weights = rarity[asked].clamp_min(1e-3)
    weights /= weights.sum()
    worth = rarity[around]
    met = grid.amax(1) ** 2 * worth
    figures = [met[:, part].sum(1) / worth[:, part].sum(1).clamp_min(1e-3) for part in (*_PARTS, *_NEAR[1:])]
    figures += [part**2 @ weights for part in (named, in_sentence, anywhere)]
    unmet = (1 - anywhere**2) * rarity[asked]
    figures += [unmet.amax(1), unmet.sum(1).log1p(), worth[:, _slots("value")].amax(1)]
    forms = torch.tensor([[*_form(one), math.log(len(spelt))] for one in facts])
    whole = torch.cat([cosines, torch.stack(figures, 1), forms], 1)
    return Matches(words, weights, pad(whole, (0, 1), value=float(is_question)))
