"""The decoding loop, which ties rows, an engine and a method together."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from colmlm_hf.generation.engines.base import Engine
from colmlm_hf.generation.logits_processor import FactLogitsProcessor
from colmlm_hf.generation.lookahead import Lookahead
from colmlm_hf.generation.methods.base import Method
from colmlm_hf.generation.rows import Row


class DecodingLoop:
    """Each step adds one visible token to every unfinished row, after at most one lookup for that row.

    So processors, criteria and streamers get the same rectangle of ids as from stock `generate`, with no blocks in it.
    """

    def __init__(
        self,
        rows: list[Row],
        engine: Engine,
        method: Method,
        guard: FactLogitsProcessor,
        processors: LogitsProcessorList,
        settings: GenerationConfig,
    ) -> None:
        self.rows, self.engine, self.method = rows, engine, method
        self.guard, self.processors, self.settings = guard, processors, settings
        self.scores: tuple[Tensor, ...] = ()
        self.logits: tuple[Tensor, ...] = ()

    def run(self, visible: Tensor, criteria: StoppingCriteriaList, pad: int, eos: list[int], streamer: Any) -> Tensor:
        """Decode after the prompts `visible` [batch, length]; returns the new visible ids."""
        prompt_length, settings = visible.shape[1], self.settings
        most_tokens = settings.max_length - prompt_length
        self.ahead: Lookahead = (self.method.reader or Lookahead)(
            self.engine, self.method, self.rows, most_tokens, not settings.do_sample, settings.use_cache is not False
        )
        logits = self.ahead.logits(self._live()).to(visible.device)  # [batch, vocabulary]
        if forced := [index for index, row in enumerate(self.rows) if row.opens_with_lookup]:
            self._look_up(forced, visible, logits, {})
        while self._live():
            scores, tokens = self._choose(visible, logits)
            complete = self.method.opens_lookup(torch.cat([visible, tokens[:, None]], 1))
            chosen, complete = torch.stack([tokens, complete]).tolist()
            if asking := [index for index in self._live() if complete[index]]:
                self._look_up(asking, visible, logits, {index: chosen[index] for index in self._live()})
                second_scores, second_tokens = self._choose(visible, logits)
                scores[asking], tokens[asking] = second_scores[asking], second_tokens[asking]
                chosen = tokens.tolist()
            if not self._live():
                break

            chosen = [pad if row.stop_reason else token for row, token in zip(self.rows, chosen, strict=True)]
            visible = torch.cat([visible, visible.new_tensor(chosen)[:, None]], 1)
            if streamer is not None:
                streamer.put(torch.tensor(chosen))
            self._keep(scores, logits)
            self._append(chosen, criteria(visible, self.scores or None).tolist(), eos)
            if live := self._live():
                logits[live] = self.ahead.logits(live).to(logits.device)
        return visible[:, prompt_length:]

    def _live(self) -> list[int]:
        return [index for index, row in enumerate(self.rows) if row.stop_reason is None]

    def _choose(self, visible: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        allowed = self.guard(visible, logits)
        scores = self.processors(visible, allowed.clone())
        # A caller's processor that allows nothing but `<FACT>` has had its lookup, and leaves the choice to the model.
        scores = scores.where((scores > -torch.inf).any(-1, keepdim=True), allowed)
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self.settings.do_sample else scores.argmax(-1)
        return scores, tokens

    def _look_up(self, asking: list[int], visible: Tensor, logits: Tensor, chosen: dict[int, int]) -> None:
        """At most one pass for the queries and one for the splices. Only a hit changes its row of `logits`."""
        splices = {
            index: splice
            for index, (lookup, splice) in zip(asking, self.ahead.look_up(asking, chosen), strict=True)
            if self.rows[index].record(lookup, splice)
        }
        if spliced := list(splices):
            logits[spliced] = self.ahead.logits(spliced, splices).to(logits.device)
        served = torch.zeros(len(self.rows), dtype=torch.bool, device=visible.device)
        served[asking] = True
        self.guard.ban(visible, served)

    def _keep(self, scores: Tensor, logits: Tensor) -> None:
        if self.settings.return_dict_in_generate and self.settings.output_scores:
            self.scores += (scores,)
        if self.settings.return_dict_in_generate and self.settings.output_logits:
            self.logits += (logits.clone(),)

    def _append(self, tokens: list[int], stopped: list[bool], eos: list[int]) -> None:
        for index in self._live():
            self.rows[index].append(tokens[index], eos, stopped[index])
            if self.rows[index].stop_reason:
                self.ahead.drop(index)
