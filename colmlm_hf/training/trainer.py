"""`Trainer` with the Co-LMLM loss."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from peft import PeftModel
from torch import Tensor

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.creating import check_model
from colmlm_hf.modeling.adapters import complete_adapter
from colmlm_hf.modeling.attention import grouped_attention
from colmlm_hf.modeling.contrastive import summed
from colmlm_hf.modeling.saving import Origin
from colmlm_hf.modeling.switching import switch_method
from colmlm_hf.training.arguments import CoLMLMTrainingArguments
from colmlm_hf.training.callbacks import RenewKeySpace, SaveOnSigterm, StepFigures
from colmlm_hf.training.checkpoints import continue_lineage, last_checkpoint, step_of
from colmlm_hf.training.collator import CoLMLMCollator
from colmlm_hf.training.compiling import compiled_layers
from colmlm_hf.training.corpora import Corpus, MappedCorpus, StreamedCorpus
from colmlm_hf.training.feed import Feed
from colmlm_hf.training.held_out import HeldOutFigures, held_out_batches
from colmlm_hf.training.mixture import Mixture
from colmlm_hf.training.objective import Step
from colmlm_hf.training.pieces import PieceEncoder
from colmlm_hf.training.provenance import RecordProvenance
from colmlm_hf.training.pushing import PushingTrainer
from colmlm_hf.training.resuming import ResumingTrainer


def _backbone_of(inner: Any) -> Origin:
    """The saved model that the adapter will be loaded on top of."""
    inner._backbone = inner._backbone or inner._origin  # kept, since saving the adapter moves the origin there
    if inner._backbone is None:
        raise CoLMLMError("An adapter needs a saved model under it. Call save_pretrained before adding the adapter.")
    return inner._backbone


def _packed(rows: Any, encode: PieceEncoder, args: CoLMLMTrainingArguments) -> Feed:
    corpus = (MappedCorpus if hasattr(rows, "__len__") else StreamedCorpus)([rows], encode)
    corpus.prepare()
    return Feed(Mixture([corpus]), args)


class CoLMLMTrainer(PushingTrainer, ResumingTrainer):
    """Trains on corpus rows with next-token loss plus InfoNCE between each fact's key and its question's query.

    It takes `Trainer`'s arguments; `processing_class` is the tokenizer, and the model may be wrapped by PEFT.
    For another `method`, the model and the tokenizer are given that one's tokens and layers, in place.
    Both losses are over the global batch. On SIGTERM, `train` saves a checkpoint and returns with `interrupted` set.
    """

    loss_is_scaled_for_ga = True

    def __init__(self, model: Any, args: CoLMLMTrainingArguments, data_collator: Any = None, **kwargs: Any) -> None:
        if not isinstance(args, CoLMLMTrainingArguments):
            raise CoLMLMError(f"CoLMLMTrainer takes CoLMLMTrainingArguments, not {type(args).__name__}.")
        inner, tokenizer = check_model(model), kwargs.get("processing_class")
        if tokenizer is None:
            raise CoLMLMError("CoLMLMTrainer needs the tokenizer. Pass it as processing_class.")
        for name in ("compute_loss_func", "compute_metrics"):
            if kwargs.get(name):
                raise CoLMLMError(f"CoLMLMTrainer does not support {name}. Leave it out.")
        if args.n_gpu > 1:
            raise CoLMLMError("Packed rows cannot be split by DataParallel. Start the run with `accelerate launch`.")
        if args.packing and data_collator:
            raise CoLMLMError("With packing, the trainer makes its own batches. Leave data_collator out.")
        self._backbone = _backbone_of(inner) if isinstance(model, PeftModel) else None
        if args.backbone_weight and not self._backbone:
            raise CoLMLMError("backbone_weight compares an adapter with its backbone. Train LoRA, or leave it at 0.")
        switch_method(inner, tokenizer, args, adapted=isinstance(model, PeftModel))
        self._config, self._encode = inner.config, PieceEncoder(tokenizer, inner.config, args)
        rows = kwargs.get("train_dataset")
        if args.packing and rows is not None and not isinstance(rows, Feed):
            rows = kwargs["train_dataset"] = _packed(rows, self._encode, args)
        self._feed = rows if isinstance(rows, Feed) else None
        data_collator = data_collator or CoLMLMCollator(tokenizer, inner.config, args)
        super().__init__(model=model, args=args, data_collator=data_collator, **kwargs)
        if self.is_fsdp_enabled and not (
            self.accelerator.is_fsdp2 and "FULL_STATE_DICT" in str(self.accelerator.state.fsdp_plugin.state_dict_type)
        ):
            raise CoLMLMError("Sharding needs FSDP2 with FULL_STATE_DICT, as in training/accelerate/fsdp2.yaml.")
        if self.is_fsdp_enabled and self._backbone:  # accelerate would shard a tied, adapted embedding twice
            raise CoLMLMError("An adapter cannot be trained under FSDP. Use training/accelerate/ddp.yaml.")
        self._figures, self._sigterm = StepFigures(), SaveOnSigterm()
        corpora = [name for one in self._feed.mixture.corpora for name in one.names] if self._feed is not None else []
        for callback in (RenewKeySpace(), RecordProvenance(inner, corpora), self._figures, self._sigterm):
            self.add_callback(callback)

    @property
    def interrupted(self) -> bool:
        return self._sigterm.stopped

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_checkpoint(Path(self.args.output_dir))
            if resume_from_checkpoint is None:
                raise CoLMLMError(f"{self.args.output_dir} has no complete checkpoint. Start the run anew.")
        checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        if checkpoint:
            continue_lineage(self._config, checkpoint, self.args.method)
        if self._feed is not None:
            step = (checkpoint and step_of(checkpoint)) or 0
            self._feed.restart(None if self.args.ignore_data_skip else checkpoint, step)
        try:
            with self._sigterm.listening(), compiled_layers(check_model(self.model), self.args):
                return super().train(checkpoint and str(checkpoint), *args, **kwargs)
        finally:
            if self._feed is not None:
                self._feed.close()

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        return {**super()._build_accelerator_args(**kwargs), "dynamo_plugin": TorchDynamoPlugin("no")}  # see `train`

    def get_train_dataloader(self) -> Any:
        return super().get_train_dataloader() if self._feed is None else self._feed

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return super().get_resumed_dataloader(dataloader, num_batches) if self._feed is None else self._feed

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        if self.state.global_step >= self.state.max_steps:  # resumed at its end, where Trainer would take one more step
            self.control.should_training_stop = True
            return [], None
        self._figures.began = time.perf_counter()
        if batches := [self._prepare_inputs(batch) for batch in islice(epoch_iterator, num_batches)]:
            self._figures.step = Step(batches, self.args, self._config)
        return batches, None  # the step counts its own targets, after sampling them

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        with grouped_attention(self._config):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        step = self._figures.step
        if step is None or step.finished:  # called from outside the training loop
            step = Step([inputs], self.args, self._config)
        with grouped_attention(self._config):
            loss = step.next_loss(model)
        return (loss, {"loss": loss}) if return_outputs else loss

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if (rows := self.eval_dataset if rows is None else rows) is None:
            raise CoLMLMError("There is nothing to evaluate on. Give an eval_dataset.")
        return held_out_batches(Corpus([rows], self._encode).documents(), self._encode, self.args)

    get_test_dataloader = get_eval_dataloader

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        self._held_out.add(model, self._prepare_inputs(inputs))
        return None, None, None

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._held_out = HeldOutFigures(self.args, self._config)
        with grouped_attention(self._config):
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        figures, pieces = self._held_out.total()
        del self._held_out
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in figures.items()})
        return output._replace(num_samples=pieces)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._figures.since_last_log())
            if self._feed is not None and self._feed.mixture.streamed:
                skipped = torch.tensor(self._feed.position["skipped"], device=self.args.device)
                logs["skipped_rows"] = int(summed(skipped))
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self._feed is not None and _internal_call and output_dir and not self.args.save_only_model:  # a checkpoint
            self._feed.save(folder)
        # Pushing waits until the folder is complete.
        super().save_model(str(folder), _internal_call=True)
        if self.args.should_save:
            (folder / "training_args.bin").unlink(missing_ok=True)  # a pickle, and not needed to resume
            if self._backbone:
                complete_adapter(self.model, self._backbone, folder)
            check_model(self.model)._remember_origin(folder)  # over a checkpoint of the same step, which may be rotated
        if self.args.push_to_hub and not _internal_call:
            self._publish(folder)
