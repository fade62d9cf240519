"""What a run is about to do, in figures."""

import math
from collections.abc import Iterator
from typing import Any

from colmlm_hf.modeling.losses import logit_rows
from colmlm_hf.training.corpora import Size
from colmlm_hf.training.feed import Feed


def _per_row(feed: Feed) -> Size:
    """Means, from the first round's filling and each corpus's own density of facts."""
    rows = feed.first_round
    sums = [0.0] * len(Size._fields)
    for draw in (draw for row in rows for draw in row):
        size = feed.mixture.corpora[draw.corpus].size
        sums = [total + part * draw.length / size.tokens for total, part in zip(sums, size, strict=True)]
    return Size._make(total / len(rows) for total in sums)


def estimate_memory(model: Any, args: Any, tokens: float) -> float:
    """Bytes on one device, without sharding, for batches of `tokens` under AdamW. The activations are a Llama's."""
    shape = model.config.text_config
    width, layers, half = shape.hidden_size, shape.num_hidden_layers, args.bf16 or args.fp16
    size = 2 if half else 4
    weights = sum(weight.numel() * (16 if weight.requires_grad else 4) for weight in model.parameters())
    casts = 2 * sum(weight.numel() for weight in model.parameters()) if half else 0
    keys = 2 * width * shape.num_key_value_heads / shape.num_attention_heads
    # Each norm keeps two fp32 copies. Then come the inputs of the linear layers, attention's groups, and the MLP.
    layer = 16 * width + size * ((6 if half else 3) * width + 1.2 * (2 * width + keys) + 4 * shape.intermediate_size)
    kept = 4 * width * layers + 2 * layer if args.activation_checkpointing else layer * layers
    logits = 4 * shape.vocab_size * (min(tokens, logit_rows(args.device)) + width)
    return weights + casts + tokens * kept + logits


def _counts(size: Size) -> str:
    return f"{size.tokens:,.0f} tokens and {size.pairs:,.0f} pairs, plus {size.question_tokens:,.0f} question tokens"


def _steps(feed: Feed) -> int:
    args = feed.args
    if args.max_steps > 0:
        return args.max_steps
    return math.ceil(args.num_train_epochs * len(feed) / args.gradient_accumulation_steps)


def doubts(feed: Feed) -> Iterator[str]:
    """What is allowed, but probably not meant."""
    args, mixture, steps = feed.args, feed.mixture, _steps(feed)
    if mixture.row_length < args.max_length:
        yield f"max_length is {args.max_length:,}, and the model's context keeps rows to {mixture.row_length:,} tokens."
    if not mixture.streamed and feed.rows_per_epoch < args.rows_per_step:
        yield "A step is larger than the corpus, so its documents repeat within it. Lower the batch size."
    if args.get_warmup_steps(steps) + (args.lr_scheduler_kwargs or {}).get("num_decay_steps", 0) > steps:
        yield f"The warm-up and the cooldown are longer than the run's {steps:,} steps. Shorten them."


def describe(feed: Feed, model: Any, held_out: int) -> str:
    args, mixture, row, steps = feed.args, feed.mixture, _per_row(feed), _steps(feed)
    step = Size._make(args.rows_per_step * part for part in row)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    memory = estimate_memory(model, args, args.per_device_train_batch_size * (row.tokens + row.question_tokens))
    lines = [("model", f"{args.method}, {model.num_parameters():,} parameters, {trained:,} of them trained")]
    for corpus in mixture.corpora:
        extent = "streamed; its first documents have " * mixture.streamed
        lines.append(("corpus", f"{corpus.name}: {extent}{_counts(corpus.size)}"))
    total = f"{steps:,}, reading about {steps * step.tokens:,.0f} tokens"
    if not mixture.streamed:
        total += f", {steps * step.tokens / sum(corpus.size.tokens for corpus in mixture.corpora):,.2f} times the data"
    split = f"{args.per_device_train_batch_size} at a time x {args.gradient_accumulation_steps} accumulated"
    filled = f"{row.tokens / mixture.row_length:.1%} full" if mixture.packing else "one document each"
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    lines += [
        ("held out", f"{held_out:,} documents"),
        ("rows", f"{mixture.row_length:,} tokens, {filled}"),
        ("batch", f"{args.rows_per_step:,} rows: {split} x {args.world_size} processes"),
        ("a step", f"about {_counts(step)}"),
        ("steps", total),
        ("memory", f"about {memory / 1e9:.1f} GB for each process, in {precision} and unsharded"),
    ]
    return "\n".join(f"{name:<9}{text}" for name, text in lines)
