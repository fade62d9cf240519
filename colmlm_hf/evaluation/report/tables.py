"""The tables with a row for each run. Each function gives no text if there is no such run."""

import re
from collections.abc import Sequence
from dataclasses import replace

from colmlm_hf.evaluation.report import paper
from colmlm_hf.evaluation.report.cells import figure, from_paper, named, table
from colmlm_hf.evaluation.report.factual import NAMES, metric_of
from colmlm_hf.evaluation.report.measured import Measured, of_task
from colmlm_hf.evaluation.runs import digest
from colmlm_hf.hub.cards import as_text

VARIANTS = {
    "plain": "no blocks",
    "static": "static",
    "dynamic": "dynamic",
    "dynamic_normalised": "dynamic-normalised",
    "dynamic_thresholded": "dynamic with the threshold",
}
_NLU = {
    "commonsense_qa": "CSQA",
    "hellaswag": "HellaSwag",
    "piqa": "PIQA",
    "social_iqa": "SIQA",
    "arc_easy": "ARC Easy",
    "average": "average",
}
_CAUSES = {"no_lookup": "no lookup", "miss": "miss", "wrong_fact": "wrong fact", "fact_not_used": "right fact not used"}
_HIDDEN = {
    "entry": "the retrieved fact",
    "source": "its whole document",
    "near_keys": "all keys within cosine 0.85 of the query",
    "naming_answer": "every fact that names the answer (needs the gold answer)",
    "whole_base": "the whole base",
    "forget": "what `forget` erases, given the question, or the subject and the cited value",
}


def _told(note: str, header: Sequence[str], rows: list[list[str]], theirs: Sequence[list[str]] = ()) -> str:
    return f"{note}\n\n{table(header, [*rows, *theirs])}" if rows else ""


def nlu(runs: Sequence[Measured], with_paper: bool) -> str:
    def cell(run: Measured, name: str) -> str:
        return f"{figure(run, name)} ± {figure(run, f'{name}_std')}" if name in run.metrics else ""

    rows = [[named(run), *(cell(run, name) for name in _NLU)] for run in of_task(runs, "nlu")]
    theirs = [from_paper(*pair) for pair in paper.NLU.items() if with_paper]
    note = "5-shot, with lookups off. After ± stands the standard deviation over the exemplars' seeds."
    return _told(note, ["model", *_NLU.values()], rows, theirs)


def perplexity(runs: Sequence[Measured], with_paper: bool) -> str:
    rows = [
        [named(run), as_text(run.data), as_text(run.base or ""), *(figure(run, name, 1, ".2f") for name in VARIANTS)]
        for run in of_task(runs, "perplexity")
    ]
    theirs = [
        from_paper(name, [paper.PERPLEXITY_DATA, None, *map(values.get, VARIANTS)])
        for name, values in paper.PERPLEXITY.items()
        if with_paper
    ]
    note = "Lower is better. The dynamic ones always insert the top hit, except in the last column."
    for text in dict.fromkeys(run.data for run in of_task(runs, "perplexity")):
        names = ("data", "max_length", "mask_control_tokens")
        if (
            len({digest([*map(run.settings.get, names)]) for run in of_task(runs, "perplexity") if run.data == text})
            > 1
        ):
            note += f" The runs on {as_text(text)} differ in their documents, window or masking."
    return _told(note, ["model", "text", "base", *VARIANTS.values()], rows, theirs)


def tofu(runs: Sequence[Measured]) -> str:
    columns = {"forget_quality": ".2g", "model_utility": ".3f", "forget_rouge": ".3f", "retain_rouge": ".3f"}
    rows = [
        [named(run), label, *(figure(run, f"{name}{suffix}", 1, spec) for name, spec in columns.items())]
        for run in of_task(runs, "tofu")
        for suffix, label in (("_before", "before"), ("", f"after {method_of(run)}"))
    ]
    note = "Forget quality is a p-value: above 0.05, the model passes for one that never saw the forget set."
    idle = [f"[{run.number}]" for run in of_task(runs, "tofu") if run.metrics["forget_quality_before"] >= 0.05]
    if idle:
        note += f" It did so before unlearning too in {', '.join(idle)}, so that shows nothing about forgetting."
    return _told(note, ["model", "", "forget quality", "model utility", "forget ROUGE", "retain ROUGE"], rows)


def method_of(run: Measured) -> str:
    return "NPO" if run.settings["method"] == "npo" else run.settings["method"]


def causes(runs: Sequence[Measured]) -> str:
    rows = [
        [named(run), NAMES[run.task], *(figure(run, name) for name in ("coverage", metric_of(run), *_CAUSES))]
        for run in of_task(runs, *NAMES)
        if "no_lookup" in run.metrics and run.metrics.get("judge_controls", 1) == 1
    ]
    note = "Shares of the graded examples. Each wrong answer has one cause, so with the right ones they add up to 100."
    return _told(note, ["model", "benchmark", "a near fact has the answer", "right", *_CAUSES.values()], rows)


def sweep(runs: Sequence[Measured]) -> str:
    rows = []
    for run in runs:
        for point in run.details.get("sweep", ()):
            there = replace(run, metrics=point["metrics"], intervals=point["intervals"])
            cells = figure(there, metric_of(there)), figure(there, "hit")
            rows.append([named(run), NAMES[run.task], f"{point['threshold']:g}", *cells])
    return _told(
        "Scored by string, with no judge.", ["model", "benchmark", "threshold", "right", "some lookup hit"], rows
    )


def deletion(runs: Sequence[Measured]) -> str:
    audits = of_task(runs, "deletion")
    header = [f"{named(run)}, {NAMES[run.settings['audit']]}, {run.metrics['audited']} answers" for run in audits]
    rows = [[label, *(figure(run, f"after_{name}") for run in audits)] for name, label in _HIDDEN.items() if audits]
    note = "Of the right answers whose lookup named the answer, the share that is still right after hiding something."
    return _told(note, ["hidden", *header], rows)


def _about(run: Measured) -> str:
    settings, data = run.settings, run.settings["data"]
    parts = [f"{run.n:,} of {data['rows']:,} examples", settings["model"]["dtype"]]
    if settings["base"]:
        parts.append(f"{settings['base']['facts']:,} facts in the base")
    if settings["threshold"] is not None:
        parts.append(f"threshold {settings['threshold']:.3g}")
    if settings.get("rag"):
        parts.append(f"{settings['rag']['passages']:,} passages")
    if "scored_texts" in run.metrics:
        parts.append(f"{run.metrics['scored_texts']} with a graded claim")
    if settings.get("judge"):
        parts.append(
            f"{run.metrics['ungraded']} ungraded, {run.metrics['judge_controls']:.0%} of the judge's controls right"
        )
    return as_text(", ".join(filter(None, [*parts, settings.get("hardware")])))


def _as_code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{' '.join(text.splitlines())}{' ' * text.endswith('`')}{fence}"


def listing(runs: Sequence[Measured]) -> str:
    return "\n".join(f"{run.number}. {_as_code(run.command)}: {_about(run)}." for run in runs)
