"""What the benchmarks share. Unix only, for its process accounting."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def hardware(used: str = "auto") -> str:
    import torch

    from colmlm_hf.modeling.devices import choose_device, choose_dtype

    device = choose_device(used)
    name = torch.cuda.get_device_name() if device.type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {vectors}, {torch.get_num_threads()} threads, {choose_dtype('auto', device)}"


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def in_turns(systems: Mapping[str, Callable[[Any], Any]], items: Iterable[Any]) -> dict[str, list[float]]:
    """Each system's seconds for each item. They take turns, so that a machine whose speed drifts slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in systems}
    for item in items:
        for name, system in systems.items():
            times[name].append(seconds(system, item))
    return times


def run_colmlm(saved: Path, *arguments: Any) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """A command's JSON rows, and its wall time and peak memory; from the file `saved` if it has run before."""
    if not saved.exists():
        start = time.perf_counter()
        command = [sys.executable, "-m", "colmlm_hf.cli", *map(str, arguments), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            rows = [json.loads(line) for line in process.stdout or ()]
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"`colmlm {arguments[0]}` failed.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        saved.write_text(
            json.dumps([rows, {"seconds": time.perf_counter() - start, "peak_gb": peak}]), encoding="utf-8"
        )
    rows, cost = json.loads(saved.read_bytes())
    return rows, cost


def peak_gb() -> float:
    """This process's largest resident size, with mapped files. Not `getrusage`, which starts from its parent's."""
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
    return round(int(line.split()[1]) * 1024 / 1e9, 2)
