"""Finished runs, as the tables and figures see them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.runs import RESULTS, SETTINGS, Result, read_results
from colmlm_hf.evaluation.tasks import TASKS

logger = logging.getLogger(__name__)

_CONDITIONS = {"auto": "", "force": ", forced lookup", "off": ", no base"}


class Row(NamedTuple):
    """A model in one condition. Rows sort as the paper's do, with the baselines first."""

    looks_up: bool
    model: str
    lookup: str = "auto"  # also for a model that looks nothing up
    rag: bool = False

    @property
    def label(self) -> str:
        return f"{self.model}{_CONDITIONS[self.lookup]}{' + RAG' if self.rag else ''}"


@dataclass(frozen=True)
class Measured:
    number: int  # in the page's list of runs
    row: Row
    task: str
    n: int
    metrics: Result
    intervals: Result
    details: Result
    settings: Result
    command: str

    @property
    def base(self) -> str | None:
        return self.settings["base"] and self.settings["base"]["name"]

    @property
    def data(self) -> str:
        return self.settings["data"]["name"]


def _files(path: Path) -> Iterator[Path]:
    if not path.exists():
        raise CoLMLMError(f"There is no file or folder {path}. Give the --out of `colmlm eval`.")
    if path.is_file():
        yield path
        return
    yield from sorted(path.rglob(RESULTS))
    for begun in sorted(path.rglob(SETTINGS)):
        if (begun.parent / "parts").is_dir() and not begun.with_name(RESULTS).exists():
            logger.warning(f"{begun.parent} is not finished, and is left out. Run its command again.")


def _row(results: Result, all_results: Sequence[Result]) -> Row:
    settings, model = results["settings"], results["settings"]["model"]
    namesakes = {
        one["settings"]["model"]["weights"] for one in all_results if one["settings"]["model"]["name"] == model["name"]
    }
    name = model["name"] if len(namesakes) == 1 else f"{model['name']} ({model['weights'][:6]}, {model['dtype']})"
    looks_up = model["kind"] not in ("plain", "standard")
    has_conditions = looks_up and results["task"] not in ("nlu", "tofu", "query-time")
    return Row(looks_up, name, settings["lookup"] if has_conditions else "auto", bool(settings.get("rag")))


def collect(paths: Sequence[Path]) -> list[Measured]:
    found: list[Result] = []
    for file in (file for path in paths for file in _files(path.expanduser())):
        results = read_results(file)
        if results["task"] not in TASKS:
            raise CoLMLMError(f"{file} is of the task {results['task']!r}, which this code lacks. Upgrade colmlm-hf.")
        if results not in found:
            found.append(results)
    if not found:
        raise CoLMLMError(f"There is no finished run in {', '.join(map(str, paths))}. Run `colmlm eval` first.")
    rows = sorted(
        ((_row(one, found), one) for one in found),
        key=lambda pair: (list(TASKS).index(pair[1]["task"]), pair[0], pair[1]["command"]),
    )
    return [
        Measured(
            number,
            row,
            **{name: one[name] for name in ("task", "n", "metrics", "intervals", "settings", "command")},
            details=one["details"] or {},
        )
        for number, (row, one) in enumerate(rows, 1)
    ]


def of_task(runs: Sequence[Measured], *tasks: str) -> list[Measured]:
    return [run for run in runs if run.task in tasks]
