"""The starter's speed as ratios to its peers: python benchmarks/speed.py DATA KB [--llama-bench PROGRAM]

DATA is as for answers.py, and KB the base of its leads that answers.py leaves. Each part prints one JSON row.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median
from typing import Any

import peers
import speed_decoding
import speed_indexing
import torch
from measuring import hardware, in_turns
from question_sets import is_right, leads

from colmlm_hf import KnowledgeBase, load_gguf
from colmlm_hf.native.folder import save_gguf

PARTS = ("decoding", "lookup", "ask", "quantized", "indexing", "start", "compiled")
DEVICE_PARTS = ("lookup", "indexing", "compiled")
_ASKED, _GENERATED, _STARTS = 40, 6, 5


class Race:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.data = options, folder, leads(options.data)
        self.base, self.starts = KnowledgeBase.from_pretrained(options.kb), [probe.start for probe in self.data.probes]
        self.model, self.tokenizer = self.base.load_model(options.device, "auto")

    @cached_property
    def native(self) -> Any:
        """None without the `llama` extra."""
        if not find_spec("llama_cpp"):
            return None
        save_gguf(KnowledgeBase.from_pretrained(self.options.kb).load_model()[0], self.tokenizer, self.folder)
        return load_gguf(self.folder)[0]

    def decoding(self) -> dict[str, Any]:
        program = self.options.llama_bench
        bench = partial(speed_decoding.llama_bench, program, self.folder / "model.gguf") if program else None
        return speed_decoding.decoding(self.model, self.tokenizer, self.base, self.starts, self.native, bench)

    def lookup(self) -> dict[str, Any]:
        text = "\n\n".join(document.text for document in self.data.documents[:100])
        return speed_decoding.long_lookup(self.model, self.tokenizer, self.base, text, self.starts)

    def ask(self) -> dict[str, Any]:
        retrieve = peers.bm25(list(peers.passages(self.data.documents)))
        systems = {"ours": partial(self.model.ask, knowledge_base=self.base)}
        systems["bm25-reader"] = partial(peers.afresh, peers.with_reader(retrieve))
        if self.native is not None:
            systems["llama.cpp"] = partial(self.native.ask, knowledge_base=self.base)
        asked = [[probe.question] for probe in random.Random(1).sample(self.data.probes, _ASKED)]
        ms = {name: 1000 * median(own) for name, own in in_turns(systems, asked).items()}
        rag = in_turns({"ours": systems["ours"], "rag": peers.with_backbone(retrieve, True)}, asked[:_GENERATED])
        ratios = {"faster_than_reader": ms["bm25-reader"] / ms["ours"]}
        ratios["faster_than_rag"] = median(rag["rag"]) / median(rag["ours"])
        return {"ms": ms | {"bm25-rag": 1000 * median(rag["rag"])}, **ratios}

    def quantized(self) -> dict[str, Any]:
        """Whether 8-bit queries find the keys that torch made."""
        probes, questions = self.data.probes, [probe.question for probe in self.data.probes]
        results = {
            name: one.ask(questions, self.base) for name, one in {"ours": self.model, "llama.cpp": self.native}.items()
        }
        right = {
            name: mean(is_right(result.answer, probe.answers) for result, probe in zip(own, probes, strict=True))
            for name, own in results.items()
        }
        same = mean(
            one.lookups[0].fact_id == other.lookups[0].fact_id for one, other in zip(*results.values(), strict=True)
        )
        return {"right": right, "same_fact": same}

    def indexing(self) -> dict[str, Any]:
        return speed_indexing.indexing(self.model, self.tokenizer, self.data.documents[: self.options.documents])

    def start(self) -> dict[str, Any]:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiles what it installs, but not a clone
        command = [sys.executable, "-m", "colmlm_hf.cli"]
        commands = {"import": [sys.executable, "-c", "import transformers, torch"], "help": [*command, "--help"]}
        commands["info"] = [*command, "kb", "info", "--kb", str(self.options.kb)]
        systems = {
            name: lambda _, own=own: subprocess.run(own, check=True, capture_output=True)
            for name, own in commands.items()
        }
        times = {name: median(own) for name, own in in_turns(systems, range(_STARTS)).items()}
        return {"seconds": times, **{f"{name}_over_import": times[name] / times["import"] for name in ("help", "info")}}

    def compiled(self) -> dict[str, Any]:
        options = self.options
        return speed_decoding.compiled(self.tokenizer, options.architecture, options.device, self.data.documents[:20])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("kb", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all that suit the device")
    parser.add_argument("--llama-bench", help="the program, as from conda-forge's llama.cpp")
    parser.add_argument("--documents", type=int, default=100, help="to index")
    parser.add_argument("--device", default="cpu", help=f"for {DEVICE_PARTS}")
    parser.add_argument("--architecture", default="SmolLM2-360M", help="of the part compiled")
    options = parser.parse_args()
    on_cpu = [part for part in PARTS[:-1] if part != "quantized" or find_spec("llama_cpp")]
    options.parts = options.parts or (on_cpu if options.device == "cpu" else DEVICE_PARTS)
    if options.device != "cpu" and not set(options.parts) <= set(DEVICE_PARTS):
        parser.error(f"The peers of the other parts run on the CPU. With --device, choose among {DEVICE_PARTS}.")
    if (options.llama_bench or "quantized" in options.parts) and not find_spec("llama_cpp"):
        parser.error("--llama-bench and the part quantized need the extra `llama`.")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        race = Race(options, Path(folder))
        for part in options.parts:
            row = json.dumps({"part": part, **getattr(race, part)(), "hardware": hardware(options.device)})
            print(json.dumps(json.loads(row, parse_float=lambda text: round(float(text), 3))), flush=True)


if __name__ == "__main__":
    main()
