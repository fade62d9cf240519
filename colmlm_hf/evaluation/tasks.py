"""The tasks by name, and one call that checks them all and then runs each."""

import importlib
import logging
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colmlm_hf import __version__
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.options import CORPUS, Options, Task
from colmlm_hf.evaluation.runs import Progress, Result, Run, no_progress

if TYPE_CHECKING:
    from colmlm_hf.evaluation.system import System

logger = logging.getLogger(__name__)

# Imported on need, since each has libraries of its own.
TASKS = {
    "perplexity": "perplexity.Perplexity",
    "triviaqa": "short_answers.ShortAnswers",
    "popqa": "short_answers.ShortAnswers",
    "trex": "short_answers.Completions",
    "simpleqa": "simpleqa.SimpleQa",
    "simpleqa-verified": "simpleqa.SimpleQa",
    "factscore": "factscore.FactScore",
    "nlu": "nlu.Nlu",
    "tofu": "tofu.task.Tofu",
    "deletion": "deletion.DeletionAudit",
    "query-time": "query_time.QueryTime",
}
_FOR_ALL = {"data", "encoding", "limit", "seed", "batch_size", "preset"}


def _kind(name: str) -> type[Task]:
    if name not in TASKS:
        raise CoLMLMError(f"There is no task {name!r}. Choose among: {', '.join(TASKS)}.")
    module, _, kind = TASKS[name].rpartition(".")
    return getattr(importlib.import_module(f"colmlm_hf.evaluation.{module}"), kind)


def read_tasks(names: Sequence[str], options: Options) -> list[Task]:
    kinds = {name: _kind(name) for name in names}
    taken = _FOR_ALL.union(*(kind.takes for kind in kinds.values()))
    for field in fields(options):
        if field.name not in taken and getattr(options, field.name) is not None:
            raise CoLMLMError(f"--{field.name.replace('_', '-')} does not apply to {', '.join(kinds)}. Leave it out.")
    sets = {kind.reads(name, options) for name, kind in kinds.items()}
    if options.data and len(sets) > 1 and (CORPUS in sets or not Path(options.data).expanduser().is_dir()):
        raise CoLMLMError(f"{options.data} cannot be the data of all of {', '.join(kinds)}. Run them one by one.")
    return [kind(name, options) for name, kind in kinds.items()]


def equip(system: "System", base: Any, tasks: Sequence[Task]) -> "System":
    """The system in the condition that the options ask for. A base is checked against the model even if it is off."""
    options = tasks[0].options
    if base is not None:
        with_base = system.with_base(base, options.lookup or "auto", options.threshold)
        system = with_base.without_base() if options.lookup == "off" else with_base
    elif options.lookup in ("auto", "force"):
        raise CoLMLMError(
            f"--lookup {options.lookup} has nothing to look up in. Give a Co-LMLM and its base with --kb."
        )
    asking = [task.name for task in tasks if "lookup" in task.takes]
    if system.base is None and asking:
        if options.retrieval_threshold is not None or options.sweep:
            raise CoLMLMError("Lookups are off, so no threshold applies. Give a base with --kb, and no --lookup off.")
        if system.looks_up and options.lookup is None:
            logger.warning(f"There is no --kb, so lookups are off in {', '.join(asking)}.")
    return system


def _settings(task: Task, system: "System", model: Result) -> Result:
    base, about = system.base, None
    if base is not None:
        about = {"name": base._repo_id or base.folder.name, "facts": len(base), "nprobe": base._nprobe}
        about["state"] = base._stamp()
    return {
        "task": task.name,
        "model": model,
        "base": about,
        "lookup": system.lookup,
        "threshold": system.threshold,
        "data": task.data.description,
        "version": __version__,
        **task.settings(system),
    }


def _command(task: Task, flags: Mapping[str, Any]) -> str:
    """The one that runs this task alone. The judge's URL is not spelt out, since it may hold a secret."""
    taken, uses_base = _FOR_ALL | task.takes, task.uses_base or flags["model"] is None
    given = {one.name: getattr(task.options, one.name) for one in fields(Options) if one.name in taken}
    given = {name: value for name, value in given.items() if value != getattr(Options, name)}
    given |= {"judge_url": "URL"} if "judge_url" in given else {}
    words = ["colmlm", "eval", task.name]
    for name, value in {**flags, **given}.items():
        if value is not None and (uses_base or name not in ("kb", "layer", "nprobe")):
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words.append(",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    return shlex.join(words)


def evaluate(
    tasks: Sequence[Task],
    system: "System",
    name: str,
    flags: Mapping[str, Any],
    out: Path,
    team: Any,
    progress: Progress = no_progress,
) -> Iterator[Result]:
    """Each task's results, on the main process alone. `name` is the model's in reports, and `flags` loaded it."""
    if team.num_processes > 1 and (alone := [task.name for task in tasks if not task.spreads]):
        raise CoLMLMError(f"{alone[0]} runs on one device. Start it without `accelerate launch`.")
    model = {"name": name, "kind": system.kind, "weights": system.fingerprint(), "dtype": system.dtype}
    systems = [system if task.uses_base else system.without_base() for task in tasks]
    runs = [Run(out, _settings(task, own, model), team, progress) for task, own in zip(tasks, systems, strict=True)]
    finished = [run.finished() for run in runs]
    for task, results in zip(tasks, finished, strict=True):
        if results is None:
            task.check_services()
    team.wait_for_everyone()
    for task, own, run, results in zip(tasks, systems, runs, finished, strict=True):
        if results is None:
            with run.claimed():
                results = task.run(own, run)._asdict()
                examples = results.pop("examples")
                if team.is_main_process:
                    results = run.finish({**results, "command": _command(task, flags)}, examples)
        elif team.is_main_process and results["settings"]["model"]["name"] != name:
            results = run.finish({**results, "command": _command(task, flags)})
        if team.is_main_process:
            yield {**results, "folder": str(run.folder)}
