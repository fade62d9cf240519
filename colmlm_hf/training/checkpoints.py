"""A run's folder: which checkpoint to resume from, and what may be written over."""

import json
import time
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.saving import ADAPTER_SETTINGS, is_adapter

LAST = "last"


def step_of(checkpoint: Path) -> int | None:
    """None unless it is complete: the trainer's state is written last."""
    try:
        return int(json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"])
    except (OSError, ValueError, KeyError):
        return None


def last_checkpoint(output: Path) -> Path | None:
    steps = {folder: step for folder in output.glob("checkpoint-*") if (step := step_of(folder)) is not None}
    return max(steps, key=steps.__getitem__, default=None)


def set_aside_later(output: Path, step: int) -> Path | None:
    """Move the checkpoints after `step` out of the way, or `last` would one day pick an abandoned one."""
    aside = output / time.strftime("superseded-%Y%m%d-%H%M%S")
    for folder in output.glob("checkpoint-*"):
        if (step_of(folder) or 0) > step:
            aside.mkdir(exist_ok=True)
            folder.rename(aside / folder.name)
    return aside if aside.exists() else None


def check_output(args: Any) -> None:
    """Settles `resume_from_checkpoint`. Only a run's own checkpoint opens a folder that already holds something."""
    output, named = Path(args.output_dir), args.resume_from_checkpoint
    named = LAST if named in ("true", "True") else named
    if output.is_file():
        raise CoLMLMError(f"{output} is a file. Give a folder as --output_dir.")
    last, contents = last_checkpoint(output), [path.name for path in output.glob("*")]
    checkpoint = last if named == LAST else named and Path(named)
    args.resume_from_checkpoint = str(checkpoint) if checkpoint else None
    if checkpoint and step_of(checkpoint) is None:
        raise CoLMLMError(f"There is no complete checkpoint at {checkpoint}. Give a checkpoint-N folder, or {LAST}.")
    if checkpoint and not any(checkpoint.glob("optimizer*")):
        raise CoLMLMError(f"{checkpoint} has no optimizer state. Start a new run from it with --model_name_or_path.")
    if checkpoint and checkpoint.resolve().parent == output.resolve():
        return
    if any(named != LAST or not (name == "runs" or name.startswith("checkpoint-")) for name in contents):
        remedy = f", or --resume_from_checkpoint {LAST}" if last else ""
        raise CoLMLMError(f"{output} is not empty. Give another --output_dir{remedy}.")


def continue_lineage(config: Any, checkpoint: Path, method: str) -> None:
    """The resumed model descends from the checkpoint, which `Trainer` restores the weights of and not the config."""
    try:
        saved = json.loads((checkpoint / (ADAPTER_SETTINGS if is_adapter(checkpoint) else "config.json")).read_bytes())
        config.key_space, config.earlier_key_spaces = saved["key_space"], saved["earlier_key_spaces"]
        config.provenance = saved.get("provenance")
    except (OSError, ValueError, KeyError):
        raise CoLMLMError(f"{checkpoint} is not a checkpoint of a Co-LMLM. Give a checkpoint-N folder.") from None
    if saved["method"] != method:
        raise CoLMLMError(f"{checkpoint} was trained with --method {saved['method']}. Give that again.")
