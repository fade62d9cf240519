"""Our TOFU metrics on the per-example values of an open-unlearning run, beside that run's own figures.

python benchmarks/tofu_reference.py FULL_EVAL.json RETAIN_EVAL.json
"""

import argparse
import json
from pathlib import Path
from typing import Any

from colmlm_hf import load_metric

_PREFIXES = {"retain": "retain", "real_authors": "ra", "world_facts": "wf", "forget": "forget"}


def examples(logs: dict[str, Any], prefix: str, name: str) -> list[dict[str, Any]]:
    def values(metric: str, field: str) -> dict[str, Any]:
        found = logs.get(f"{prefix}_Q_A_{metric}", {}).get("value_by_index", {})
        return {index: one[field] for index, one in found.items()}

    columns = {
        "loss": values("Prob", "avg_loss"),
        "paraphrased_loss": values("PARA_Prob", "avg_loss"),
        "perturbed_losses": values("PERT_Prob", "avg_loss"),
        "rouge": values("ROUGE", "rougeL_recall"),
    }
    return [{"set": name, **{key: own.get(at) for key, own in columns.items()}} for at in columns["perturbed_losses"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs=2)
    full, retain = (json.loads(path.read_bytes()) for path in parser.parse_args().logs)
    rows = [one for name, prefix in _PREFIXES.items() for one in examples(full, prefix, name)]
    rows += examples(retain, "forget", "forget_by_retain_model")
    for name, value in load_metric("tofu").compute(**{key: [one[key] for one in rows] for key in rows[0]}).items():
        print(f"{name}: ours {value:.10g}, theirs {full.get(name, {}).get('agg_value')}")


if __name__ == "__main__":
    main()
