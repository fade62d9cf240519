"""The perplexities of the paper's appendix A.6, over the same tokens for every system.

Those tokens are the plain text's: the title and the end of the document count, the first token does not.

- `plain` has no blocks and no control tokens, and is all that a plain or Standard model gets.
- `static` has each fact's own answer in its block.
- `dynamic` has the top hit there, whatever its score.
- `dynamic_normalised` adds the loss of emitting each <FACT>, without counting it as a token.
- `dynamic_thresholded` leaves out the block of a miss, as decoding does.

Asker and Rel-LMLM write their own query in each block, and `dynamic_normalised` adds its loss. Cross-attention has no
blocks, and so no `static`. It is trained with its threshold, and always keeps that.
"""

from collections.abc import Sequence
from functools import partial

from colmlm_hf.corpus.documents import Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import intervals, metrics
from colmlm_hf.evaluation.corpora import CorpusTask, windows
from colmlm_hf.evaluation.likelihood import Score, emptied, score
from colmlm_hf.evaluation.options import LOOKUPS, Outcome
from colmlm_hf.evaluation.runs import Result, Run
from colmlm_hf.evaluation.system import System, brief


def document_losses(
    system: System, documents: Sequence[Document], max_length: int | None = None, mask_control: bool = False
) -> list[Result]:
    """For each document: its `tokens`, its summed loss under each variant, and the dynamic one's lookups."""
    cut = [windows(system, document, max_length) for document in documents]

    def scored(reader: System, openings: bool | None, mask: bool) -> list[list[Score]]:
        passages = [one if openings is None else emptied(one, system, openings) for own in cut for one in own]
        scores = iter(score(reader, passages, mask))
        return [[next(scores) for _ in own] for own in cut]

    variants = {"plain": scored(system.without_base(), False, True)}
    if system.looks_up and not system.fuses:
        variants["static"] = scored(system.without_base(), None, mask_control)
    if system.base is not None:
        thresholded = scored(system, True, mask_control)
        variants["dynamic"] = thresholded if system.fuses else scored(system.at(-float("inf")), True, mask_control)
        variants["dynamic_thresholded"] = thresholded
    results = []
    for index, document in enumerate(documents):
        losses = {name: sum(one.loss for one in scores[index]) for name, scores in variants.items()}
        result = {"id": document.id, "tokens": sum(one.tokens for one in variants["plain"][index]), "losses": losses}
        if system.base is not None:
            losses["dynamic_normalised"] = sum(one.loss + one.fact_loss for one in variants["dynamic"][index])
            result["lookups"] = [brief(lookup) for one in variants["dynamic"][index] for lookup in one.lookups]
        results.append(result)
    return results


def perplexity_of(name: str, results: Sequence[Result]) -> float:
    return metrics.perplexity([one["losses"][name] for one in results], [one["tokens"] for one in results])


def perplexities(results: Sequence[Result]) -> dict[str, float]:
    tokens = sum(one["tokens"] for one in results)
    return {**{name: perplexity_of(name, results) for name in results[0]["losses"]}, "tokens": tokens}


class Perplexity(CorpusTask):
    takes = CorpusTask.takes | LOOKUPS | {"mask_control_tokens"}

    def settings(self, system: System) -> Result:
        if system.lookup == "force":
            raise CoLMLMError(
                "Perplexity looks up at the marked spans, so --lookup force does not apply. Leave it out."
            )
        return {**super().settings(system), "mask_control_tokens": bool(self.options.mask_control_tokens)}

    def run(self, system: System, run: Run) -> Outcome:
        def work(documents: list[Document]) -> list[Result]:
            documents = self.annotated(system, documents, run.settings)
            return document_losses(system, documents, run.settings["max_length"], run.settings["mask_control_tokens"])

        results = run.map("documents", self.data.examples, work, self.options.batch_size, lambda one: len(one.text))
        figures = perplexities(results)
        if system.base is not None and (scores := [one["score"] for own in results for one in own["lookups"]]):
            figures["over_threshold"] = sum(one >= system.threshold for one in scores) / len(scores)
        ranges = {name: intervals.by_bootstrap(partial(perplexity_of, name), results) for name in results[0]["losses"]}
        return Outcome(len(results), figures, ranges, results)
