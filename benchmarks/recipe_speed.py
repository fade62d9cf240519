"""Some optimizer steps of a recipe: tokens a second, model FLOPs utilisation, and memory against the dry run's guess.

python benchmarks/recipe_speed.py RECIPE --dataset CORPUS --max_steps N [--peak-tflops T] [--no-download] [FLAGS]

Other flags go to the recipe. It also runs under `accelerate launch`. The first third of the steps is not timed.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from measuring import hardware, peak_gb

from colmlm_hf import CoLMLMTrainer
from colmlm_hf.modeling.packing import IGNORED
from colmlm_hf.resources import find_preset
from colmlm_hf.training.pieces import PieceEncoder
from colmlm_hf.training.plan import estimate_memory
from colmlm_hf.training.pretrain import open_data, start_model
from colmlm_hf.training.settings import parse

SMOLLM2_VOCABULARY = 49_152 + 3


def without_download(architecture: str, folder: Path) -> str:
    """The same shape and head, with a token for each byte."""
    preset = json.loads(find_preset("modeling", architecture, ".json").read_bytes())
    preset = {"text_config": {**preset["text_config"], "vocab_size": SMOLLM2_VOCABULARY}}
    (folder / "architecture.json").write_text(json.dumps(preset), encoding="utf-8")
    return str(folder / "architecture.json")


def model_flops(model: Any, batch: dict[str, Any]) -> float:
    """Of one forward and one backward pass. What checkpointing and gradient caching repeat does not count."""
    shape, head = model.config.text_config, model.lm_head.weight.numel()
    layers = sum(weight.numel() for weight in model.model.layers.parameters())
    attention = 2 * shape.num_hidden_layers * shape.hidden_size * int((batch["position_ids"] + 1).sum())
    return 6 * (layers * batch["input_ids"].numel() + head * int((batch["labels"] != IGNORED).sum()) + attention)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peak-tflops", type=float, help="Of one device, in the recipe's precision: 989 for an H100.")
    parser.add_argument("--no-download", action="store_true", help="Use a byte tokenizer.")
    own, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        quiet = [
            "--logging_steps",
            "1",
            "--eval_strategy",
            "no",
            "--save_strategy",
            "no",
            "--output_dir",
            f"{folder}/run",
        ]
        run, args = parse([*flags, *quiet])
        if own.no_download:
            run.architecture = without_download(run.architecture or "", Path(folder))
        model, tokenizer = start_model(run, args)
        feed = open_data(run, args, PieceEncoder(tokenizer, model.config, args), sample=False)[0]
        batches = list(islice(feed, args.max_steps * args.gradient_accumulation_steps))
        sizes = [batch["input_ids"].numel() for batch in batches]
        flops_per_token = sum(model_flops(model, batch) for batch in batches) / sum(sizes)
        estimate = estimate_memory(model, args, sum(sizes) / len(sizes))
        trainer = CoLMLMTrainer(model, args, train_dataset=feed, processing_class=tokenizer)
        trainer.train()
    steps = [logs for logs in trainer.state.log_history if "loss" in logs]
    timed = steps[max(1, len(steps) // 3) :]
    speed = len(timed) / sum(1 / logs["tokens_per_second"] for logs in timed)
    results = {
        "hardware": hardware(),
        "parameters": model.num_parameters(),
        "losses": [round(logs["loss"], 3) for logs in steps],
        "tokens_per_second": round(speed),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2) if args.device.type == "cuda" else peak_gb(),
        "estimated_gb": round(estimate / 1e9, 2),
    }
    if own.peak_tflops:
        results["utilisation"] = round(speed * flops_per_token / (own.peak_tflops * 1e12 * args.world_size), 3)
    if trainer.is_world_process_zero():
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
