"""The five NLU sets of the paper's Table 12: 5-shot, over three seeds, by lm-eval's tasks and scoring."""

import io
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import cache, partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import datasets
import lm_eval.tasks
from lm_eval import evaluator
from lm_eval.api.model import TemplateLM
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.corpus.markup import start_ids, text_ids
from colmlm_hf.errors import CoLMLMError, first_line
from colmlm_hf.evaluation import intervals, sources
from colmlm_hf.evaluation.likelihood import score
from colmlm_hf.evaluation.options import Data, Options, Outcome, Task
from colmlm_hf.evaluation.runs import Result, Run, digest
from colmlm_hf.evaluation.system import System

_SHOTS, _SEEDS = 5, (0, 1, 2)


class _Set(NamedTuple):
    task: str  # lm-eval's file
    files: tuple[str, ...]
    columns: tuple[str, ...]


SETS = {
    "commonsense_qa": _Set("commonsense_qa/default", ("commonsense_qa", "csqa"), ("question", "choices", "answerKey")),
    "hellaswag": _Set("hellaswag/hellaswag", ("hellaswag",), ("activity_label", "ctx_a", "ctx_b", "endings", "label")),
    "piqa": _Set("piqa/piqa", ("piqa",), ("goal", "sol1", "sol2", "label")),
    "social_iqa": _Set(
        "siqa/siqa",
        ("social_iqa", "social_i_qa", "siqa"),
        ("context", "question", "answerA", "answerB", "answerC", "label"),
    ),
    "arc_easy": _Set("arc/arc_easy", ("arc_easy",), ("question", "choices", "answerKey")),
}


@cache
def _config(name: str) -> Result:
    config = load_yaml(Path(lm_eval.tasks.__file__).parent / f"{SETS[name].task}.yaml")
    if name == "commonsense_qa":  # lm-eval asks for a letter, at which small models do no better than chance
        config |= {key: _config("arc_easy")[key] for key in ("doc_to_text", "doc_to_target", "doc_to_choice")}
    return {**config, "metric_list": _config("piqa")["metric_list"] if name != "piqa" else config["metric_list"]}


def harness_task(name: str, exemplars: Sequence[Result], rows: Sequence[Result]) -> Any:
    splits = {"train": datasets.Dataset.from_list(list(exemplars)), "test": datasets.Dataset.from_list(list(rows))}
    ours = {
        "custom_dataset": lambda **_: splits,
        "training_split": "train",
        "validation_split": None,
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": _SHOTS,
    }
    return ConfigurableTask(config=_config(name) | ours)


@contextmanager
def _quietly() -> Iterator[None]:
    """lm-eval draws its own bars and logs its settings, for every batch."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with redirect_stderr(io.StringIO()):
        yield


class Harnessed(TemplateLM):
    """A system for lm-eval's multiple-choice tasks. It reads the exemplars once, and masks the control tokens."""

    def __init__(self, system: System) -> None:
        super().__init__()
        self._system = system

    @property
    def eot_token_id(self) -> int:
        return self._system.tokenizer.eos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self._system.tokenizer
        return (start_ids(tokenizer) if add_special_tokens is not False else []) + text_ids(tokenizer, string)

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        kept = slice(-self._system.context_length, None)
        passages = [
            Passage((context + choice)[kept], ([False] * len(context) + [True] * len(choice))[kept])
            for _, context, choice in requests
        ]
        return [(-one.loss, one.greedy) for one in score(self._system, passages, mask_control=True)]

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> Any:
        raise NotImplementedError("The NLU sets are multiple choice.")

    loglikelihood_rolling = generate_until


def _rows(name: str, source: sources.OnHub | Path, options: Options) -> list[Result]:
    columns = SETS[name].columns
    rows = sources.rows_of(source, columns, options.encoding)
    return [{column: sources.cell(row, column) for column in columns} for row in rows]


def _local_sets(data: str) -> dict[str, Path]:
    path = sources.local(data)
    path = path / "nlu" if (path / "nlu").is_dir() else path
    found = {name: sources.find_in(path if path.is_dir() else path.parent, one.files) for name, one in SETS.items()}
    if not (present := {name: file for name, file in found.items() if file and (path.is_dir() or file == path)}):
        raise CoLMLMError(f"{data} has none of the NLU sets. Name the files after them: {', '.join(SETS)}.")
    return present


class Nlu(Task):
    takes = frozenset({"seeds"})
    uses_base = False

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name, options)
        self._seeds = list(options.seeds or _SEEDS)
        self._sets: dict[str, tuple[Data, list[list[Result]]]] = {}  # the sample, and each seed's exemplars
        for own, file in (_local_sets(options.data) if options.data else dict.fromkeys(SETS)).items():
            self._sets[own] = self._read(own, file)
        samples = {own: data.description for own, (data, _) in self._sets.items()}
        self.data = Data(
            [],
            {
                "name": sources.short_name(options.data or "the Hub"),
                **{total: sum(one[total] for one in samples.values()) for total in ("rows", "sample")},
                "sets": {own: one["sample"] for own, one in samples.items()},
                "exemplars": "held out" if options.data else "training split",
                "digest": digest([samples, [exemplars for _, exemplars in self._sets.values()]]),
            },
        )

    def _read(self, name: str, file: Path | None) -> tuple[Data, list[list[Result]]]:
        """A local file has no training split, so its exemplars are taken out of it."""
        config = _config(name)
        hub = partial(sources.OnHub, config["dataset_path"], config.get("dataset_name"))
        rows = _rows(name, file or hub(config.get("test_split") or config["validation_split"]), self.options)
        pool = rows if file else _rows(name, hub(config["training_split"]), self.options)
        if len(pool) <= _SHOTS:
            raise CoLMLMError(f"{file or name} has {len(pool)} rows, and {_SHOTS} are needed as exemplars. Give more.")
        exemplars = [random.Random(seed).sample(pool, _SHOTS) for seed in self._seeds]
        data = sources.sample((row for row in rows if not any(row in own for own in exemplars)), name, self.options)
        try:
            with _quietly():
                task = harness_task(name, exemplars[0], data.examples)
                for row in task.eval_docs:
                    if int(task.doc_to_target(row)) not in range(len(task.doc_to_choice(row))):
                        raise ValueError("a row's label is none of its choices")
        except Exception as error:  # Arrow's, Jinja's and the built-in kinds
            raise CoLMLMError(f"{file or name} is not laid out like {name}: {first_line(error)}. Check it.") from error
        return data, exemplars

    def settings(self, system: System) -> Result:
        return {"seeds": self._seeds, "shots": _SHOTS, "lm_eval": lm_eval.__version__}

    def run(self, system: System, run: Run) -> Outcome:
        def work(name: str, exemplars: list[Result], rows: list[Result]) -> list[Result]:
            with _quietly():
                tasks = {"tasks": {name: harness_task(name, exemplars, rows)}}
                samples = evaluator.evaluate(Harnessed(system), tasks, bootstrap_iters=0)["samples"][name]
            return [
                {
                    "row": row,
                    "log_likelihoods": [likelihood for likelihood, _ in sample["filtered_resps"]],
                    **{metric: bool(sample[metric]) for metric in ("acc", "acc_norm")},
                }
                for row, sample in zip(rows, samples, strict=True)
            ]

        examples: list[Result] = []
        right: dict[str, list[list[bool]]] = {}  # by set, seed and row
        for name, (data, exemplars) in self._sets.items():
            for seed, own in zip(self._seeds, exemplars, strict=True):
                results = run.map(f"{name}-{seed}", data.examples, partial(work, name, own), self.options.batch_size)
                examples += [{"set": name, "seed": seed, **one} for one in results]
                right.setdefault(name, []).append([one["acc_norm"] for one in results])
        by_seed = {name: list(map(fmean, own)) for name, own in right.items()}
        by_row = {name: list(map(fmean, zip(*own, strict=True))) for name, own in right.items()}
        ranges = {name: intervals.by_bootstrap(fmean, own) for name, own in by_row.items()}
        if len(right) == len(SETS):
            by_seed["average"] = list(map(fmean, zip(*by_seed.values(), strict=True)))
            ranges["average"] = intervals.by_bootstrap(lambda *sets: fmean(map(fmean, sets)), *by_row.values())
        figures = {name: fmean(own) for name, own in by_seed.items()}
        figures |= {f"{name}_std": pstdev(own) for name, own in by_seed.items()}
        return Outcome(self.data.description["sample"], figures, ranges, examples)
