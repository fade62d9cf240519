"""What each process of `test_ranks.py` runs: python rank_script.py PLAN.json"""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.fsdp import fully_shard
from training_helpers import run

from colmlm_hf import CoLMLMCollator, CoLMLMTrainingArguments
from colmlm_hf.modeling import losses
from colmlm_hf.modeling.attention import grouped_attention
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.training.objective import Step


def allow_fsdp_on_cpus():
    """accelerate turns FSDP on only for ranks with GPUs, so it is told that these have them while it decides."""
    decide = AcceleratorState.__init__

    def deciding(self, *args, **kwargs):
        if not AcceleratorState._shared_state and kwargs.get("_from_accelerator"):
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        decide(self, *args, **kwargs)

    AcceleratorState.__init__ = deciding
    prepare = Accelerator.prepare

    def preparing(self, *parts, **kwargs):
        prepared = prepare(self, *parts, **kwargs)
        if isinstance(parts[0], torch.nn.Module):
            assert all(hasattr(weight, "full_tensor") for weight in parts[0].parameters())
            assert all(hasattr(layer, "reshard") for layer in parts[0].get_decoder().layers)
        return prepared

    Accelerator.prepare = preparing


def sharded_step(start, rows_by_rank, out):
    """One plain step of a model that `fully_shard` has split, with no Trainer."""
    args = CoLMLMTrainingArguments("unused", use_cpu=True)
    model, tokenizer = load_model(start)
    for module in (*model.model.layers, model):
        fully_shard(module)
    collator = CoLMLMCollator(tokenizer, model.config, args)
    step = Step([collator(rows) for rows in rows_by_rank[args.process_index]], args, model.config)
    with grouped_attention(model.config):
        while not step.finished:
            step.next_loss(model.train()).backward()
    assert all(weight.to_local().numel() < weight.numel() for weight in model.parameters())
    stepped = {name: (weight - weight.grad).full_tensor().detach() for name, weight in model.named_parameters()}
    if args.process_index == 0:
        torch.save(stepped, out)


plan = json.loads(Path(sys.argv[1]).read_text())
losses.logit_rows = lambda device: 40  # so that some batches of a step take their logits in chunks, and some do not
PartialState(cpu=True, timeout=timedelta(seconds=40))  # so that ranks which wait for each other fail
if os.environ.get("ACCELERATE_USE_FSDP") == "true":
    allow_fsdp_on_cpus()
for settings in plan.get("runs", []):
    run(**settings)
    assert torch.distributed.get_world_size() == 2
    torch.distributed.barrier()
if "sharded" in plan:
    sharded_step(*plan["sharded"])
