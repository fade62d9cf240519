"""`generate` with and without lookups. Stock `generate` builds the processors and criteria in both cases."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode
from transformers.utils import logging

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation.engine import TorchEngine
from colmlm_hf.generation.logits_processor import FactLogitsProcessor
from colmlm_hf.generation.loop import DecodingLoop
from colmlm_hf.generation.methods.continuous import ContinuousQuery
from colmlm_hf.generation.options import Options
from colmlm_hf.generation.rows import Row

logger = logging.get_logger("transformers.colmlm")


def check_length(length: int, context_length: int, what: str = "prompt") -> None:
    if not length:
        raise CoLMLMError(f"A {what} is empty. Give at least one token.")
    if length >= context_length:
        raise CoLMLMError(
            f"A {what} of {length} tokens leaves no room in the model's context of {context_length}. Shorten it."
        )


def unpadded(input_ids: Tensor, mask: Tensor | None, context_length: int) -> list[list[int]]:
    if input_ids.ndim != 2 or (mask is not None and mask.shape != input_ids.shape):
        raise CoLMLMError("input_ids and attention_mask must both have the shape [batch, length].")
    rows = input_ids if mask is None else [ids[keep.bool()] for ids, keep in zip(input_ids, mask, strict=True)]
    for ids in rows:
        check_length(len(ids), context_length)
    return [ids.tolist() for ids in rows]


def left_padded(rows: Sequence[list[int]], pad: int, width: int = 0) -> dict[str, Tensor]:
    width = max(width, *map(len, rows))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(ids)) + ids for ids in rows]),
        "attention_mask": torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in rows]),
    }


def _prompt_mask(input_ids: Tensor, options: Options) -> Tensor | None:
    """Without a mask, padding is recognised as stock `generate` does it: only if it differs from EOS."""
    pad = options.token_ids("pad_token_id")
    if options["attention_mask"] is None and pad and pad[0] not in options.token_ids("eos_token_id"):
        return input_ids != pad[0]
    return options["attention_mask"]


def generate_without_lookups(model: Any, stock: Callable[..., Any], options: Options, kwargs: dict[str, Any]) -> Any:
    """The backbone's own decoding with the control tokens banned, unless the caller's own processor governs them."""
    processors = LogitsProcessorList(options["logits_processor"] or [])
    own = any(type(processor).__name__ == FactLogitsProcessor.__name__ for processor in processors)
    if not own or options["lookup"] == "off":
        processors.append(FactLogitsProcessor(model.config, lookups=False))
    kwargs = {**kwargs, "logits_processor": processors}

    prompt = options["input_ids"]
    if prompt is not None and all(options[name] is None for name in ("cache", "past_key_values", "position_ids")):
        mask = _prompt_mask(prompt, options)
        unpadded(prompt, mask, model.config.context_length)
        if mask is not None:
            padding_first = mask.int().argsort(dim=1, stable=True)
            kwargs.update(
                input_ids=prompt.gather(1, padding_first), attention_mask=mask.long().gather(1, padding_first)
            )

    output = stock(**kwargs)
    sequences = output if isinstance(output, Tensor) else output.sequences
    width = 0 if prompt is None else prompt.shape[1]
    if not isinstance(output, Tensor):
        eos = set(options.token_ids("eos_token_id"))
        output["sequences_with_facts"] = sequences.clone()
        output["lookups"] = [[] for _ in sequences]
        output["stop_reasons"] = ["eos" if eos & set(new) else "criteria" for new in sequences[:, width:].tolist()]
    if prompt is not None:
        sequences[:, :width] = prompt.repeat_interleave(len(sequences) // len(prompt), 0)
    return output


def generate_with_lookups(
    model: Any, stock: Callable[..., Any], method: ContinuousQuery, options: Options, kwargs: dict[str, Any]
) -> Any:
    config, prompt, streamer = model.config, options["input_ids"], options["streamer"]
    if prompt is None:
        raise CoLMLMError("Lookups need a prompt. Pass input_ids.")
    prompts = unpadded(prompt, _prompt_mask(prompt, options), config.context_length)
    copies = options["num_return_sequences"] or 1
    rows = [Row(ids, config.control_ids, config.context_length) for ids in prompts for _ in range(copies)]
    for row in rows:
        row.opens_with_lookup |= options["lookup"] == "force"
    prompt = prompt.repeat_interleave(copies, 0)
    eos = options.token_ids("eos_token_id")
    pad = [*options.token_ids("pad_token_id"), *eos, config.fact_end_token_id][0]

    guard = FactLogitsProcessor(config)
    criteria = StoppingCriteriaList(options["stopping_criteria"] or [])
    if options["stop_strings"]:  # stock `generate` does not hand a custom loop's tokenizer on
        tokenizer = method.tokenizer if options["tokenizer"] is None else options["tokenizer"]
        criteria.append(StopStringCriteria(tokenizer, options["stop_strings"]))
        kwargs = {**kwargs, "stop_strings": None}

    def decode(
        model: Any,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Any:
        mode = generation_config.get_generation_mode()
        if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            raise CoLMLMError(f'{mode.value} does not work with lookups. Decode greedily, sample, or set lookup="off".')
        if streamer is not None:
            streamer.put(prompt.cpu())
        engine = TorchEngine(model, len(rows), use_cache=generation_config.use_cache is not False)
        loop = DecodingLoop(rows, engine, method, guard, logits_processor, generation_config)
        sequences = torch.cat([prompt, loop.run(input_ids, stopping_criteria, pad, eos, streamer)], 1)
        if streamer is not None:
            streamer.end()
        if full := [index for index, row in enumerate(rows) if row.stop_reason == "context"]:
            logger.warning(
                f"Rows {full} stopped early: their text and retrieved values fill the context of "
                f"{config.context_length} tokens. Shorten the prompt, or generate less at a time."
            )
        if not generation_config.return_dict_in_generate:
            return sequences
        output = GenerateDecoderOnlyOutput(sequences=sequences, scores=loop.scores or None, logits=loop.logits or None)
        output["sequences_with_facts"] = left_padded([row.stream for row in rows], pad)["input_ids"].to(prompt.device)
        output["lookups"] = [row.citations(method.tokenizer) for row in rows]
        output["stop_reasons"] = [row.stop_reason for row in rows]
        return output

    # Processors see a token that is never sampled as the padding, so that penalising it changes nothing.
    visible = left_padded([row.prompt for row in rows[::copies]], config.question_token_id, prompt.shape[1])
    ours = {
        **{name: tensor.to(prompt.device) for name, tensor in visible.items()},
        "logits_processor": LogitsProcessorList([*(options["logits_processor"] or []), guard]),
        "stopping_criteria": criteria,
        "streamer": None,
        "custom_generate": decode,
    }
    return stock(**{**kwargs, **ours})
