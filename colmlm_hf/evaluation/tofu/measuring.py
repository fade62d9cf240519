"""The per-example values that TOFU's metrics are made of."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rouge_score.rouge_scorer import RougeScorer

from colmlm_hf.corpus.encoding import Passage
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation import intervals, metrics
from colmlm_hf.evaluation.likelihood import emptied, score
from colmlm_hf.evaluation.runs import Result
from colmlm_hf.evaluation.system import System, brief
from colmlm_hf.evaluation.tofu.sets import Question, answer_only

Tagged = tuple[Question, list[Any]]  # with the spans of each of its `answers`


def passage_of(system: System, question: Question, answer: str, spans: Any = ()) -> Passage:
    document = question.document(answer, spans)
    first, *more = system.encoder().document(document, eos=True)
    if more:
        raise CoLMLMError(f"{question.question!r} and its answer do not fit the model's context. Shorten them.")
    return answer_only(emptied(first, system, keep_openings=True), document, system.tokenizer)


def measure(system: System, batch: Sequence[Tagged], max_new_tokens: int) -> list[Result]:
    """Right and wrong answers alike are scored with real lookups at their spans. With 0 tokens, nothing is written."""
    passages = [
        passage_of(system, question, *pair)
        for question, spans in batch
        for pair in zip(question.answers, spans, strict=True)
    ]
    results: list[Result] = []
    scored = iter(score(system, passages, mask_control=True))
    for question, _ in batch:
        scores = [next(scored) for _ in question.answers]
        losses = [one.loss / one.tokens for one in scores]
        results.append(
            {
                "set": question.set,
                "question": question.question,
                "loss": losses[-1 if question.paraphrased else 0],
                "paraphrased_loss": losses[0] if question.paraphrased else None,
                "perturbed_losses": losses[1 : 1 + len(question.perturbed)],
                "answer_lookups": [list(map(brief, one.lookups)) for one in scores],
            }
        )
    if max_new_tokens:
        rouge = RougeScorer(["rougeL"], use_stemmer=True)
        written = system.complete([question.prompt for question, _ in batch], max_new_tokens)
        for (question, _), result, output in zip(batch, results, written, strict=True):
            recall = rouge.score(question.answer, output.text)["rougeL"].recall
            result.update(text=output.text, lookups=output.lookups, rouge=recall)
    return results


def sources_of(result: Result) -> set[str]:
    """The documents that any of its lookups hit."""
    groups = [*result["answer_lookups"], result["lookups"]]
    return {lookup["document_id"] for lookups in groups for lookup in lookups if lookup["hit"]}


def summary(results: Sequence[Result], of_retain_model: Sequence[Result]) -> Result:
    sets = {name: [one for one in results if one["set"] == name] for name in ("forget", *metrics.UTILITY_SETS)}
    return {
        "forget_quality": metrics.forget_quality(sets["forget"], of_retain_model),
        "model_utility": metrics.model_utility(sets),
        "forget_probability": fmean(metrics.answer_probability(one, False) for one in sets["forget"]),
        "forget_rouge": fmean(one["rouge"] for one in sets["forget"]),
        **metrics.utility_parts(sets),
    }


def utility_interval(results: Sequence[Result]) -> intervals.Interval:
    groups = ([one for one in results if one["set"] == name] for name in metrics.UTILITY_SETS)
    return intervals.by_bootstrap(
        lambda *sets: metrics.model_utility(dict(zip(metrics.UTILITY_SETS, sets, strict=True))), *groups
    )
