"""What `Trainer` lacks for resuming: short errors, settings that may change, and checkpoints that are whole."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer

from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.training.checkpoints import set_aside_later

logger = logging.getLogger(__name__)

_OPTIMIZER_SETTINGS = ("initial_lr", "betas", "eps", "weight_decay")


@contextmanager
def _explained(checkpoint: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pickles, safetensors and the optimizer each raise their own kinds
        raise CoLMLMError(
            f"Cannot resume from {checkpoint}: {first_line(error)[:200]}. "
            "Give the model, adapter and engine of that run, or an earlier checkpoint if this one is damaged."
        ) from error


class ResumingTrainer(Trainer):
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with _explained(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The saved state has the old run's settings in it, which would silently win over this one's."""
        groups = self.optimizer.param_groups
        settings = [{name: group[name] for name in _OPTIMIZER_SETTINGS if name in group} for group in groups]
        with _explained(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
        for group, own in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(own)
        if isinstance(schedule := self.lr_scheduler, LambdaLR):
            schedule.base_lrs = [own["initial_lr"] for own in settings]
            for group, shape in zip(self.optimizer.param_groups, schedule.lr_lambdas, strict=True):
                group["lr"] = group["initial_lr"] * shape(schedule.last_epoch)
            schedule._last_lr = [group["lr"] for group in self.optimizer.param_groups]
        self.state.compute_steps(self.args, self.state.max_steps)

        output = Path(self.args.output_dir)
        own_checkpoint = checkpoint and Path(checkpoint).resolve().parent == output.resolve()
        if own_checkpoint and self.args.should_save and (aside := set_aside_later(output, self.state.global_step)):
            logger.warning(f"Moved the checkpoints after {checkpoint} to {aside}. This run replaces any final model.")

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # next, the first rank marks the checkpoint complete and rotates the old
