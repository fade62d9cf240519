"""`generate` with and without lookups. Stock `generate` builds the processors and criteria in both cases."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode
from transformers.utils import logging

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.generation.logits_processor import FactLogitsProcessor
from colmlm_hf.generation.loop import DecodingLoop
from colmlm_hf.generation.methods.base import Method
from colmlm_hf.generation.options import Options
from colmlm_hf.generation.prompts import left_padded, unpadded
from colmlm_hf.generation.rows import Row

logger = logging.get_logger("transformers.colmlm")


def _prompt_mask(input_ids: Tensor, options: Options, config: Any) -> Tensor:
    """Without a mask, padding is what stock `generate` takes for it, and that of `sequences_with_facts`."""
    if options["attention_mask"] is not None:
        return options["attention_mask"]
    mask = (input_ids != config.question_token_id).cumsum(-1) > 0
    pad = options.token_ids("pad_token_id")
    return mask & (input_ids != pad[0]) if pad and pad[0] not in options.token_ids("eos_token_id") else mask


def _pad_id(options: Options, config: Any) -> int:
    return [*options.token_ids("pad_token_id"), *options.token_ids("eos_token_id"), config.question_token_id][0]


def _add_rows(output: Any, rows: list[Row], method: Method | None) -> Any:
    streams = left_padded([row.stream for row in rows], rows[0].control.question)["input_ids"]
    output["sequences_with_facts"] = streams.to(output.sequences.device)
    output["lookups"] = [method.citations(row) if method else [] for row in rows]
    output["stop_reasons"] = [row.stop_reason for row in rows]
    return output


def _report_full(rows: list[Row]) -> None:
    if full := [index for index, row in enumerate(rows) if row.stop_reason == "context"]:
        logger.warning(
            f"Rows {full} stopped early: they fill the model's context of {rows[0].context_length} tokens, "
            "retrieved values included. Shorten the prompt, or generate less at a time."
        )


def caller_looks_up(options: Options) -> bool:
    """Whether the caller's own processor governs the control tokens."""
    names = (type(processor).__name__ for processor in options["logits_processor"] or [])
    return FactLogitsProcessor.__name__ in names and options["lookup"] != "off"


def generate_without_lookups(model: Any, stock: Callable[..., Any], options: Options, kwargs: dict[str, Any]) -> Any:
    """The backbone's own decoding with the control tokens banned, unless the caller looks up."""
    config, prompt = model.config, options["input_ids"]
    processors = LogitsProcessorList(options["logits_processor"] or [])
    if not caller_looks_up(options):
        processors.append(FactLogitsProcessor(config, lookups=False))
    kwargs = {**kwargs, "logits_processor": processors}
    if prompt is None or any(options[name] is not None for name in ("cache", "past_key_values", "position_ids")):
        return stock(**kwargs)  # the caller has laid the input out

    mask = _prompt_mask(prompt, options, config).long()
    prompts, width = unpadded(prompt, mask, config.context_length), prompt.shape[1]
    padding_first = mask.argsort(dim=1, stable=True)
    room = config.context_length - mask.sum(1)

    def context_is_full(input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return (input_ids.shape[1] - width >= room).repeat_interleave(len(input_ids) // len(room)).to(input_ids.device)

    kwargs["stopping_criteria"] = StoppingCriteriaList([*(options["stopping_criteria"] or []), context_is_full])
    kwargs.update(input_ids=prompt.gather(1, padding_first), attention_mask=mask.gather(1, padding_first))
    if options["return_dict_in_generate"] and options["streamer"] is None:
        kwargs["pad_token_id"] = config.question_token_id  # until the rows are read, to tell padding from EOS
    output = stock(**kwargs)

    sequences = output if isinstance(output, Tensor) else output.sequences
    copies, eos = len(sequences) // len(prompt), options.token_ids("eos_token_id")
    rows = [Row(ids, config.control_ids, config.context_length) for ids in prompts for _ in range(copies)]
    for row, new in zip(rows, sequences[:, width:].tolist(), strict=True):
        for token in new:
            if row.stop_reason is None and token != config.question_token_id:
                row.append(token, eos, stopped=token in eos)
        row.stop_reason = row.stop_reason or "criteria"
    _report_full(rows)
    sequences[sequences == config.question_token_id] = _pad_id(options, config)
    sequences[:, :width] = prompt.repeat_interleave(copies, 0)
    return output if isinstance(output, Tensor) else _add_rows(output, rows, method=None)


def generate_with_lookups(
    model: Any, stock: Callable[..., Any], method: Method, options: Options, kwargs: dict[str, Any]
) -> Any:
    config, prompt, streamer = model.config, options["input_ids"], options["streamer"]
    if prompt is None:
        raise CoLMLMError("Lookups need a prompt. Pass input_ids.")
    prompts = unpadded(prompt, _prompt_mask(prompt, options, config), config.context_length)
    copies = options["num_return_sequences"] or 1
    rows = [Row(ids, config.control_ids, config.context_length) for ids in prompts for _ in range(copies)]
    for row in rows:
        row.opens_with_lookup |= options["lookup"] == "force"
    prompt = prompt.repeat_interleave(copies, 0)
    eos, pad = options.token_ids("eos_token_id"), _pad_id(options, config)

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
            if hasattr(streamer, "_watch"):  # the page's, which shows the lookups as they happen
                streamer._watch(rows)
        compiling = None if options["disable_compile"] else options["compile_config"]
        with closing(model._engine(len(rows), compiling)) as engine:
            loop = DecodingLoop(rows, engine, method, guard, logits_processor, generation_config)
            sequences = torch.cat([prompt, loop.run(input_ids, stopping_criteria, pad, eos, streamer)], 1)
        if streamer is not None:
            streamer.end()
        _report_full(rows)
        if not generation_config.return_dict_in_generate:
            return sequences
        output = GenerateDecoderOnlyOutput(sequences=sequences, scores=loop.scores or None, logits=loop.logits or None)
        return _add_rows(output, rows, method)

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
