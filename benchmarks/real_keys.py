"""What approximate indexes cost on a model's real keys: python benchmarks/real_keys.py KB QUESTIONS.jsonl

KB is an exact base, and QUESTIONS has `question` and `answers`. Copies of the base get the kinds of index that larger
bases get, and their best fact and their decision between hit and miss are compared with the exact base's.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
from measuring import hardware, read_rows
from question_sets import is_right

from colmlm_hf import KnowledgeBase
from colmlm_hf.knowledge.kinds import binary_kind, quantized_kind
from colmlm_hf.modeling.ranker import best_facts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kb", type=Path)
    parser.add_argument("questions", type=Path)
    arguments = parser.parse_args()
    probes, exact = read_rows(arguments.questions), KnowledgeBase.from_pretrained(arguments.kb)
    model, _ = exact.load_model(device="auto", dtype="auto")
    questions = [one["question"] for one in probes]
    queries, threshold = exact._encoder().queries(questions), exact._encoder().threshold()
    truth = [best for (best,) in best_facts(model, exact, queries, questions, 1, are_questions=True)]

    def report(name: str, folder: Path, nprobe: int | None = None) -> None:
        base = KnowledgeBase.from_pretrained(folder, nprobe=nprobe)
        found = [best for (best,) in best_facts(model, base, queries, questions, 1, are_questions=True)]
        pairs = list(zip(found, truth, strict=True))
        errors = [one.score - true.score for one, true in pairs if one.fact_id == true.fact_id]
        answers = [one.value if one.score >= threshold else None for one in found]
        figures = {
            "recall_at_1": mean(one.fact_id == true.fact_id for one, true in pairs),
            "same_hit_or_miss": mean((one.score >= threshold) == (true.score >= threshold) for one, true in pairs),
            "score_bias": mean(errors),
            "score_spread": float(np.std(errors)),
            "questions_right": mean(
                is_right(one, probe["answers"]) for one, probe in zip(answers, probes, strict=True)
            ),
        }
        row = {"index": name, "nprobe": nprobe, **{key: round(value, 3) for key, value in figures.items()}}
        print(json.dumps({**row, "facts": len(exact), "hardware": hardware()}), flush=True)

    report("exact", arguments.kb)
    quantized = quantized_kind(len(exact), exact.manifest.dimension)
    binary = binary_kind(len(exact))
    with tempfile.TemporaryDirectory() as work:
        for name, options in [(binary, {"index_factory": binary}), (f"{quantized}, quantized", {"quantize": True})]:
            exact.save_pretrained(Path(work) / name)
            KnowledgeBase.from_pretrained(Path(work) / name).compact(**options)  # type: ignore[arg-type]
            for nprobe in (None, 6):  # six of 256 lists is the share that is read at a million facts
                report(name, Path(work) / name, nprobe)


if __name__ == "__main__":
    main()
