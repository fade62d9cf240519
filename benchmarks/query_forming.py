"""The time to form a query, by the paper's appendix B.2: python benchmarks/query_forming.py CORPUS

At each fact of an annotated corpus, with the context already read, Co-LMLM reads <FACT>, and Asker decodes a question
and encodes it. There is no search. The weights are random, so each of Asker's steps is made to choose the next token
of the corpus's question. The fixed overhead is what the same calls take on a model that is 16 wide, and for the
encoder what one question takes beyond its share of a batch of 32.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from measuring import hardware, seconds
from torch import Tensor

from colmlm_hf import CoLMLMForCausalLM, CoLMLMTrainingArguments
from colmlm_hf.corpus.documents import Document
from colmlm_hf.generation.engines.flat import torch_engine
from colmlm_hf.generation.methods.written import write_queries
from colmlm_hf.indexing.readers import read_documents
from colmlm_hf.modeling.devices import choose_device, choose_dtype
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.states import make_queries
from colmlm_hf.modeling.switching import switch_method
from colmlm_hf.modeling.text_encoder import TextEncoder
from colmlm_hf.training.pieces import PieceEncoder

_NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
_BATCH = 32


class Former:
    def __init__(self, method: str, options: argparse.Namespace, **shape: Any) -> None:
        model, self.tokenizer = CoLMLMForCausalLM.from_architecture(options.architecture, **shape)
        encoder = options.text_encoder if method == "asker" else None
        args = CoLMLMTrainingArguments("unused", method=method, text_encoder=encoder, report_to="none")
        switch_method(model, self.tokenizer, args)
        device = choose_device(options.device)
        self.model: Any = model.to(device, choose_dtype(options.dtype, device))
        self.encode = PieceEncoder(self.tokenizer, model.config, args)

    def sites(self, documents: list[Document]) -> Iterator[dict[str, Any]]:
        for piece in (piece for document in documents for piece in self.encode(document)):
            engine, ids = torch_engine(self.model, 1), piece.passage.ids
            for place in filter(None, piece.passage.keys):
                engine.outcomes({0: ids[:place]}, {0: 1}, [0])[0][0].cpu()  # the copy waits for the device
                yield (self._ask if self.model.config.method == "asker" else self._read)(engine, ids, place)

    def _read(self, engine: Any, ids: list[int], place: int) -> dict[str, Any]:
        def form() -> None:
            state = engine.outcomes({0: ids[: place + 1]}, {0: 1}, [0])[0][0][None]
            make_queries(self.model, self.tokenizer, KeyRecipe(), state, [""])

        return {"ms": 1000 * seconds(form), "context_tokens": place}

    def _ask(self, engine: Any, ids: list[int], place: int) -> dict[str, Any]:
        def read(streams: Mapping[int, list[int]]) -> Tensor:
            logits = engine.next_logits(streams)
            logits[0, ids[len(streams[0])]] = 1e4
            return logits

        written: list[Any] = []
        streams = {0: ids[: place + 1]}
        took = seconds(lambda: written.extend(write_queries(self.model.config, self.tokenizer, read, streams)))
        return {"ms": 1000 * took, "context_tokens": place, "steps": len(written[0].ids), "text": written[0].text}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--architecture", default="SmolLM2-360M")
    parser.add_argument("--text-encoder")
    parser.add_argument("--sites", type=int, default=300, help="The paper has about 1,500.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    documents = read_documents(options.corpus)
    formers = {
        f"{method}{kind}": Former(method, options, **shape)
        for method in ("colmlm", "asker")
        for kind, shape in (("", {}), (" overhead", {**_NARROW, "head_dim": 16}))
    }
    sites = defaultdict(list)
    for turn in islice(zip(*(former.sites(documents) for former in formers.values()), strict=False), options.sites):
        for name, site in zip(formers, turn, strict=True):
            sites[name].append(site)
    ms = {name: median(site["ms"] for site in own) for name, own in sites.items()}

    asker, texts = formers["asker"].model, [site["text"] for site in sites["asker"]]
    encoder = TextEncoder.of(asker.config, asker.device)
    ms["encoder"] = 1000 * median(seconds(encoder, [text]) for text in texts)
    batches = [(texts * 2)[first : first + _BATCH] for first in range(0, len(texts), _BATCH)]
    further = (1000 * median(seconds(encoder, batch) for batch in batches) - ms["encoder"]) / (_BATCH - 1)
    ms["encoder overhead"] = ms["encoder"] - further
    net = {name: ms[name] - ms[f"{name} overhead"] for name in ("colmlm", "asker", "encoder")}
    result: dict[str, Any] = {"sites": len(texts), "asker_steps": median(site["steps"] for site in sites["asker"])}
    result["context_tokens"] = {
        name: median(one["context_tokens"] for one in sites[name]) for name in ("colmlm", "asker")
    }
    for kind, times in (("wall", ms), ("less_overhead", net)):
        result[kind] = {name: round(times[name], 2) for name in net}
        result[kind]["ratio"] = round((times["asker"] + times["encoder"]) / times["colmlm"], 1)
    print(json.dumps({**result, "dtype": str(asker.dtype), "hardware": hardware(options.device)}))


if __name__ == "__main__":
    main()
