"""`Trainer` with the Co-LMLM loss."""

import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers import Trainer, TrainerCallback

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.creating import check_model
from colmlm_hf.modeling.adapters import complete_adapter
from colmlm_hf.modeling.losses import info_nce
from colmlm_hf.modeling.packing import IGNORED, attention_mask
from colmlm_hf.modeling.saving import Origin
from colmlm_hf.training.arguments import CoLMLMTrainingArguments
from colmlm_hf.training.collator import CoLMLMCollator


class _RenewKeySpace(TrainerCallback):
    """Every step changes the keys, so no two checkpoints share a key space."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        model.config.earlier_key_spaces = [*model.config.earlier_key_spaces, model.config.key_space]
        model.config.key_space = uuid.uuid4().hex

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        model.config.key_space = uuid.uuid4().hex

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end:  # the weights are no longer those of the last step
            model.config.key_space = uuid.uuid4().hex


def _backbone_of(inner: Any) -> Origin:
    """The saved model that the adapter will be loaded on top of."""
    inner._backbone = inner._backbone or inner._origin  # kept, since saving the adapter moves the origin there
    if inner._backbone is None:
        raise CoLMLMError("An adapter needs a saved model under it. Call save_pretrained before adding the adapter.")
    return inner._backbone


class CoLMLMTrainer(Trainer):
    """Trains on corpus rows with next-token loss plus InfoNCE between each fact's key and its question's query.

    It takes `Trainer`'s arguments; `processing_class` is the tokenizer, and the model may be wrapped by PEFT.
    Next-token loss is the mean over the global batch. The negatives of a pair are the other pairs of its forward pass.
    """

    loss_is_scaled_for_ga = True

    def __init__(self, model: Any, args: CoLMLMTrainingArguments, data_collator: Any = None, **kwargs: Any) -> None:
        if not isinstance(args, CoLMLMTrainingArguments):
            raise CoLMLMError(f"CoLMLMTrainer takes CoLMLMTrainingArguments, not {type(args).__name__}.")
        inner = check_model(model)
        if kwargs.get("processing_class") is None:
            raise CoLMLMError("CoLMLMTrainer needs the tokenizer. Pass it as processing_class.")
        for name in ("compute_loss_func", "compute_metrics"):
            if kwargs.get(name):
                raise CoLMLMError(f"CoLMLMTrainer does not support {name}. Leave it out.")
        if args.n_gpu > 1:
            raise CoLMLMError("Packed rows cannot be split by DataParallel. Start the run with `accelerate launch`.")
        self._backbone = _backbone_of(inner) if isinstance(model, PeftModel) else None
        data_collator = data_collator or CoLMLMCollator(kwargs["processing_class"], model.config, args)
        super().__init__(model=model, args=args, data_collator=data_collator, **kwargs)
        self.add_callback(_RenewKeySpace())
        self._terms: dict[str, list[Tensor]] = defaultdict(list)

    def compute_loss(
        self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        targets = pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED)
        scored = targets != IGNORED
        outputs = model(
            input_ids=inputs["input_ids"],
            position_ids=inputs["position_ids"],
            attention_mask=attention_mask(inputs["reach"], self.model.dtype),
            logits_to_keep=scored,
            use_cache=False,
        )
        token_sum = cross_entropy(outputs.logits.float(), targets[scored], reduction="sum")
        states = outputs.last_hidden_state.flatten(0, 1)
        queries = states[inputs["queries"]]
        terms = {"token_loss": token_sum / scored.sum().clamp_min(1)}
        terms["contrastive_loss"] = info_nce(states[inputs["keys"]], queries, self.args.contrastive_temperature)
        contrastive = self.args.contrastive_weight * terms["contrastive_loss"]
        if self.args.late_key_weight:
            terms["late_key_loss"] = info_nce(states[inputs["late_keys"]], queries, self.args.contrastive_temperature)
            contrastive = contrastive + self.args.late_key_weight * terms["late_key_loss"]

        if model.training:
            # Gradients are summed over accumulation steps and averaged over ranks.
            ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            loss = token_sum * ranks / num_items_in_batch.clamp_min(1)
            loss = loss + contrastive / self.current_gradient_accumulation_steps
            for name, term in terms.items():
                self._terms[name].append(term.detach())
        else:
            loss = terms["token_loss"] + contrastive
        return (loss, {"loss": loss}) if return_outputs else loss

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        return super().prediction_step(model, inputs, prediction_loss_only=True)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update({name: torch.stack(values).mean().item() for name, values in self._terms.items()})
            self._terms.clear()
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        # Pushing waits until the folder is complete.
        super().save_model(str(folder), _internal_call=True)
        if self.args.should_save:
            (folder / "training_args.bin").unlink(missing_ok=True)  # a pickle, and not needed to resume
            if self._backbone:
                complete_adapter(self.model, self._backbone, folder)
            check_model(self.model)._remember_origin(folder)  # over a checkpoint of the same step, which may be rotated
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
