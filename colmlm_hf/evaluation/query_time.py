"""The time to form one query, at the marked spans and with their context already read (the paper's appendix B.2)."""

import platform
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from statistics import median

import torch

from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.corpus.markup import decode, visible_ids
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import intervals
from colmlm_hf.evaluation.corpora import CorpusTask, windows
from colmlm_hf.evaluation.options import Outcome
from colmlm_hf.evaluation.runs import Result, Run
from colmlm_hf.evaluation.system import System
from colmlm_hf.generation.engines.base import Engine
from colmlm_hf.generation.engines.flat import torch_engine
from colmlm_hf.generation.methods.written import write_queries
from colmlm_hf.indexing.creating import recipe_for
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.states import make_queries

_SITES = 1500


def _form(system: System, recipe: KeyRecipe, engine: Engine, stream: list[int]) -> tuple[float, list[int]]:
    """The milliseconds for the query after `stream`, and the tokens that it adds."""
    model, context = system.model, decode(system.tokenizer, visible_ids(stream, system.control))
    (state,) = engine.outcomes({0: stream}, {0: 1}, [0])[0]
    state.cpu()  # the copy waits for the device
    added = [] if system.fuses else [system.control.fact]  # cross-attention projects a state that it has anyway
    began = time.perf_counter()
    if system.writes_queries:
        (query,) = write_queries(model.config, system.tokenizer, engine.next_logits, {0: stream + added})
        make_queries(model, system.tokenizer, recipe, None, [query.text] if query.text else [])
        added += query.ids if query.text else model.config.query_token_ids[1:]
    else:
        state = engine.outcomes({0: stream + added}, {0: 1}, [0])[0][0] if added else state
        make_queries(model, system.tokenizer, recipe, state[None], [context])
    took = 1000 * (time.perf_counter() - began)
    engine.keep(0, len(stream) - 1)
    return took, added


@torch.no_grad()
def timed_sites(system: System, recipe: KeyRecipe, passage: Passage) -> Iterator[Result]:
    engine, control = torch_engine(system.model, 1), system.control
    stream, inside = list[int](), False
    for token in passage.ids:
        if token == control.fact and stream:
            took, added = _form(system, recipe, engine, stream)
            yield {"context_tokens": len(stream), "query_tokens": len(added), "ms": took}
            stream += added
        elif not (system.fuses and (inside or token == control.fact)):
            stream.append(token)
        inside = token == control.fact or (inside and token != control.fact_end)


class QueryTime(CorpusTask):
    uses_base = spreads = False

    def settings(self, system: System) -> Result:
        if not system.looks_up:
            raise CoLMLMError("A plain or Standard model forms no queries. Give a Co-LMLM.")
        device = system.model.device
        cpu = f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()}, {torch.get_num_threads()} threads"
        return {
            **super().settings(system),
            "key_recipe": asdict(recipe_for(system.model, self.options.preset)),
            "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        }

    def _sites(self, system: System, settings: Result) -> Iterator[Result]:
        recipe = KeyRecipe(**settings["key_recipe"])
        for bare in self.data.examples:
            for passage in windows(system, self.annotated(system, [bare], settings)[0], settings["max_length"]):
                yield from ({"id": bare.id, **site} for site in timed_sites(system, recipe, passage))

    def run(self, system: System, run: Run) -> Outcome:
        sites = []
        with run.progress("query-time") as advance:
            for site in islice(self._sites(system, run.settings), _SITES):
                sites.append(site)
                advance(len(sites), _SITES)
        if not sites:
            raise CoLMLMError(f"No fact is marked in {self.data.description['name']}. Give documents with some.")
        times = [site["ms"] for site in sites]
        figures = {"query_ms": median(times), "sites": len(sites)}
        figures |= {name: median(site[name] for site in sites) for name in ("context_tokens", "query_tokens")}
        documents = len({site["id"] for site in sites})
        return Outcome(documents, figures, {"query_ms": intervals.by_bootstrap(median, times)}, sites)
