"""What `CoLMLMTrainer` does around each step."""

import math
import signal
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils import get_total_norm
from transformers import TrainerCallback

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.modeling.contrastive import summed
from colmlm_hf.training.objective import Step


class RenewKeySpace(TrainerCallback):
    """Every step changes the keys, so no two checkpoints share a key space."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self._lineage = [*model.config.earlier_key_spaces, model.config.key_space]

    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        model.config.earlier_key_spaces = self._lineage
        model.config.key_space = uuid.uuid4().hex

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end:  # the weights are no longer those of the last step
            model.config.key_space = uuid.uuid4().hex


class StepFigures(TrainerCallback):
    """Adds up the steps' figures between logs, and stops the run before a step that would spoil the weights."""

    def __init__(self) -> None:
        self.step: Step | None = None
        self.began = 0.0  # when the step's data was asked for, so that evaluating and saving are not timed
        self._sums: dict[str, float] = defaultdict(float)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        assert self.step is not None
        figures = self.step.figures()
        checked = {name: value for name, value in figures.items() if name.endswith("_loss")}
        if not args.fp16:  # whose scaler tries for overflows, and skips those steps
            norm: Any = get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
            checked["gradient_norm"] = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        for name, value in checked.items():
            if not math.isfinite(value):
                model.zero_grad()
                raise CoLMLMError(
                    f"The {name.replace('_', ' ')} is {value} at step {state.global_step + 1}, so training stops "
                    "before taking it. The checkpoints are untouched. Resume from one with a lower "
                    "--learning_rate, or with other data (--data_seed N --ignore_data_skip)."
                )
        for name, value in {**figures, "steps": 1}.items():
            self._sums[name] += value

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._sums["seconds"] += time.perf_counter() - self.began
        self.step = None

    def since_last_log(self) -> dict[str, float]:
        sums, self._sums = self._sums, defaultdict(float)
        logs = {name: value / sums["steps"] for name, value in sums.items() if name.endswith("_loss")}
        if sums["pairs"]:
            logs |= {"retrieval_accuracy": sums["right"] / sums["pairs"], "pairs": sums["pairs"] / sums["steps"]}
        return {**logs, "tokens_per_second": sums["tokens"] / sums["seconds"]}


class SaveOnSigterm(TrainerCallback):
    """Finishes the step, saves and stops. Unlike with `enable_jit_checkpoint`, the ranks agree on the step."""

    def __init__(self) -> None:
        self.stopped = self._signalled = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.stopped = self._signalled = False
        if threading.current_thread() is not threading.main_thread():  # the only one that gets signals
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if summed(torch.tensor(int(self._signalled), device=args.device)):
            self.stopped = control.should_save = control.should_training_stop = True
            control.should_evaluate = False
