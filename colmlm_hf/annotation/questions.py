"""`QuestionGenerator`: writes a question and a paraphrased answer for each span."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from colmlm_hf.annotation.annotator import Outcome
from colmlm_hf.annotation.checkpoints import ModelAnnotator
from colmlm_hf.annotation.leaks import LEAKS_ANSWER, has_answer
from colmlm_hf.annotation.marking import FORMATS, Format, Marked
from colmlm_hf.corpus.documents import MAX_VALUE_CHARACTERS, Document, Fact
from colmlm_hf.errors import CoLMLMError

MALFORMED, CUT_OFF = "question is malformed", "question was cut off"
# A window is half of the paper's training length, which leaves room for the replies.
_PAPER: dict[str, Any] = {"format": "paper", "max_length": 4096}
_QUESTION = re.compile(r"[^\n<>?]*\w[^\n<>]*[?？؟]")


def open_generator(source: str, backbone: bool = False, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    from colmlm_hf.annotation.branching import check_attention

    model = AutoModelForCausalLM.from_pretrained(source, **options)
    check_attention(model.config)
    return model


class QuestionGenerator(ModelAnnotator):
    """Writes each fact's `question` and `answer`. As a batched `datasets` map function, it rewrites the column `facts`.

    A fact is dropped if its question is malformed or holds its answer, since training needs a sound one for each.

    Args:
        model: "starter", or a folder or Hub id with a question generator or an adapter for one.
        max_new_tokens: For one question and its answer.
        device, dtype: "auto" takes a GPU if there is one, and bfloat16 where the hardware has it.
    """

    kind, reads_facts = "question generator", True

    def __init__(
        self,
        model: str | Path = "starter",
        *,
        revision: str | None = None,
        max_new_tokens: int = 96,
        device: str = "auto",
        dtype: str = "auto",
    ) -> None:
        if max_new_tokens < 1:
            raise CoLMLMError(f"max_new_tokens is {max_new_tokens}. Give 1 or more.")
        super().__init__(model, revision, device, dtype)
        self.max_new_tokens = max_new_tokens

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "max_new_tokens": self.max_new_tokens}

    def _open(self, source: str, **options: Any) -> Any:
        return open_generator(source, **options)

    def __call__(self, batch: Mapping[str, Any], rank: int | None = None) -> Any:
        return self._map(batch, lambda documents: self._write(documents, rank, keep=False))

    def annotate(self, documents: Sequence[Document], rank: int | None = None) -> list[Outcome]:
        """Facts that have a question keep it."""
        return self._write(documents, rank, keep=True)

    def _fill(self, documents: Sequence[Document]) -> list[Document]:
        """As `annotate`, but a fact that gets no sound question stays."""
        filled = []
        for document, outcome in zip(documents, self.annotate(documents), strict=True):
            written = {fact.start: fact for fact in outcome.document.facts or ()}
            filled.append(replace(document, facts=tuple(written.get(one.start, one) for one in document.facts or ())))
        return filled

    def _windows(self, documents: Sequence[Document], rank: int | None) -> tuple[Format, list[list[Marked]]]:
        model, tokenizer = self._parts(rank)
        settings = _PAPER | self.settings
        form = FORMATS[settings["format"]](tokenizer)
        length = min(settings["max_length"], model.config.max_position_embeddings // 2)
        return form, [list(form.windows(document, length)) for document in documents]

    def _stops(self, rank: int | None) -> set[int]:
        model, tokenizer = self._parts(rank)
        more = model.generation_config.eos_token_id
        return {tokenizer.eos_token_id, *(more if isinstance(more, list) else [more])} - {None}

    def _write(self, documents: Sequence[Document], rank: int | None, keep: bool) -> list[Outcome]:
        def is_wanted(fact: Fact) -> bool:
            return not (keep and fact.question)

        outcomes = [Outcome(document) for document in documents]
        open_ones = [one for one in outcomes if any(map(is_wanted, one.document.facts or ()))]
        if not open_ones:
            return outcomes
        from colmlm_hf.annotation.branching import decode

        model, stops = self._parts(rank)[0], self._stops(rank)
        form, windows = self._windows([one.document for one in open_ones], rank)

        def text_of(reply: list[int]) -> str:
            return form.tokenizer.decode(
                reply[: -1 if reply[-1] in stops else None], clean_up_tokenization_spaces=False
            )

        def is_done(reply: list[int]) -> bool:
            return reply[-1] in stops or form.is_whole(text_of(reply[-8:]))

        flat = [window for own in windows for window in own]
        replies = (reply for own in decode(model, flat, self.max_new_tokens, is_done) for reply in own)
        for outcome in open_ones:
            facts, text = [], outcome.document.text
            for fact, reply in zip(outcome.document.facts or (), replies, strict=False):
                span = text[fact.start : fact.end]
                result = _checked(fact, span, form.read(span, text_of(reply))) if is_done(reply) else CUT_OFF
                if not is_wanted(fact):
                    facts.append(fact)
                elif isinstance(result, Fact):
                    facts.append(result)
                else:
                    outcome.drops[result] += 1
            outcome.document = replace(outcome.document, facts=tuple(facts))
        return outcomes


def _checked(fact: Fact, span: str, reply: tuple[str, str] | None) -> Fact | str:
    """The fact with its question, or why it is dropped."""
    question, answer = (part.strip() for part in reply or ("", ""))
    if not _QUESTION.fullmatch(question):
        return MALFORMED
    if has_answer(question, span):
        return LEAKS_ANSWER
    return replace(fact, question=question, answer=answer if _is_faithful(answer, span) else span)


def _is_faithful(answer: str, span: str) -> bool:
    """A block with a wrong number in it would teach the model not to copy."""
    given, said = (sorted(re.findall(r"\d+", re.sub(r"(?<=\d)[, ](?=\d{3}\b)", "", text))) for text in (span, answer))
    return 0 < len(answer) <= MAX_VALUE_CHARACTERS and "\n" not in answer and (given == said or not (given and said))
