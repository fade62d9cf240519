"""The model's methods that use a knowledge base."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.utils import logging

from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.corpus.markup import visible_ids
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation.engines.base import Engine
from colmlm_hf.generation.engines.compiled import CompiledEngine
from colmlm_hf.generation.engines.flat import torch_engine
from colmlm_hf.generation.engines.halved import HalvedEngine
from colmlm_hf.generation.generate import generate_with_lookups, generate_without_lookups
from colmlm_hf.generation.methods.base import Found, Method
from colmlm_hf.generation.methods.continuous import ContinuousQuery
from colmlm_hf.generation.methods.fused import FusedValues
from colmlm_hf.generation.methods.written import WrittenQuery
from colmlm_hf.generation.options import Options, check_threshold, check_top_k
from colmlm_hf.generation.prompts import unpadded
from colmlm_hf.knowledge.reader import KnowledgeBaseReader, as_base
from colmlm_hf.knowledge.records import Record, lookup_record
from colmlm_hf.modeling.fusion import fuse
from colmlm_hf.modeling.key_space import default_threshold, model_for, recipe_of
from colmlm_hf.modeling.ranker import best_facts
from colmlm_hf.modeling.states import make_queries, question_queries, read_states

logger = logging.get_logger("transformers.colmlm")

# Stock `generate`'s parameters after the prompt, for callers who pass them by position.
_POSITIONAL = (
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "assistant_model",
    "streamer",
)


def prepare(model: Any, knowledge_base: Any, threshold: float | None) -> tuple[Any, KnowledgeBaseReader, float]:
    base = as_base(knowledge_base)
    base._check_not_empty()
    model = model_for(model, base)
    return model, base, default_threshold(model, base) if threshold is None else check_threshold(threshold)


def method_of(model: Any, base: KnowledgeBaseReader, threshold: float, top_k: int | None = None) -> Method:
    config, recipe = model.config, recipe_of(base)
    k = check_top_k(top_k) or config.attended_facts or 1

    def search(states: Tensor, texts: Sequence[str]) -> list[list[Record]]:
        queries = make_queries(model, base.tokenizer, recipe, states, texts)
        return best_facts(model, base, queries, texts, k, are_questions=False)

    parts = config, base.tokenizer, search, threshold, top_k is not None
    if config.method == "cross-attention":
        return FusedValues(partial(fuse, model), *parts)
    return (WrittenQuery if recipe.encoded else ContinuousQuery)(*parts)


class LookupMixin(GenerationMixin):
    _may_round = False  # whether its dtype was left to "auto"

    def _engine(self, batch_size: int, compile_config: Any = None) -> Engine:
        if compile_config:
            return CompiledEngine(self, batch_size, compile_config)
        return (HalvedEngine if self._may_round and HalvedEngine.suits(self) else torch_engine)(self, batch_size)

    def _query_states(self, passages: Sequence[Passage]) -> Tensor:
        return read_states(self, passages)[0]

    def _generate_plain(self, options: Options, kwargs: dict[str, Any]) -> Any:
        return generate_without_lookups(self, super().generate, options, kwargs)

    def generate(self, inputs: Tensor | None = None, *args: Any, knowledge_base: Any = None, **kwargs: Any) -> Any:
        """Stock `generate`, with a lookup wherever the model emits `<FACT>`.

        Args:
            knowledge_base: A `KnowledgeBase`, its folder or its Hub id. Without one, lookups are off.
            lookup: "auto" leaves it to the model, "force" also looks up before the first token, and "off" never does.
            retrieval_threshold: The score under which a lookup is a miss; by default the model's own.
            retrieval_top_k: Gives each lookup its best k facts as `candidates`. Cross-attention attends to that many.

        Returns:
            The prompt as given, followed by visible text with no blocks. `return_dict_in_generate=True` adds, by row,
            `lookups`, `stop_reasons` ("eos", "context" or "criteria") and the left-padded `sequences_with_facts`.
        """
        kwargs.update(zip(_POSITIONAL[: len(args)], args, strict=True))
        if inputs is not None:
            kwargs["input_ids"] = inputs
        options = Options(self, kwargs)
        given = [name for name in ("retrieval_threshold", "retrieval_top_k") if kwargs.pop(name, None) is not None]
        kwargs.pop("lookup", None)
        try:
            if options.lookup_mode(has_base=knowledge_base is not None) == "off":
                for name in given:
                    logger.warning(f"{name} has no effect, because lookups are off.")
                if knowledge_base is not None and options["stop_strings"] and options["tokenizer"] is None:
                    kwargs["tokenizer"] = as_base(knowledge_base).tokenizer
                return self._generate_plain(options, kwargs)
            options.refuse_unsupported()
            model, base, threshold = prepare(self, knowledge_base, options["retrieval_threshold"])
            method = method_of(model, base, threshold, options["retrieval_top_k"])
            return generate_with_lookups(model, partial(GenerationMixin.generate, model), method, options, kwargs)
        except BaseException:
            if options["streamer"] is not None:
                options["streamer"].end()  # or its reader, in another thread, would wait for ever
            raise

    def ask(
        self,
        questions: str | Sequence[str],
        knowledge_base: Any,
        retrieval_threshold: float | None = None,
        retrieval_top_k: int | None = None,
    ) -> Any:
        """Answer each question with one lookup, at `<FACT-q>` or through the text encoder, and no decoding.

        Returns a list of `{"question", "answer", "lookups"}`, or one for a single string. The answer is the hit's
        value, or None after a miss.
        """
        if isinstance(questions, str):
            return self.ask([questions], knowledge_base, retrieval_threshold, retrieval_top_k)[0]
        k = check_top_k(retrieval_top_k)
        model, base, threshold = prepare(self, knowledge_base, retrieval_threshold)
        questions = list(questions)
        if not questions:
            return []
        queries = question_queries(model, base.tokenizer, recipe_of(base), questions)
        found = best_facts(model, base, queries, questions, k or 1, are_questions=True)
        lookups = [lookup_record(best, threshold, listed=k is not None) for best in found]
        return [
            Record(question=question, answer=lookup.value, lookups=[Record(lookup, used=lookup.hit)])
            for question, lookup in zip(questions, lookups, strict=True)
        ]

    def lookup(
        self,
        input_ids: Tensor,
        knowledge_base: Any,
        attention_mask: Tensor | None = None,
        retrieval_threshold: float | None = None,
    ) -> list[Found]:
        """One lookup for each row, which must end in `<FACT>`, for a decoding loop of one's own.

        Returns, by row, the lookup and the ids to append: the value and `</FACT>`, or none after a miss. Where
        the model writes its queries, a row ends in their first token, and the ids begin with the rest of the query.
        """
        model, base, threshold = prepare(self, knowledge_base, retrieval_threshold)
        control, method = model.config.control_ids, method_of(model, base, threshold)
        if isinstance(method, FusedValues):
            raise CoLMLMError("A cross-attention model has nothing to splice. Call generate with knowledge_base.")
        rows = unpadded(input_ids, attention_mask, model.config.context_length + 1)
        if any(ids[-1] != control.fact for ids in rows):
            opening = base.tokenizer.convert_ids_to_tokens(control.fact)
            raise CoLMLMError(f"A lookup is made at {opening}. End each row with that token.")
        if isinstance(method, WrittenQuery):
            with torch.no_grad(), closing(model._engine(len(rows))) as engine:
                return method.write_and_retrieve(engine.next_logits, dict(enumerate(rows)))
        states = model._query_states([Passage.prompt(ids) for ids in rows])
        return method.retrieve(states, [visible_ids(ids, control) for ids in rows])
