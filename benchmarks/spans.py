"""Span annotators against a corpus's own spans: python benchmarks/spans.py CORPUS.jsonl [--models starter rules]"""

import argparse
import json
import time
from pathlib import Path

from measuring import hardware

from colmlm_hf import SpanAnnotator
from colmlm_hf.annotation.rules import RULES, RuleAnnotator
from colmlm_hf.annotation.scores import span_scores
from colmlm_hf.corpus.documents import Document
from colmlm_hf.indexing.readers import read_documents


def spans_of(document: Document) -> list[tuple[int, int]]:
    return [(fact.start, fact.end) for fact in document.facts or ()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--models", nargs="+", default=["starter", RULES])
    arguments = parser.parse_args()
    documents = read_documents([arguments.corpus])
    for name in arguments.models:
        annotator = RuleAnnotator() if name == RULES else SpanAnnotator(name)
        annotator.annotate(documents[:1])  # loads it
        start = time.perf_counter()
        found = [spans_of(outcome.document) for outcome in annotator.annotate(documents)]
        figures = {
            "documents_a_second": len(documents) / (time.perf_counter() - start),
            "spans_a_document": sum(map(len, found)) / len(documents),
            **span_scores(zip(found, map(spans_of, documents), strict=True)),
        }
        rounded = {name: round(value, 3) for name, value in figures.items()}
        print(json.dumps({"spans": name, **rounded, "hardware": hardware()}), flush=True)


if __name__ == "__main__":
    main()
