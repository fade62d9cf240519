"""The leads1k measure, through the `colmlm` command: python benchmarks/leads1k.py DATA --work runs/leads1k

DATA holds documents.jsonl and questions.jsonl. Each command's output is kept under --work, and a second run picks up
where the first stopped.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import mean
from typing import Any

from measuring import hardware, read_rows, run_colmlm

from colmlm_hf import KnowledgeBase


def is_right(output: str | None, answers: list[str]) -> bool:
    """The paper's rule: an answer occurs, ignoring case, in the first 100 characters."""
    return any(answer.lower() in (output or "")[:100].lower() for answer in answers)


class Measure:
    def __init__(self, data: Path, work: Path, model: str | None, spans: str | None) -> None:
        self.spans = ["--spans", spans] if spans else []
        self.data, self.work, self.model = data, work, ["--model", model] if model else []
        self.probes = read_rows(data / "questions.jsonl")
        work.mkdir(parents=True, exist_ok=True)
        rows = [{"question": probe["question"], "prompt": probe["sentence_start"]} for probe in self.probes]
        (work / "probes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    def index(self, recipe: str) -> dict[str, Any]:
        preset = ["--preset", "paper"] if recipe == "paper" else []
        command = "index", self.data / "documents.jsonl", "--kb", self.work / recipe, *preset, *self.model, *self.spans
        (report,), cost = run_colmlm(self.work / f"{recipe}-index.json", *command)
        return {"facts": report["facts"], "index_seconds": cost["seconds"], "index_peak_gb": cost["peak_gb"]}

    def run(self, command: str, base: str, *flags: str) -> list[dict[str, Any]]:
        saved = self.work / f"{'-'.join([base, command, *flags[1:]])}.json"
        return run_colmlm(saved, command, "--kb", self.work / base, "--input", self.work / "probes.jsonl", *flags)[0]

    def share_right(self, outputs: list[str | None]) -> float:
        return mean(is_right(output, probe["answers"]) for output, probe in zip(outputs, self.probes, strict=True))

    def questions(self, recipe: str) -> dict[str, float]:
        answers = [row["answer"] for row in self.run("ask", recipe)]
        values: dict[str, list[str]] = {}
        for fact in KnowledgeBase.from_pretrained(self.work / recipe).list_facts():
            values.setdefault(fact.document_id, []).append(fact.value)
        return {
            "questions_right": self.share_right(answers),
            "questions_answered": mean(answer is not None for answer in answers),
            "mean_answer_words": mean([len(answer.split()) for answer in answers if answer] or [0]),
            "some_span_is_right": mean(
                any(is_right(value, probe["answers"]) for value in values.get(probe["document_id"], []))
                for probe in self.probes
            ),
        }

    def abstention(self, recipe: str) -> dict[str, float]:
        """A key depends on its own document alone, so deleting the probed ones equals never indexing them."""
        folder = self.work / f"{recipe}-without"
        shutil.rmtree(folder, ignore_errors=True)
        base = KnowledgeBase.from_pretrained(shutil.copytree(self.work / recipe, folder))
        for document_id in {probe["document_id"] for probe in self.probes}:
            base.delete(document_id=document_id)
        return {"no_answer_without_documents": mean(row["answer"] is None for row in self.run("ask", folder.name))}

    def sentence_starts(self, recipe: str, *flags: str) -> dict[str, float]:
        rows = self.run("generate", recipe, *flags)
        return {
            "sentence_starts_right": self.share_right([row["text"] for row in rows]),
            "looked_up_at_once": mean(any(lookup["position"] == 0 for lookup in row["lookups"]) for row in rows),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/leads1k"))
    parser.add_argument("--model", help="by default the starter")
    parser.add_argument("--spans", help="as for `colmlm index`")
    parser.add_argument(
        "--systems", nargs="+", choices=["starter", "paper", "off"], default=["starter", "paper", "off"]
    )
    arguments = parser.parse_args()
    measure = Measure(arguments.data, arguments.work, arguments.model, arguments.spans)

    def report(system: str, figures: dict[str, float]) -> None:
        rounded = {name: round(value, 3) for name, value in figures.items()}
        print(json.dumps({"system": system, **rounded, "hardware": hardware()}), flush=True)

    for recipe in (system for system in arguments.systems if system != "off"):
        figures = measure.index(recipe) | measure.questions(recipe) | measure.abstention(recipe)
        report(f"{recipe} keys", figures | measure.sentence_starts(recipe))
    if "off" in arguments.systems:
        measure.index("starter")
        report("lookups off", measure.sentence_starts("starter", "--lookup", "off"))


if __name__ == "__main__":
    main()
