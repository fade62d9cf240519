"""What the decoding loop asks of a method."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from colmlm_hf.corpus.markup import decode, text_ids
from colmlm_hf.generation.rows import Row
from colmlm_hf.generation.stopping_criteria import FactStoppingCriteria
from colmlm_hf.knowledge.records import Record, lookup_record

_CONTEXT_TOKENS = 256  # more than any recipe pools
_NO_SPACE_FOLLOWS = re.compile(r"""(^|[\s(\[{“‘«/$€£#–—-]|(^|[\s(\[])["']|[\u2e80-\u9fff\uff00-\uffef])\Z""")

Found = tuple[Record, list[int]]  # a lookup, and what follows its opening token in the stream: nothing after a miss
Search = Callable[[Any, Sequence[str]], list[list[Record]]]  # the best facts for some states, and a text for each


class Method:
    """With `listed`, each lookup has all that `search` found as its `candidates`."""

    reader: Any = None  # what takes the place of `Lookahead`

    def __init__(self, config: Any, tokenizer: Any, search: Search, threshold: float, listed: bool = False) -> None:
        self.opens_lookup = FactStoppingCriteria(config)
        self.config, self.tokenizer = config, tokenizer
        self._search, self._threshold, self._listed = search, threshold, listed

    def retrieve(self, states: Tensor, contexts: Sequence[list[int]]) -> list[Found]:
        """For the state at each opening token, and the visible ids before it."""
        raise NotImplementedError

    def draft(self, splice: list[int]) -> list[int]:
        """What is likely to follow a splice: its value again."""
        return splice[:-1]

    def citations(self, row: Row) -> list[Record]:
        return row.citations(self.tokenizer)

    def _texts(self, contexts: Sequence[list[int]]) -> list[str]:
        return [decode(self.tokenizer, context[-_CONTEXT_TOKENS:]) for context in contexts]

    def _found(self, best: list[Record], context: str) -> Found:
        lookup = lookup_record(best, self._threshold, self._listed)
        if not lookup.hit:
            return lookup, []
        # The model copies a value's first token with its spacing, so that must suit this text, not the source's.
        # Only an imported value brings a space of its own.
        space = "" if _NO_SPACE_FOLLOWS.search(context) or lookup.value[0].isspace() else " "
        return lookup, [*text_ids(self.tokenizer, space + lookup.value), self.config.fact_end_token_id]
