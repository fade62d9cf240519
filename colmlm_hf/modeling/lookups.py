"""The model's methods that use a knowledge base."""

from collections.abc import Sequence
from functools import partial
from typing import Any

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
from colmlm_hf.generation.methods.continuous import ContinuousQuery
from colmlm_hf.generation.options import Options, check_threshold
from colmlm_hf.generation.prompts import unpadded
from colmlm_hf.knowledge.reader import KnowledgeBaseReader, as_base
from colmlm_hf.knowledge.records import Record, lookup_record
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


def method_of(model: Any, base: KnowledgeBaseReader, threshold: float) -> ContinuousQuery:
    def search(states: Tensor, contexts: Sequence[str]) -> list[list[Record]]:
        queries = make_queries(model, base.tokenizer, recipe_of(base), states, contexts)
        return best_facts(model, base, queries, contexts, k=1, are_questions=False)

    return ContinuousQuery(model.config, base.tokenizer, search, threshold)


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

        Returns:
            The prompt as given, followed by visible text with no blocks. `return_dict_in_generate=True` adds, by row,
            `lookups`, `stop_reasons` ("eos", "context" or "criteria") and the left-padded `sequences_with_facts`.
        """
        kwargs.update(zip(_POSITIONAL[: len(args)], args, strict=True))
        if inputs is not None:
            kwargs["input_ids"] = inputs
        options = Options(self, kwargs)
        threshold = kwargs.pop("retrieval_threshold", None)
        kwargs.pop("lookup", None)
        try:
            if options.lookup_mode(has_base=knowledge_base is not None) == "off":
                if threshold is not None:
                    logger.warning("retrieval_threshold has no effect, because lookups are off.")
                if knowledge_base is not None and options["stop_strings"] and options["tokenizer"] is None:
                    kwargs["tokenizer"] = as_base(knowledge_base).tokenizer
                return self._generate_plain(options, kwargs)
            options.refuse_unsupported()
            model, base, threshold = prepare(self, knowledge_base, options["retrieval_threshold"])
            stock = partial(GenerationMixin.generate, model)
            return generate_with_lookups(model, stock, method_of(model, base, threshold), options, kwargs)
        except BaseException:
            if options["streamer"] is not None:
                options["streamer"].end()  # or its reader, in another thread, would wait for ever
            raise

    def ask(self, questions: str | Sequence[str], knowledge_base: Any, retrieval_threshold: float | None = None) -> Any:
        """Answer each question with one lookup, at `<FACT-q>`, and no decoding.

        Returns a list of `{"question", "answer", "lookups"}`, or one for a single string. The answer is the hit's
        value, or None after a miss.
        """
        if isinstance(questions, str):
            return self.ask([questions], knowledge_base, retrieval_threshold)[0]
        model, base, threshold = prepare(self, knowledge_base, retrieval_threshold)
        questions = list(questions)
        if not questions:
            return []
        queries = question_queries(model, base.tokenizer, recipe_of(base), questions)
        found = best_facts(model, base, queries, questions, k=1, are_questions=True)
        lookups = [lookup_record(best, threshold) for best in found]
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
    ) -> list[tuple[Record, list[int]]]:
        """One lookup for each row, which must end in `<FACT>`, for a decoding loop of one's own.

        Returns, by row, the lookup and the ids to append: the value and `</FACT>`, or none after a miss.
        """
        model, base, threshold = prepare(self, knowledge_base, retrieval_threshold)
        control = model.config.control_ids
        rows = unpadded(input_ids, attention_mask, model.config.context_length + 1)
        if any(ids[-1] != control.fact for ids in rows):
            raise CoLMLMError("A lookup is made at <FACT>. End each row with that token.")
        states = model._query_states([Passage.prompt(ids) for ids in rows])
        return method_of(model, base, threshold).retrieve(states, [visible_ids(ids, control) for ids in rows])
