"""The paper's Tables 1 to 5, which all have a row for each model and condition and a column for each benchmark."""

from collections.abc import Callable, Collection, Iterator, Sequence

from colmlm_hf.evaluation.report import paper
from colmlm_hf.evaluation.report.cells import figure, from_paper, table
from colmlm_hf.evaluation.report.measured import Measured, Row, of_task
from colmlm_hf.evaluation.runs import digest
from colmlm_hf.hub.cards import as_text

NAMES = {
    "triviaqa": "TriviaQA",
    "popqa": "PopQA",
    "simpleqa": "SimpleQA",
    "simpleqa-verified": "SimpleQA Verified",
    "trex": "T-REx",
    "factscore": "FactScore",
}
_COVERED = 0.5
_NOTES = {
    "†": "† The base does not seem to cover this benchmark: for over half of the examples, none of the 50 nearest "
    "facts has the answer, nor with RAG any passage.",
    "‡": "‡ By string match, with no judge. This is not the benchmark's own metric.",
    "§": "§ Some examples count neither way: the judge's reply could not be read, or a text had no claim. The list of "
    "runs says how many.",
    "‖": "‖ **Do not trust this score.** Its judge got some plain control cases wrong.",
    "¶": "¶ The runs in this column differ in their examples, length or judge.",
}
_PAPERS_SIMPLEQA = "The paper calls its SimpleQA the Verified set in section 4.3, and the full set in appendix A.6."
_PAPERS_TIMES = "The paper's times are vLLM's, less a fixed overhead. Ours are whole wall times."


def metric_of(run: Measured) -> str:
    return next(name for name in ("factscore", "correct", "exact_match", "string_match") if name in run.metrics)


def _marks(run: Measured) -> str:
    reach = [run.metrics[name] for name in ("coverage", "passage_coverage") if name in run.metrics]
    holds = {
        "†": reach and max(reach) < _COVERED,
        "‡": metric_of(run) == "string_match",
        "§": run.metrics.get("ungraded") or run.metrics.get("scored_texts", run.n) < run.n,
        "‖": run.metrics.get("judge_controls", 1) < 1,
    }
    return "".join(mark for mark, is_so in holds.items() if is_so)


def _protocol(run: Measured) -> str:
    return digest([run.settings["data"]["digest"], *map(run.settings.get, ("judge", "max_new_tokens"))])


def _is_baseline(other: Measured, run: Measured) -> bool:
    """The same model as it usually runs; for a Co-LMLM that runs so, a model that looks nothing up."""
    usual = Row(run.row.looks_up, run.row.model)
    if run.row == usual:
        return run.row.looks_up and other.row == Row(False, other.row.model)
    shared = ("base", "threshold") if run.settings["base"] else ()
    return other.row == usual and all(other.settings[name] == run.settings[name] for name in shared)


def _change(run: Measured, runs: Sequence[Measured]) -> str:
    alike = [one for one in of_task(runs, run.task) if _protocol(one) == _protocol(run) and _is_baseline(one, run)]
    values = [one.metrics[metric_of(run)] for one in (run, *alike)]
    return f"**{100 * (values[0] - values[1]):+.1f}**" if len(values) == 2 and None not in values else ""


def _cell(runs: Sequence[Measured], row: Row, task: str) -> str:
    def entry(run: Measured) -> str:
        if task == "query-time":
            return f"{figure(run, 'query_ms', 1)} [{run.number}]"
        parts = figure(run, metric_of(run)) or "none graded", _change(run, runs), _marks(run), f"[{run.number}]"
        return " ".join(filter(None, parts))

    return "<br>".join(entry(run) for run in of_task(runs, task) if run.row == row)


def _paired(rows: Collection[Row], is_wanted: Callable[[Row], bool], baselines: bool) -> list[Row]:
    """The wanted rows, and those of the same models as they usually run."""
    models = {row.model for row in rows if is_wanted(row)}
    models |= {row.model for row in rows if baselines and models and not row.looks_up}
    return [row for row in rows if is_wanted(row) or (row.model in models and row == Row(row.looks_up, row.model))]


def _papers(scores: Sequence[float], tasks: Sequence[str]) -> list[float | None]:
    return list(map(dict(zip(paper.FACTUAL_TASKS, scores, strict=False)).get, tasks))


def tables(runs: Sequence[Measured], with_paper: bool) -> Iterator[tuple[str, str]]:
    """Each table's title and text. One that no run has a row in has no text."""
    runs = list({digest(run.settings | {"sweep": None}): run for run in runs}.values())  # a sweep changes no score
    tasks = [task for task in NAMES if task != "simpleqa-verified" or of_task(runs, task)]
    rows = sorted({run.row for run in of_task(runs, *NAMES)})

    def grid(own: Sequence[Row], columns: Sequence[str], theirs: Sequence[list[str]]) -> str:
        shown = [run for run in of_task(runs, *NAMES) if run.row in own]
        mixed = {task: "¶" for task in tasks if len(set(map(_protocol, of_task(shown, task)))) > 1}
        header = ["model", *(f"{NAMES.get(task, 'ms for a query')} {mixed.get(task, '')}".strip() for task in columns)]
        lines = [[as_text(row.label), *(_cell(runs, row, task) for task in columns)] for row in own]
        used = "".join([*map(_marks, shown), *mixed.values()])
        notes = [note for mark, note in _NOTES.items() if mark in used]
        return "\n\n".join([table(header, [*lines, *(theirs if with_paper else ())]), *notes]) if own else ""

    def comparing(is_wanted: Callable[[Row], bool], baselines: bool = False) -> str:
        theirs = _paired(paper.FACTUAL, is_wanted, baselines)
        lines = [from_paper(row.label, _papers(paper.FACTUAL[row], tasks)) for row in theirs]
        return grid(_paired(rows, is_wanted, baselines), tasks, lines)

    def noted(text: str, note: str) -> str:
        return f"{text}\n\n{note}" if text and with_paper else text

    usual = comparing(lambda row: row.lookup == "auto" and not row.rag)
    yield "Table 1: factual precision", noted(usual, _PAPERS_SIMPLEQA)
    yield "Table 2: RAG", comparing(lambda row: row.rag)
    yield "Table 3: without the base", comparing(lambda row: row.lookup == "off" and not row.rag, baselines=True)
    theirs = [from_paper(name, [*_papers(scores, tasks), ms]) for name, (scores, ms) in paper.QUERIES.items()]
    timed = sorted({run.row for run in of_task(runs, "query-time")})
    yield "Table 4: the cost of a query", noted(grid(timed, [*tasks, "query-time"], theirs), _PAPERS_TIMES)
    yield "Table 5: forced lookup", comparing(lambda row: row.lookup == "force" and not row.rag)
