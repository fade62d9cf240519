"""Co-LMLM's own method: the query is the model's state at `<FACT>`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from colmlm_hf.corpus.markup import decode, text_ids
from colmlm_hf.generation.stopping_criteria import FactStoppingCriteria
from colmlm_hf.knowledge.records import Record, lookup_record

_CONTEXT_TOKENS = 256  # more than any recipe pools
_NO_SPACE_FOLLOWS = re.compile(r"""(^|[\s(\[{“‘«/$€£#–—-]|(^|[\s(\[])["']|[\u2e80-\u9fff\uff00-\uffef])\Z""")


class ContinuousQuery:
    """`search` gives the best fact, if there is any, for each of some states and the text before it."""

    def __init__(
        self,
        config: Any,
        tokenizer: Any,
        search: Callable[[Tensor, Sequence[str]], list[list[Record]]],
        threshold: float,
    ) -> None:
        self.query_is_complete = FactStoppingCriteria(config)
        self.tokenizer, self._search, self._threshold = tokenizer, search, threshold
        self._fact_end = config.fact_end_token_id

    def retrieve(self, states: Tensor, contexts: Sequence[list[int]]) -> list[tuple[Record, list[int]]]:
        """For each state and the visible ids before it: the lookup, and what to splice, which a miss leaves empty."""
        texts = [decode(self.tokenizer, context[-_CONTEXT_TOKENS:]) for context in contexts]
        lookups = [lookup_record(best, self._threshold) for best in self._search(states, texts)]
        return [(lookup, self._splice(lookup, text)) for lookup, text in zip(lookups, texts, strict=True)]

    @staticmethod
    def draft(splice: list[int]) -> list[int]:
        """What is likely to follow a splice: its value again."""
        return splice[:-1]

    def _splice(self, lookup: Record, context: str) -> list[int]:
        if not lookup.hit:
            return []
        # The model copies a value's first token with its spacing, so that must suit this text, not the source's.
        # Only an imported value brings a space of its own.
        space = "" if _NO_SPACE_FOLLOWS.search(context) or lookup.value[0].isspace() else " "
        return [*text_ids(self.tokenizer, space + lookup.value), self._fact_end]
