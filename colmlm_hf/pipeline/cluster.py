"""Running one shard of a job on each worker of a Ray cluster, through Ray Data."""

import json
import logging
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from colmlm_hf.errors import CoLMLMError, first_line

Progress = Callable[[int, int | None], None]
Work = Callable[[tuple[int, int], Progress], Any]  # given its shard; returns JSON values

_RETRIES = 3  # of a shard whose worker died
_CPUS_A_WORKER = 4  # by default, with no GPU
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, it has this meaning on Linux too


class _Board:
    """An actor that holds each shard's progress, and counts its attempts, which Ray Data does not limit."""

    def __init__(self) -> None:
        self.shards: dict[int, tuple[int, int | None]] = {}
        self.attempts: Counter[int] = Counter()

    def begin(self, index: int) -> int:
        self.attempts[index] += 1
        return self.attempts[index]

    def tell(self, index: int, done: int, total: int | None) -> None:
        self.shards[index] = done, total

    def read(self) -> list[tuple[int, int | None]]:
        return list(self.shards.values())


def _run_shard(row: dict[str, Any], work: Work, count: int, threads: int, cwd: str, mark: str, board: Any) -> Any:
    import ray
    import torch
    from transformers.utils import logging as transformers_logging

    index = int(row["id"])
    try:
        if ray.get(board.begin.remote(index)) > 1 + _RETRIES:
            raise CoLMLMError(
                f"The worker of shard {index} keeps dying, most likely for lack of memory. Give it more, then run "
                "again: the work so far is kept."
            )
        if not (Path(mark).exists() and Path(cwd).is_dir()):
            raise CoLMLMError(f"A worker cannot see {Path(mark).parent} or {cwd}. Put both on a shared file system.")
        os.chdir(cwd)
        torch.set_num_threads(threads)
        transformers_logging.disable_progress_bar()
        reply = {"result": work((index, count), lambda done, total: board.tell.remote(index, done, total))}
    except (CoLMLMError, OSError) as error:  # as data, since Ray would wrap it in a traceback
        reply = {"error": str(error)}
    return {"reply": json.dumps({"index": index, **reply})}


@dataclass(frozen=True)
class Cluster:
    workers: int
    cpus: float  # for each worker
    gpus: int

    def run(self, work: Work, shared: Path, progress: Progress) -> list[Any]:
        """Every shard's result. A shard whose worker dies is run again, so `work` must be able to resume."""
        import ray

        board = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Board).remote()
        with tempfile.NamedTemporaryFile(dir=shared, prefix="mark-") as mark, ThreadPool(1) as pool:
            replies = ray.data.range(self.workers, override_num_blocks=self.workers).map(
                _run_shard,
                fn_args=(work, self.workers, max(1, int(self.cpus)), str(Path.cwd()), mark.name, board),
                compute=ray.data.TaskPoolStrategy(size=self.workers),
                num_cpus=self.cpus,
                num_gpus=self.gpus,
            )
            results = pool.apply_async(_collect, (replies,))
            while True:
                results.wait(0.5)
                finished = results.ready()
                if shards := ray.get(board.read.remote()):
                    totals = [total for _, total in shards if total is not None]
                    progress(sum(done for done, _ in shards), sum(totals) if len(totals) == self.workers else None)
                if finished:
                    return results.get()


def _collect(replies: Any) -> list[Any]:
    import ray

    results = {}
    try:
        for batch in replies.iter_batches(batch_size=None, prefetch_batches=0):
            for reply in map(json.loads, batch["reply"]):
                if "error" in reply:
                    raise CoLMLMError(reply["error"])
                results[reply["index"]] = reply["result"]
    except ray.exceptions.RayError as error:
        raise CoLMLMError(
            f"A Ray worker failed: {first_line(getattr(error, 'cause', error))}. Check that every node has this "
            "colmlm-hf and enough memory, then run again: the work so far is kept."
        ) from error
    return [results[index] for index in sorted(results)]


def _plan(resources: dict[str, float], nodes: list[dict[str, float]], workers: int | None, device: str) -> Cluster:
    cpus, gpus = resources.get("CPU", 0), 0 if device == "cpu" else int(resources.get("GPU", 0))
    if device == "mps" or (device == "cuda" and not gpus) or not cpus:
        raise CoLMLMError(f"The Ray cluster has no free {device} device. Add one, or give another --device.")
    if gpus:  # with more shards than GPUs, they take turns
        return Cluster(workers or gpus, max(1, min(one["CPU"] // one["GPU"] for one in nodes if one.get("GPU"))), 1)
    workers = workers or max(1, int(cpus // _CPUS_A_WORKER))
    return Cluster(workers, max(1, min(cpus // workers, max(one.get("CPU", 0) for one in nodes))), 0)


@contextmanager
def connect(workers: int | None, device: str) -> Iterator[Cluster]:
    """The cluster at RAY_ADDRESS, else one on this machine that listens on loopback alone."""
    from unittest import mock  # it brings asyncio, which no other command needs

    address = os.environ.get("RAY_ADDRESS") or "local"
    if address.startswith("ray://"):
        raise CoLMLMError("Ray Data does not work through ray://. Run this on a node of the cluster, or as a Ray job.")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _QUIET | (_LOOPBACK if address == "local" else {})))
        try:
            import ray
            import ray.data
        except ImportError:
            raise CoLMLMError('--engine ray needs Ray Data. Run: pip install "colmlm-hf[ray]"') from None
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its notices, such as that of a dead worker
        stack.callback(ray.shutdown)
        try:
            # Even with the dashboard and usage reports off, that server asks the clouds' metadata services.
            with mock.patch("ray._private.node.Node.start_api_server"):
                options = {"include_dashboard": False} if address == "local" else {}
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise CoLMLMError(f"Cannot use Ray at {address!r}: {first_line(error)}. Check RAY_ADDRESS.") from error
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        ray.data.DataContext.get_current().enable_progress_bars = False
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield _plan(ray.cluster_resources(), nodes, workers, device)
