"""Indexing against the backbone's bare forward pass, which gets its tokens in full rows and has no LM head."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from measuring import in_turns

from colmlm_hf import KnowledgeBase
from colmlm_hf.corpus.documents import Document
from colmlm_hf.corpus.markup import text_ids
from colmlm_hf.indexing.adding import to_store
from colmlm_hf.indexing.keys import passages_of
from colmlm_hf.modeling.key_space import recipe_of

_ROWS, _WIDTH, _PARTS = 4, 256, 10


@torch.no_grad()
def bare_forward(model: Any, tokens: list[int]) -> None:
    for batch in torch.tensor(tokens, device=model.device).split(_ROWS * _WIDTH):
        rows = batch.view(_ROWS if len(batch) == _ROWS * _WIDTH else 1, -1)
        model.model(rows, use_cache=False).last_hidden_state[0, 0].cpu()


def indexing(model: Any, tokenizer: Any, documents: Sequence[Document]) -> dict[str, Any]:
    """All of `add_documents`: tokenizing, the model, pooling and writing, and for plain text the tagger too."""
    with tempfile.TemporaryDirectory() as folder:

        def new(name: str) -> KnowledgeBase:
            return KnowledgeBase.create(f"{folder}/{name}", model, tokenizer)

        plain, tenths, whole = new("plain"), [new(str(number)) for number in range(_PARTS)], new("whole")
        documents = [replace(document, facts=None) for document in documents]
        spanned = plain._encoder().with_spans(documents, "starter")
        own = [text_ids(tokenizer, f"{one.title}\n\n{one.text}") for one in documents]
        read = [
            [token for passage in passages for token in passage.ids]
            + [token for one in passages for branch in [*one.branches, *one.key_branches()] for token in branch.ids]
            for document in spanned
            for passages in [passages_of(model, tokenizer, recipe_of(plain), to_store(document))]
        ]
        systems = {
            "bare_own": lambda part: bare_forward(model, [token for ids in own[part::_PARTS] for token in ids]),
            "plain": lambda part: plain.add_documents(documents[part::_PARTS]),
            "bare_read": lambda part: bare_forward(model, [token for ids in read[part::_PARTS] for token in ids]),
            "tenths": lambda part: tenths[part].add_documents(spanned[part::_PARTS]),
        }
        times = {name: sum(own) for name, own in in_turns(systems, range(_PARTS)).items()}
        (times["whole"],) = in_turns({"whole": whole.add_documents}, [spanned])["whole"]
    return {
        "documents": len(documents),
        "own_tokens": sum(map(len, own)),
        "tokens_read": sum(map(len, read)),
        "seconds": times,
        "spans_given_speed_over_bare": times["bare_read"] / times["whole"],
        "time_for_ten_times_the_documents": _PARTS * times["whole"] / times["tenths"],
        "plain_text_time_over_bare": times["plain"] / times["bare_own"],
    }
