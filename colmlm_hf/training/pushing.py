"""`Trainer`'s pushes, as the model's own: one commit with a card, and none of the run's pickles."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.hub.upload import PushOptions, Repo
from colmlm_hf.modeling.loading import load_model

logger = logging.getLogger(__name__)


class PushingTrainer(Trainer):
    def push_to_hub(self, commit_message: str | None = None, **options: Any) -> Any:
        """Save to `output_dir`, and publish the model as its own `push_to_hub` does, with an adapter merged in.

        The repository is `hub_model_id`, or is named after `output_dir`. Every rank calls this, and the first uploads.
        """
        self.save_model(_internal_call=True)
        return self._publish(Path(self.args.output_dir), commit_message=commit_message, **options)

    def _destination(self) -> tuple[str, dict[str, Any]]:
        args = self.args
        options = {"token": args.hub_token, "private": args.hub_private_repo, "revision": args.hub_revision}
        return args.hub_model_id or Path(args.output_dir).absolute().name, options

    def _publish(self, folder: Path, **options: Any) -> Any:
        if not self.is_world_process_zero():
            return None
        repo_id, settings = self._destination()
        with torch.random.fork_rng(devices=[]):  # loading draws numbers, which a resumed run would not have drawn
            return load_model(folder)[0].push_to_hub(repo_id, **settings | options)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """Finds out before training what would stop the push."""
        if self.is_world_process_zero():
            repo_id, settings = self._destination()
            self.hub_model_id = Repo("model", repo_id, PushOptions(**settings)).id
        self.push_in_progress = None

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.hub_strategy == "every_save":
            try:
                self._publish(Path(checkpoint_folder), commit_message=f"Step {self.state.global_step}")
            except CoLMLMError as error:
                logger.warning(f"{error} Training goes on.")
