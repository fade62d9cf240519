"""Indexing against the backbone's bare forward pass: python benchmarks/indexing_speed.py DOCUMENTS.jsonl

The two take turns on each part of the documents, so that a machine whose speed drifts slows both alike. Indexing is
all of `add_documents`: spans, tokenizing, the model, pooling and writing. The bare pass gets the same tokens ready
made, in full rows, with no mask and no LM head. Finding the spans is also timed alone.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from measuring import hardware

from colmlm_hf import KnowledgeBase, load_starter
from colmlm_hf.corpus.markup import text_ids
from colmlm_hf.indexing.adding import to_store
from colmlm_hf.indexing.keys import passages_of
from colmlm_hf.indexing.readers import read_documents
from colmlm_hf.modeling.key_space import recipe_of

ROWS, WIDTH, PART = 4, 256, 50


@torch.no_grad()
def bare_forward(backbone: torch.nn.Module, ids: torch.Tensor) -> float:
    start = time.perf_counter()
    for batch in ids.split(ROWS * WIDTH):
        backbone(batch.view(ROWS if len(batch) == ROWS * WIDTH else 1, -1), use_cache=False).last_hidden_state[
            0, 0
        ].cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path)
    parser.add_argument("--limit", type=int, help="take only the first so many documents")
    parser.add_argument("--keep", type=Path, help="keep the base in this new folder")
    parser.add_argument("--spans", default="starter", help="as for `colmlm index`")
    arguments = parser.parse_args()
    documents = read_documents([arguments.documents])[: arguments.limit]
    model, tokenizer = load_starter(device="auto", dtype="auto")
    indexing = bare = finding = 0.0
    tokens = 0
    with tempfile.TemporaryDirectory() as folder:
        base = KnowledgeBase.create(arguments.keep or folder, model, tokenizer)
        base._encoder().with_spans(documents[:1], arguments.spans)  # loads the annotator
        for first in range(0, len(documents), PART):
            part = documents[first : first + PART]
            start = time.perf_counter()
            spanned = base._encoder().with_spans(part, arguments.spans)
            finding += time.perf_counter() - start
            passages = [one for row in spanned for one in passages_of(model, tokenizer, recipe_of(base), to_store(row))]
            runs = [ids for passage in passages for _, ids in [(0, passage.ids), *passage.branches]]
            stream = torch.tensor([token for ids in runs for token in ids], device=model.device)
            tokens += len(stream)
            bare += bare_forward(model.model, stream)
            start = time.perf_counter()
            base.add_documents(part, spans=arguments.spans)
            indexing += time.perf_counter() - start
    figures = {
        "documents": len(documents),
        "plain_tokens": sum(len(text_ids(tokenizer, f"{one.title}\n\n{one.text}")) for one in documents),
        "tokens_read": tokens,
        "indexing_seconds": round(indexing, 1),
        "bare_forward_seconds": round(bare, 1),
        "ratio": round(indexing / bare, 3),
        "spans_seconds": round(finding, 1),
        "ratio_without_spans": round((indexing - finding) / bare, 3),
        "hardware": hardware(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
