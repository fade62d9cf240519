"""A run's folder: its settings, the work done so far, and its results. docs/evaluation.md has the format."""

import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from colmlm_hf.errors import CoLMLMError

FORMAT_VERSION = 1
RESULTS, SETTINGS, EXAMPLES, _PARTS = "results.json", "settings.json", "examples.jsonl", "parts"
_FIELDS = ("task", "n", "metrics", "intervals", "details", "command", "settings")
Result = dict[str, Any]
# Opens a bar with a description, and gives a function to call with the amount done and the total.
Progress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]


def no_progress(description: str) -> AbstractContextManager[Callable[[int, int], None]]:
    return nullcontext(lambda done, total: None)


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@cache
def processes(cpu: bool = False) -> Any:
    """Those of `accelerate launch`, or this one alone. They only ever wait for each other, at times for hours."""
    from accelerate import PartialState

    return PartialState(cpu, timeout=timedelta(days=1))


def read_results(path: Path) -> Result:
    try:
        results = json.loads(path.read_bytes())
        version = results["format_version"]
        if version <= FORMAT_VERSION:
            return {name: results[name] for name in _FIELDS} | results
    except (ValueError, LookupError, TypeError):
        raise CoLMLMError(f"{path} is not the result of `colmlm eval`. Remove it, or run that again.") from None
    raise CoLMLMError(f"{path} has format {version}, and this code reads up to {FORMAT_VERSION}. Upgrade colmlm-hf.")


def _write(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


class Run:
    """Its name holds a digest of its settings: the same command carries on, and another never mixes with it."""

    def __init__(self, out: Path, settings: Result, team: Any, progress: Progress = no_progress) -> None:
        self.settings, self.team, self.progress = settings, team, progress
        model = re.sub(r"[^\w.]+", "-", settings["model"]["name"].rstrip("/").rpartition("/")[2])[:40]
        mark = digest([FORMAT_VERSION, settings | {"model": settings["model"] | {"name": None}}])[:10]
        self.folder = next(out.glob(f"{settings['task']}-*-{mark}"), out / f"{settings['task']}-{model}-{mark}")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        (self.folder / _PARTS).mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock").acquire(timeout=0) if self.team.is_main_process else nullcontext()
        except Timeout:
            raise CoLMLMError(f"The same run is under way in {self.folder}. Wait for it, or stop it.") from None
        with lock:
            if self.team.is_main_process:
                _write(self.folder / SETTINGS, json.dumps(self.settings, indent=2) + "\n")
            yield

    def finished(self) -> Result | None:
        """The results, unless some grades are worth asking for again."""
        results = read_results(self.folder / RESULTS) if (self.folder / RESULTS).exists() else None
        return results if results and not results["metrics"].get("ungraded") else None

    def stored(self, stage: str) -> dict[int, Any]:
        done = {}
        for path in (self.folder / _PARTS).glob(f"{stage}.*.jsonl"):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):  # a line that a crash has cut
                    index, result = json.loads(line)
                    done[index] = result
        return done

    def map(
        self,
        stage: str,
        items: Sequence[Any],
        work: Callable[[list[Any]], Sequence[Any]],
        batch_size: int,
        size: Callable[[Any], int] = lambda item: 0,
        keep: bool = True,
    ) -> list[Any]:
        """The JSON value that `work` gives for each item. Batches of like `size` are shared among the processes.

        What an earlier attempt has done is taken up, unless `keep` is false.
        """
        team = self.team
        for stale in (self.folder / _PARTS).glob(f"{stage}.*.jsonl") if team.is_main_process and not keep else ():
            stale.unlink()
        team.wait_for_everyone()
        done = self.stored(stage)
        team.wait_for_everyone()
        waiting = sorted((index for index in range(len(items)) if index not in done), key=lambda at: -size(items[at]))
        own = waiting[team.process_index :: team.num_processes]
        if own:
            path = self.folder / _PARTS / f"{stage}.{uuid.uuid4().hex}.jsonl"
            progress = self.progress if team.is_main_process else no_progress
            with progress(f"{self.settings['task']}: {stage}") as advance, path.open("w", encoding="utf-8") as file:
                for first in range(0, len(own), batch_size):
                    advance(len(done) + first * team.num_processes, len(items))
                    batch = own[first : first + batch_size]
                    results = work([items[index] for index in batch])
                    file.writelines(json.dumps(pair) + "\n" for pair in zip(batch, results, strict=True))
                    file.flush()
                advance(len(items), len(items))
        team.wait_for_everyone()
        done = self.stored(stage)
        if len(done) < len(items):
            raise CoLMLMError(f"The other processes' work is not in {self.folder}. Give an --out that all share.")
        team.wait_for_everyone()
        return [done[index] for index in range(len(items))]

    def finish(self, results: Result, examples: Sequence[Result] | None = None) -> Result:
        """With no `examples`, it gives a finished run the model's new name."""
        results = {"task": self.settings["task"], **results, "settings": self.settings}
        results["format_version"] = FORMAT_VERSION
        if examples is not None:
            _write(self.folder / EXAMPLES, "".join(json.dumps(example) + "\n" for example in examples))
        _write(self.folder / RESULTS, json.dumps(results, indent=1) + "\n")
        if self.finished():
            shutil.rmtree(self.folder / _PARTS, ignore_errors=True)
        return results
