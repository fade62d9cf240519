"""What a recipe can set."""

from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

from colmlm_hf.errors import CoLMLMError

METHODS = ("colmlm", "standard", "asker", "relational", "cross-attention")
CONTRASTIVE = ("colmlm", "cross-attention")
_WITH_ENCODER = ("asker", "relational", "cross-attention")
# Settings that are None unless they are given, and the methods that take them.
METHODS_OF = {
    **dict.fromkeys(("text_encoder", "text_encoder_dimension", "text_encoder_task"), _WITH_ENCODER),
    "key_dimension": CONTRASTIVE,
    "attended_facts": ("cross-attention",),
}
_UNSUPPORTED = (
    "auto_find_batch_size",
    "deepspeed",
    "enable_jit_checkpoint",
    "label_smoothing_factor",
    "parallelism_config",
    "remove_unused_columns",
    "use_liger_kernel",
)


def option(default: Any, description: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": description, **metadata})


def check_at_least(settings: Any, **least: float) -> None:
    for name, bound in least.items():
        if (value := getattr(settings, name)) is not None and not value >= bound:
            raise CoLMLMError(f"{name} is {value}. Give {bound} or more.")


@dataclass
class CoLMLMTrainingArguments(TrainingArguments):
    """`TrainingArguments` plus the settings of the Co-LMLM loss, whose defaults are the paper's, and of the batch."""

    method: str = option("colmlm", "Co-LMLM, or a system to compare it with. See docs/methods.md.", choices=METHODS)
    text_encoder: str | None = option(None, "A sentence-transformers model; by default all-MiniLM-L6-v2.")
    text_encoder_dimension: int | None = option(None, "Truncate its embeddings to this size.")
    text_encoder_task: str | None = option(None, "For an encoder that has an adapter for each task.")
    key_dimension: int | None = option(None, "Learn a projection of keys and queries to this size.")
    attended_facts: int | None = option(None, "How many facts cross-attention retrieves at each step; 5 by default.")
    contrastive_weight: float = option(0.25, "Weight of InfoNCE between facts' keys and their questions.")
    contrastive_temperature: float = option(0.07, "Divides the cosines in InfoNCE.")
    gradient_caching: bool = option(True, "Take negatives from all accumulation steps, for a second forward pass.")
    mask_same_questions: bool = option(False, "Two pairs with the same question are not each other's negatives.")
    late_key_weight: float = option(0.0, "Weight of InfoNCE between late keys and the same questions.")
    backbone_weight: float = option(0.0, "For an adapter: weight of its divergence from the backbone on plain text.")
    language_share: float = option(
        1.0, "For keys without blocks: the share of documents with questions that the next-token loss reads too."
    )
    max_length: int = option(4096, "The tokens in a row, blocks included. Longer documents are cut.")
    max_question_length: int = option(128, "Longer questions are truncated.")
    packing: bool = option(False, "Fill each row with documents. Otherwise a row is one document.")
    global_batch_size: int | None = option(
        None, "Rows in a step on all devices. It sets the accumulation, and may lower per_device_train_batch_size."
    )
    paraphrase_probability: float = option(1.0, "The share of blocks that hold the fact's `answer` and not its span.")
    token_loss_fraction: float = option(
        1.0, "The share of ordinary tokens that the next-token loss samples. Every <FACT> is always a target."
    )
    ddp_find_unused_parameters: bool = option(False, "Not needed: every weight is used in every pass.")
    remove_unused_columns: bool = option(False, "Must stay off: the collator reads whole corpus rows.")

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise CoLMLMError(f"There is no method {self.method!r}. Choose one of: {', '.join(METHODS)}.")
        for name, methods in METHODS_OF.items():
            if getattr(self, name) is not None and self.method not in methods:
                raise CoLMLMError(f"{name} has no effect with the method {self.method}. Leave it out.")
        if self.method != "colmlm" and (self.late_key_weight or self.language_share < 1):
            raise CoLMLMError(f"The method {self.method} has no late keys and no language_share. Leave them out.")
        for name in ("language_share", "paraphrase_probability", "token_loss_fraction"):
            if not 0 <= getattr(self, name) <= 1:
                raise CoLMLMError(f"{name} is {getattr(self, name)}. Give a number from 0 to 1.")
        if not self.contrastive_temperature > 0:
            raise CoLMLMError(f"contrastive_temperature is {self.contrastive_temperature}. Give a positive number.")
        check_at_least(self, contrastive_weight=0, late_key_weight=0, max_length=8, max_question_length=2)
        check_at_least(self, backbone_weight=0, text_encoder_dimension=1, key_dimension=1, attended_facts=1)
        check_at_least(self, global_batch_size=1, per_device_train_batch_size=1, per_device_eval_batch_size=1)
        check_at_least(self, gradient_accumulation_steps=1, seed=0, data_seed=0, dataloader_num_workers=0)
        if self.seed >= 2**32 or self.max_steps == 0:
            raise CoLMLMError("Give a seed under 2**32, and max_steps of 1 or more.")
        for name in _UNSUPPORTED:
            if getattr(self, name):
                instead = " It always saves on SIGTERM." * (name == "enable_jit_checkpoint")
                raise CoLMLMError(f"CoLMLMTrainer does not support {name}.{instead} Turn it off.")
        if not self.average_tokens_across_devices:
            raise CoLMLMError("The loss is always a mean over the global batch. Turn average_tokens_across_devices on.")
        if self.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise CoLMLMError("That hub_strategy would publish the optimizer's pickles. Choose every_save or end.")
        self.label_names = ["labels"]
        super().__post_init__()
        # For a streamed corpus accelerate would by default cut every tensor of a batch to its number of rows.
        if self.accelerator_config.dispatch_batches or self.accelerator_config.split_batches:
            raise CoLMLMError("Packed batches cannot be split among processes. Turn dispatch_ and split_batches off.")
        self.accelerator_config.dispatch_batches = False
        if self.global_batch_size:
            self._divide(self.global_batch_size)

    def _divide(self, rows: int) -> None:
        own, left = divmod(rows, self.world_size)
        if left:
            raise CoLMLMError(f"global_batch_size is {rows}. Give a multiple of the {self.world_size} processes.")
        self.per_device_train_batch_size: int = max(
            size for size in range(1, self.per_device_train_batch_size + 1) if own % size == 0
        )
        steps = own // self.per_device_train_batch_size
        if self.gradient_accumulation_steps not in (1, steps):
            raise CoLMLMError(f"global_batch_size needs {steps} gradient_accumulation_steps. Give only one of the two.")
        self.gradient_accumulation_steps: int = steps

    @property
    def rows_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    @property
    def cooldown_step(self) -> int:
        """The steps before the schedule's decay."""
        return max(0, self.max_steps - (self.lr_scheduler_kwargs or {}).get("num_decay_steps", 0))


@dataclass
class RunArguments:
    """The corpus and the model of a run of `training/pretrain.py`."""

    dataset: list[str] | None = option(None, "Annotated corpora: files, folders, Hub ids, or invented:PEOPLE.")
    dataset_weights: list[float] | None = option(None, "Each one's share of the tokens. Without, they are one corpus.")
    cooldown_weights: list[float] | None = option(None, "Their shares during the schedule's num_decay_steps.")
    dataset_split: str = option("train", "The split of a Hub data set.")
    dataset_subset: str | None = option(None, "Its subset.")
    streaming: bool = option(False, "Tokenize while training, and skip bad rows. Otherwise tokens are cached first.")
    cache_dir: str | None = option(None, "Where tokens are cached; by default COLMLM_HOME's folder `tokens`.")
    preprocessing_workers: int | None = option(None, "Processes that tokenize shards; by default one for each core.")
    held_out_documents: int = option(0, "Subjects of the first corpus to evaluate on, and not to train on.")
    eval_dataset: str | None = option(None, "A corpus to evaluate on, in place of those.")
    model_name_or_path: str | None = option(None, "A plain causal LM to convert, or a Co-LMLM to train further.")
    model_revision: str | None = option(None, "Its commit on the Hub.")
    architecture: str | None = option(None, "A preset in modeling/ or a file like one, to start from random weights.")
    lora_r: int = option(0, "The rank of a LoRA adapter to train; 0 trains all weights.")
    lora_alpha: int = option(32, "LoRA's scale.")
    lora_target_modules: list[str] | None = option(None, "The layers to adapt; by default every linear one.")
    key_recipe: str | None = option(None, "paper, late or starter; by default the model's own, or else paper.")
    calibration_abstention: float = option(
        0.0, "Above 0, sets the threshold so that this share of unanswerable held-out questions gets no answer."
    )
    calibration_base_size: int = option(10_000, "The number of facts in the base at which that share should hold.")
    calibration_unstated: float = option(0.0, 'The same for the documents\' own "unanswerable" questions.')
    calibration_dataset: str | None = option(None, "A corpus to calibrate on, in place of the held-out documents.")
    calibration_spans: str = option("rules", "What finds those documents' spans, as for `colmlm index --spans`.")
    use_all_cores: bool = option(False, "Share all cores among the processes; `accelerate launch` gives each one.")
    preset: str | None = option(None, "paper turns off every addition to the paper's method.", choices=["paper"])
    dry_run: bool = option(False, "Check and tokenize the corpus, print the plan, and stop.")

    def __post_init__(self) -> None:
        check_at_least(self, lora_r=0, held_out_documents=0, preprocessing_workers=1, calibration_base_size=1)
        for name in ("calibration_abstention", "calibration_unstated"):
            if not 0 <= getattr(self, name) < 1:
                raise CoLMLMError(f"{name} is {getattr(self, name)}. Give a number from 0 to 1.")
        calibrating = self.calibration_unstated or self.calibration_dataset or self.calibration_spans != "rules"
        if calibrating and not self.calibration_abstention:
            raise CoLMLMError("The settings for calibration have no effect without calibration_abstention. Give that.")
        for name in ("dataset_weights", "cooldown_weights"):
            weights = getattr(self, name)
            if weights and len(weights) != len(self.dataset or ()):
                raise CoLMLMError(f"{name} is {weights}. Give one weight for each of the corpora in dataset.")
            if weights and not (min(weights) >= 0 and 0 < sum(weights) < float("inf")):
                raise CoLMLMError(f"{name} is {weights}. Give weights of 0 or more, and one above 0.")
