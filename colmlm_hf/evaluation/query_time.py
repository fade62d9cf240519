"""The time to form one query, at the marked spans and with their context already read (the paper's appendix B.2)."""

import platform
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from statistics import median

import torch

from colmlm_hf.corpus.markup import decode, visible_ids
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import intervals
from colmlm_hf.evaluation.corpora import CorpusTask, windows
from colmlm_hf.evaluation.options import Outcome
from colmlm_hf.evaluation.runs import Result, Run
from colmlm_hf.evaluation.system import System
from colmlm_hf.generation.engines.flat import torch_engine
from colmlm_hf.modeling.keys import KeyRecipe
from colmlm_hf.modeling.states import make_queries

_SITES = 1500


class QueryTime(CorpusTask):
    uses_base = spreads = False

    def settings(self, system: System) -> Result:
        if not system.looks_up:
            raise CoLMLMError("A plain or Standard model forms no queries. Give a Co-LMLM.")
        device = system.model.device
        cpu = f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()}, {torch.get_num_threads()} threads"
        return {
            **super().settings(system),
            "key_recipe": asdict(KeyRecipe.named("paper")) if self.options.preset else system.model.config.key_recipe,
            "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        }

    def _sites(self, system: System, settings: Result) -> Iterator[Result]:
        recipe, control = KeyRecipe(**settings["key_recipe"]), system.control
        for bare in self.data.examples:
            for passage in windows(system, self.annotated(system, [bare], settings)[0], settings["max_length"]):
                engine = torch_engine(system.model, 1)
                for place in (place for place, token in enumerate(passage.ids) if token == control.fact and place):
                    engine.outcomes({0: passage.ids[:place]}, {0: 1}, [0])[0][0].cpu()  # the copy waits for the device
                    context = decode(system.tokenizer, visible_ids(passage.ids[:place], control))
                    began = time.perf_counter()
                    state = engine.outcomes({0: passage.ids[: place + 1]}, {0: 1}, [0])[0][0][None]
                    make_queries(system.model, system.tokenizer, recipe, state, [context])
                    yield {"id": bare.id, "context_tokens": place, "ms": 1000 * (time.perf_counter() - began)}

    @torch.no_grad()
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
        figures["context_tokens"] = median(site["context_tokens"] for site in sites)
        documents = len({site["id"] for site in sites})
        return Outcome(documents, figures, {"query_ms": intervals.by_bootstrap(median, times)}, sites)
