"""Peak memory of `colmlm annotate` on some documents and on ten times as many:

python benchmarks/annotate_memory.py DOCUMENTS.jsonl [--documents 64] [--suffix .jsonl] [flags for annotate]
"""

import argparse
import json
import tempfile
from itertools import cycle, islice
from pathlib import Path

from measuring import hardware, read_rows, run_colmlm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source", type=Path)
    parser.add_argument("--documents", type=int, default=64)
    parser.add_argument("--suffix", default=".jsonl")
    arguments, flags = parser.parse_known_args()
    rows, peaks = read_rows(arguments.source), []
    for count in (arguments.documents, 10 * arguments.documents):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            with (folder / "in.jsonl").open("w", encoding="utf-8") as file:
                for number, row in enumerate(islice(cycle(rows), count)):  # numbered, so that no result is reused
                    print(json.dumps({"title": f"{row.get('title', '')} {number}", "text": row["text"]}), file=file)
            command = "annotate", folder / "in.jsonl", "--out", folder / f"out{arguments.suffix}", *flags
            (result,), cost = run_colmlm(folder / "saved.json", *command)
        peaks.append(cost["peak_gb"])
        figures = {name: round(value, 3) for name, value in cost.items()}
        print(json.dumps({"documents": count, "facts": result["facts"], **figures}), flush=True)
    print(json.dumps({"ratio": round(peaks[1] / peaks[0], 3), "hardware": hardware()}))


if __name__ == "__main__":
    main()
