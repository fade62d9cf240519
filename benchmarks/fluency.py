"""Perplexity with lookups off, against the backbone's: python benchmarks/fluency.py PAGES SEED

The web pages and the seed corpus are those that the starter's corpus was made from. The pages that it took are skipped.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from measuring import hardware
from peers import BACKBONE
from transformers import AutoModelForCausalLM

from colmlm_hf.corpus.markup import start_ids, text_ids
from colmlm_hf.indexing.readers import read_documents
from colmlm_hf.modeling.loading import load_model
from colmlm_hf.resources import STARTER
from colmlm_hf.training.starter_data.build import web_pages

_TOKENS = 384


@torch.inference_mode()
def perplexity(model: torch.nn.Module, rows: list[list[int]], masked: list[int]) -> float:
    total = 0.0
    for ids in map(torch.tensor, rows):
        logits = model(input_ids=ids[None]).logits[0, :-1].float()
        logits[:, masked] = -torch.inf
        total += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item()
    return math.exp(total / sum(len(ids) - 1 for ids in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", type=Path)
    parser.add_argument("seed")
    parser.add_argument("--model", default=STARTER)
    options = parser.parse_args()
    model, tokenizer = load_model(options.model, dtype="float32")
    pages = web_pages(options.pages, read_documents(options.seed))[1]
    rows = [(start_ids(tokenizer) + text_ids(tokenizer, page.text))[:_TOKENS] for page in pages]
    ours = perplexity(model, rows, list(model.config.control_ids))
    plain = perplexity(AutoModelForCausalLM.from_pretrained(BACKBONE, dtype="float32"), rows, [])
    figures = {"pages": len(rows), "tokens": sum(map(len, rows)), "lookups_off": ours, "backbone": plain}
    print(json.dumps({**figures, "ratio": ours / plain, "hardware": hardware()}))


if __name__ == "__main__":
    main()
