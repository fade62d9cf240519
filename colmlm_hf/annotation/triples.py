"""Rel-LMLM's annotator (the paper's appendix A.5): a model that copies a text, with a triple before each fact."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from colmlm_hf.annotation.annotator import Outcome
from colmlm_hf.annotation.checkpoints import ModelAnnotator
from colmlm_hf.annotation.seed.alignment import BROKEN, DRIFTED, carry_over
from colmlm_hf.annotation.seed.chunks import chunks
from colmlm_hf.corpus.documents import Document, Fact
from colmlm_hf.corpus.markup import CONTROL_TOKENS, start_ids, text_ids
from colmlm_hf.corpus.queries import QUERY_FORMS
from colmlm_hf.corpus.sentences import Sentences
from colmlm_hf.corpus.triples import from_calls

TAGS = (*QUERY_FORMS["relational"].tokens, CONTROL_TOKENS[1])
CHUNK_TOKENS = 512
NO_COPY = "part of a text, whose reply was no copy of it"
_CALL = re.compile("{}(?P<subject>[^<]*){}(?P<relation>[^<]*){}(?P<object>[^<]*){}".format(*TAGS))
_REPLY_SHARE = 4  # the most tokens of a reply for each of its prompt
_AT_ONCE = 8


def windows(document: Document, chunk_tokens: int) -> Iterator[tuple[int, str]]:
    return chunks(Sentences(document.text), chunk_tokens)


def prompt_ids(tokenizer: Any, title: str, chunk: str) -> list[int]:
    """The closing tag says where the copy begins. No other can be in the prompt, whatever the text says."""
    text = f"{title[:CHUNK_TOKENS]}\n\n{chunk}" if title else chunk
    return [*start_ids(tokenizer), *text_ids(tokenizer, text), tokenizer.convert_tokens_to_ids(TAGS[-1])]


def reply_ids(tokenizer: Any, chunk: str, facts: Sequence[Fact]) -> list[int]:
    """The chunk as Rel-LMLM reads it: each triple stands before the space that precedes its span."""
    ids, done, tags = [], 0, tokenizer.convert_tokens_to_ids(list(TAGS))
    for fact in facts:
        place = max(done, fact.start - (chunk[fact.start - 1 : fact.start] == " "))
        ids += text_ids(tokenizer, chunk[done:place])
        parts = fact.subject, fact.relation, f" {fact.answer or chunk[fact.start : fact.end]}", ""
        for tag, part in zip(tags, parts, strict=True):
            ids += [tag, *text_ids(tokenizer, part or "")]
        done = place
    return [*ids, *text_ids(tokenizer, chunk[done:]), tokenizer.eos_token_id]


def read_reply(chunk: str, reply: str) -> tuple[list[Fact], Counter[str]]:
    """The facts as spans of `chunk` itself, which the model may have miscopied, and the drops."""
    copy, facts = from_calls(reply, _CALL)
    whole = len(_CALL.findall(reply))
    drops = +Counter({BROKEN: reply.count(TAGS[0]) - whole, DRIFTED: whole - len(facts)})
    return carry_over(chunk, copy, facts, drops) or ([], Counter([NO_COPY]))


class TripleAnnotator(ModelAnnotator):
    kind = "triple annotator"

    def __init__(self, model: str | Path, device: str = "auto", dtype: str = "auto") -> None:
        super().__init__(model, None, device, dtype)

    def _open(self, source: str, backbone: bool = False, **options: Any) -> Any:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(source, **options)

    def _replies(self, prompts: list[list[int]], rank: int | None) -> Iterator[str]:
        from colmlm_hf.generation.prompts import left_padded

        model, tokenizer = self._parts(rank)
        end = tokenizer.eos_token_id
        options = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": end, "pad_token_id": end}
        for first in range(0, len(prompts), _AT_ONCE):
            batch = prompts[first : first + _AT_ONCE]
            inputs = {name: ids.to(model.device) for name, ids in left_padded(batch, end).items()}
            width = inputs["input_ids"].shape[1]
            most = max(1, min(_REPLY_SHARE * width, model.config.max_position_embeddings - width))
            for ids in model.generate(**inputs, **options, max_new_tokens=most)[:, width:].tolist():
                yield tokenizer.decode(ids[: [*ids, end].index(end)], clean_up_tokenization_spaces=False)

    def annotate(self, documents: Sequence[Document], rank: int | None = None) -> list[Outcome]:
        outcomes = [Outcome(replace(document, facts=())) for document in documents]
        size = self.settings.get("chunk_tokens", CHUNK_TOKENS)
        parts = [(one, *window) for one in outcomes for window in windows(one.document, size)]
        if not parts:
            return outcomes
        prompts = [prompt_ids(self._parts(rank)[1], one.document.title, chunk) for one, _, chunk in parts]
        for (outcome, offset, chunk), reply in zip(parts, self._replies(prompts, rank), strict=True):
            facts, drops = read_reply(chunk, reply)
            moved = (replace(fact, start=offset + fact.start, end=offset + fact.end) for fact in facts)
            outcome.document = replace(outcome.document, facts=(*(outcome.document.facts or ()), *moved))
            outcome.drops += drops
        return outcomes
