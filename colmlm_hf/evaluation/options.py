"""The options of `colmlm eval`, and what a task is."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.runs import Result, Run

if TYPE_CHECKING:
    from colmlm_hf.evaluation.system import System


@dataclass(frozen=True)
class Options:
    """Each is a flag of the command, where it is explained. None leaves the paper's value."""

    data: str | None = None
    subset: str | None = None
    split: str | None = None
    encoding: str | None = None
    limit: int | None = None
    seed: int = 0
    batch_size: int = 32
    lookup: str | None = None
    retrieval_threshold: float | None = None
    preset: str | None = None
    max_new_tokens: int | None = None
    rag: str | None = None
    rag_instruction: str | None = None
    sweep: tuple[float, ...] | None = None
    spans: str | None = None
    questions: str | None = None
    max_length: int | None = None
    mask_control_tokens: bool | None = None
    templates: bool | None = None
    audit: str | None = None
    judge: str | None = None
    judge_url: str | None = None
    judge_key_env: str | None = None
    judge_concurrency: int | None = None
    judge_options: str | None = None
    judge_prompt: Path | None = None
    evidence: str | None = None
    seeds: tuple[int, ...] | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    train_batch_size: int | None = None
    retain_authors: int | None = None
    npo_epochs: int | None = None
    points: int | None = None

    def __post_init__(self) -> None:
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise CoLMLMError(f"--learning-rate is {self.learning_rate}. Give a positive number.")
        if self.rag_instruction is not None and self.rag is None:
            raise CoLMLMError("--rag-instruction does not apply without --rag. Leave it out.")
        if not all(map(math.isfinite, self.sweep or ())):
            raise CoLMLMError("--sweep takes finite numbers, such as 0.4,0.5,0.6.")
        if not all(0 <= seed < 2**32 for seed in self.seeds or ()):
            raise CoLMLMError("--seeds takes whole numbers from 0 to 2**32 - 1.")

    @property
    def threshold(self) -> float | None:
        """None leaves the model's own."""
        from colmlm_hf.modeling.config import PAPER_THRESHOLD

        return PAPER_THRESHOLD if self.preset and self.retrieval_threshold is None else self.retrieval_threshold


CORPUS = "corpus"  # what a task reads if any documents will do
JUDGE = frozenset({"judge", "judge_url", "judge_key_env", "judge_concurrency", "judge_options"})
LOOKUPS = frozenset({"lookup", "retrieval_threshold"})
RAG = frozenset({"rag", "rag_instruction"})


class Outcome(NamedTuple):
    n: int
    metrics: Result
    intervals: Result  # by metric: [low, high], or None
    examples: list[Result]
    details: Result | None = None  # curves, which the report draws


@dataclass
class Data:
    """Some of a set's examples, and what tells that sample from any other."""

    examples: list[Any]
    description: Result = field(default_factory=dict)


class Task:
    """Making one reads and checks its data, and needs no model."""

    takes: ClassVar[frozenset[str]] = frozenset()  # the options that it uses, beside those that all do
    uses_base: ClassVar[bool] = True
    spreads: ClassVar[bool] = True  # over several processes
    data: Data

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options

    @classmethod
    def reads(cls, name: str, options: Options) -> str:
        """The name of its set, by which tasks tell whether one `--data` can serve them all."""
        return name

    def settings(self, system: "System") -> Result:
        """Whatever else decides the results. It raises for a system that it cannot measure."""
        raise NotImplementedError

    def check_services(self) -> None:
        """Of a run that is not finished, before any starts."""

    def run(self, system: "System", run: Run) -> Outcome:
        raise NotImplementedError
