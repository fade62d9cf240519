"""T-REx's evidence sentences as documents, each under its subject's name: python benchmarks/trex_evidence.py TREX OUT

It writes the sentence that each prompt begins, and with --people every sentence about those people too.
"""

import argparse
import json
from pathlib import Path

from colmlm_hf.evaluation.probes import evidences_of, prompt_evidence, trex_rows
from colmlm_hf.evaluation.sources import text
from colmlm_hf.indexing.readers import read_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trex", type=Path, help="LAMA's folder, with a file for each relation.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--people", type=Path, help="Names, one on each line.")
    args = parser.parse_args()
    people = set(read_text(args.people).splitlines()) if args.people else set()
    documents = {
        (subject, text(one, "masked_sentence").replace("[MASK]", text(one, "obj_surface"))): None
        for row in trex_rows(args.trex)
        for subject in [text(row, "sub_label")]
        for one in (evidences_of(row) if subject in people else filter(None, [prompt_evidence(row)]))
    }
    lines = (json.dumps({"title": title, "text": sentence}) + "\n" for title, sentence in documents)
    args.out.write_text("".join(lines), encoding="utf-8")
    print(f"{len(documents)} sentences")


if __name__ == "__main__":
    main()
