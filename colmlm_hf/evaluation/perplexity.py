"""The three perplexities of the paper's appendix A.6, over the same tokens for every system.

Those tokens are the plain text's: the title and the end of the document count, the first token does not.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from colmlm_hf.corpus.batches import in_batches
from colmlm_hf.corpus.documents import Document, parse_document
from colmlm_hf.corpus.encoding import Encoder, Passage
from colmlm_hf.corpus.markup import visible_ids
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.losses import next_tokens, token_scores
from colmlm_hf.modeling.packing import IGNORED, masked_inputs, pack
from colmlm_hf.modeling.states import batches

_CHARACTERS_AT_ONCE = 200_000


class _Sums(NamedTuple):
    text_loss: float = 0.0
    fact_loss: float = 0.0  # of emitting each <FACT>
    tokens: int = 0

    def perplexity(self, normalised: bool = False) -> float:
        return math.exp((self.text_loss + self.fact_loss * normalised) / self.tokens)


@torch.no_grad()
def _add(sums: _Sums, model: Any, passages: Sequence[Passage]) -> _Sums:
    for indices in batches(passages, model.device):
        batch = {name: part.to(model.device) for name, part in pack([passages[index] for index in indices]).items()}
        targets = next_tokens(batch["labels"])
        losses = model(**masked_inputs(batch, model.dtype), scorer=partial(token_scores, targets=targets)).scores[:, 0]
        is_fact = targets[targets != IGNORED] == model.config.fact_token_id
        parts = losses[~is_fact].sum().item(), losses[is_fact].sum().item(), int((~is_fact).sum())
        sums = _Sums._make(total + part for total, part in zip(sums, parts, strict=True))
    return sums


def _stretches(passage: Passage, fact_end: int) -> list[Passage]:
    """What lies between the values: each but the last ends in a <FACT>, and the values and </FACT> are left out."""
    firsts = [0, *(passage.ids.index(fact_end, key) + 1 for key in passage.keys)]
    ends = [*(key + 1 for key in passage.keys), len(passage.ids)]
    return [Passage(passage.ids[a:b], passage.predicted[a:b]) for a, b in zip(firsts, ends, strict=True)]


def _looked_up(model: Any, passages: Sequence[Passage], knowledge_base: Any) -> list[Passage]:
    """The passages with the top hit in every block. A query has read the earlier hits, so they come one at a time."""
    stretches = [_stretches(passage, model.config.fact_end_token_id) for passage in passages]
    rebuilt = [parts[0] for parts in stretches]
    for number in range(1, max(map(len, stretches))):
        waiting = [index for index, parts in enumerate(stretches) if number < len(parts)]
        rows = [torch.tensor(rebuilt[index].ids[-model.config.context_length :]) for index in waiting]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        found = model.lookup(ids, knowledge_base, attention_mask=ids >= 0, retrieval_threshold=-1.0)
        for index, (_, value) in zip(waiting, found, strict=True):
            rebuilt[index].extend(value or [model.config.fact_end_token_id], predicted=False)
            rebuilt[index].ids += stretches[index][number].ids
            rebuilt[index].predicted += stretches[index][number].predicted
    return rebuilt


def _plain(passage: Passage, control: Any) -> Passage:
    ids = visible_ids(passage.ids, control)
    given = passage.predicted.index(True)  # a later window's title
    return Passage(ids, [False] * given + [True] * (len(ids) - given))


def perplexities(
    model: Any, tokenizer: Any, rows: Iterable[Any], knowledge_base: Any = None, max_length: int = 4096
) -> dict[str, float]:
    """`rows` are corpus rows, whose spans say where lookups happen.

    `static` has each fact's own answer in its block. With a base, `dynamic` has the top hit there whatever its score,
    and `dynamic_normalised` adds the loss of emitting each <FACT> without counting it as a token. `plain` has no
    blocks, and is all that a Standard model gets.
    """
    control, has_blocks = model.config.control_ids, model.config.method != "standard"
    if knowledge_base is not None and not has_blocks:
        raise CoLMLMError("A Standard baseline looks nothing up. Leave the knowledge base out.")
    encoder = Encoder(tokenizer, control, min(max_length, model.config.context_length))
    documents: Iterable[Document] = (parse_document(row, f"Row {number}") for number, row in enumerate(rows, 1))
    plain = static = dynamic = _Sums()
    for some in in_batches(documents, lambda document: len(document.text), _CHARACTERS_AT_ONCE):
        # Every system gets the windows that the blocks need, so that a token has the same text before it.
        passages = [
            passage
            for one in some
            for passage in encoder.document(
                one, [fact.answer or one.text[fact.start : fact.end] for fact in one.facts or ()], eos=True
            )
        ]
        for passage in passages:
            if passage.keys[:1] == [0]:  # the token after that block is the plain text's first, which is not scored
                text = (n for n, token in enumerate(passage.ids) if passage.predicted[n] and token != control.fact)
                passage.predicted[next(text)] = False
        plain = _add(plain, model, [_plain(passage, control) for passage in passages])
        if has_blocks:
            static = _add(static, model, passages)
        if knowledge_base is not None:
            dynamic = _add(dynamic, model, _looked_up(model, passages, knowledge_base))
    if not plain.tokens:
        raise CoLMLMError("There is no text to score. Give rows with some.")
    figures = {"tokens": plain.tokens, "plain": plain.perplexity()}
    if has_blocks:
        figures["static"] = static.perplexity()
    if knowledge_base is not None:
        figures |= {"dynamic": dynamic.perplexity(), "dynamic_normalised": dynamic.perplexity(normalised=True)}
    return figures
