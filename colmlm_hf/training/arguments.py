"""What a recipe can set."""

from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

from colmlm_hf.errors import CoLMLMError


def option(default: Any, description: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": description, **metadata})


@dataclass
class CoLMLMTrainingArguments(TrainingArguments):
    """`TrainingArguments` plus the settings of the Co-LMLM loss, whose defaults are the paper's."""

    contrastive_weight: float = option(0.25, "Weight of InfoNCE between facts' keys and their questions.")
    contrastive_temperature: float = option(0.07, "Divides the cosines in InfoNCE.")
    late_key_weight: float = option(0.0, "Weight of InfoNCE between late keys and the same questions.")
    max_length: int = option(4096, "Longer documents are cut into windows of this many tokens, blocks included.")
    max_question_length: int = option(128, "Longer questions are truncated.")
    paraphrase_probability: float = option(1.0, "How often a block holds the fact's `answer` and not its span.")
    token_loss_fraction: float = option(
        1.0, "The share of ordinary tokens that the next-token loss samples. Every <FACT> is always a target."
    )
    remove_unused_columns: bool = option(False, "Must stay off: the collator reads whole corpus rows.")

    def __post_init__(self) -> None:
        for name in ("paraphrase_probability", "token_loss_fraction"):
            if not 0 <= getattr(self, name) <= 1:
                raise CoLMLMError(f"{name} is {getattr(self, name)}. Give a number from 0 to 1.")
        if self.contrastive_temperature <= 0:
            raise CoLMLMError(f"contrastive_temperature is {self.contrastive_temperature}. Give a positive number.")
        for name in ("remove_unused_columns", "label_smoothing_factor", "use_liger_kernel"):
            if getattr(self, name):
                raise CoLMLMError(f"CoLMLMTrainer does not support {name}. Turn it off.")
        self.label_names = ["labels"]
        super().__post_init__()
        # For a streamed corpus accelerate would by default cut every tensor of a batch to its number of rows.
        if self.accelerator_config.dispatch_batches:
            raise CoLMLMError("Packed batches cannot be dispatched from one process. Turn dispatch_batches off.")
        self.accelerator_config.dispatch_batches = False


@dataclass
class RunArguments:
    """The corpus and the model of a run of `training/pretrain.py`."""

    dataset: str | None = option(None, "An annotated corpus: a file, a folder, or a Hub data set's id.")
    dataset_split: str = option("train", "The split of a Hub data set.")
    model_name_or_path: str | None = option(None, "A plain causal LM to convert, or a Co-LMLM to train further.")
    model_revision: str | None = option(None, "Its commit on the Hub.")
    architecture: str | None = option(None, "A preset in modeling/ or a file like one, to start from random weights.")
    lora_r: int = option(0, "The rank of a LoRA adapter to train; 0 trains all weights.")
    lora_alpha: int = option(32, "LoRA's scale.")
    lora_target_modules: list[str] | None = option(None, "The layers to adapt; by default every linear one.")
    key_recipe: str | None = option(None, "paper or starter; by default the model's own, which is paper if it is new.")
    calibration_documents: int = option(0, "Documents kept out of training, to calibrate the threshold on.")
    calibration_abstention: float = option(0.85, "The share of unanswerable questions that should get no answer.")
    calibration_base_size: int = option(10_000, "The number of facts in the base at which that share should hold.")
    use_all_cores: bool = option(False, "Share all cores among the processes; `accelerate launch` gives each one.")
    preset: str | None = option(None, "paper turns off every addition to the paper's method.", choices=["paper"])
