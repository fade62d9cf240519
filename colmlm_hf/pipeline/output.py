"""Where a corpus goes: one file or a folder of shards, with a hidden folder for the progress."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers.formats import format_named
from colmlm_hf.knowledge.files import flush
from colmlm_hf.pipeline.corpus_files import write_rows
from colmlm_hf.pipeline.job import Job, Shard
from colmlm_hf.pipeline.ledger import Ledger, open_ledger

KINDS = ("jsonl", "parquet")
_SHARD_FILE = re.compile(r"shard-\d+-of-\d+\.(jsonl|parquet)")
_REMEDY = "Give another --out, or --overwrite to replace it."


@dataclass(frozen=True)
class Output:
    path: Path
    kind: str
    is_folder: bool
    overwrite: bool = False

    @classmethod
    def named(cls, path: Path, kind: str | None = None, overwrite: bool = False) -> "Output":
        path = path.expanduser().absolute()
        suffix = path.suffix.lower().removeprefix(".")
        if suffix in KINDS and not path.is_dir():
            if kind not in (None, suffix):
                raise CoLMLMError(f"--out-format is {kind}, and {path.name} is not. Leave it out.")
            return cls(path, suffix, False, overwrite)
        if not path.is_dir() and (path.exists() or format_named(suffix) or suffix in ("gz", "zst") or path.name == "-"):
            raise CoLMLMError(f"Cannot write a corpus to {path.name}. Give a .jsonl or .parquet file, or a folder.")
        return cls(path, kind or "jsonl", True, overwrite)

    @property
    def progress(self) -> Path:
        return self.path / ".progress" if self.is_folder else self.path.with_name(f".{self.path.name}.progress")

    def file(self, shard: Shard) -> Path:
        return self.path / f"shard-{shard[0]:05}-of-{shard[1]:05}.{self.kind}" if self.is_folder else self.path

    def _finished(self) -> list[Path]:
        if self.is_folder:
            return [path for path in self.path.glob("*") if _SHARD_FILE.fullmatch(path.name)]
        return [self.path] if self.path.exists() else []

    def _settings(self, job: Job, shard: Shard) -> dict[str, Any]:
        parts = {"--shard": shard[1] if self.is_folder else shard, "--batch-size": shard[1] > 1 and job.batch_size}
        return json.loads(json.dumps({**job.identity(), **parts, "--out-format": self.kind}))

    def _recorded(self) -> dict[str, Any]:
        try:
            return json.loads((self.progress / "job.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return {}

    def _differences(self, settings: dict[str, Any]) -> list[str] | None:
        """From the job that this output belongs to, or None if it is not known to belong to one."""
        recorded = self._recorded()
        return [name for name, value in settings.items() if recorded.get(name) != value] if recorded else None

    def _stamps(self) -> dict[str, int]:
        stamps = {}
        for path in self._finished():
            with suppress(FileNotFoundError):  # another shard has just removed it
                stamps[path.name] = path.stat().st_mtime_ns
        return stamps

    def claim(self, job: Job, shard: Shard) -> None:
        """Make this the job's output. What another job has finished here needs `overwrite`, and stays until `write`."""
        settings = self._settings(job, shard)
        if (differences := self._differences(settings)) == []:
            return
        if self._finished() and not self.overwrite:
            why = f"was made with other settings ({', '.join(differences)})" if differences else "is there already"
            raise CoLMLMError(f"{self.path} {why}. {_REMEDY}")
        self.progress.mkdir(parents=True, exist_ok=True)
        draft = self.progress / uuid.uuid4().hex  # other shards may be claiming it at this moment
        draft.write_text(json.dumps({**settings, "replaces": self._stamps()}), encoding="utf-8")
        draft.replace(self.progress / "job.json")

    @contextmanager
    def ledger(self, job: Job, shard: Shard) -> Iterator[Ledger]:
        self.claim(job, shard)
        path = self.file(shard)
        with open_ledger(self.progress / f"{path.stem}.sqlite", job.annotators()) as ledger:
            if path.exists() and not self.overwrite and not ledger.has_signed(path):
                raise CoLMLMError(f"{path} has been changed since it was written. {_REMEDY}")
            yield ledger

    def write(self, job: Job, shard: Shard, ledger: Ledger, rows: Iterable[dict[str, Any]]) -> None:
        """The file appears whole or not at all."""
        path = self.file(shard)
        draft = self.progress / f"{path.stem}.partial"
        try:
            write_rows(draft, self.kind, rows, job.markup)
            if self._differences(self._settings(job, shard)):
                raise CoLMLMError(f"A run with other settings has taken over {self.path}. Give every shard the same.")
            flush(draft)
            ledger.sign(draft)
            draft.replace(path)
            for name, _ in self._stamps().items() & self._recorded()["replaces"].items() if self.is_folder else ():
                (self.path / name).unlink(missing_ok=True)
        finally:
            draft.unlink(missing_ok=True)
