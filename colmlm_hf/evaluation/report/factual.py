"""The paper's Tables 1 to 5, which all have a row for each model and condition and a column for each benchmark."""

from collections.abc import Callable, Collection, Iterator, Sequence

from colmlm_hf.evaluation.report import paper
from colmlm_hf.evaluation.report.cells import figure, from_paper, table
from colmlm_hf.evaluation.report.measured import Measured, Row, of_task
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
    "†": "† The base does not cover this benchmark: it has the answer for under half of the examples, or with RAG the "
    "passages do. The score says little about retrieval.",
    "‡": "‡ By string match, with no judge. This is not the benchmark's own metric.",
    "§": "§ Some of the judge's replies could not be read, and count neither way. The list of runs says how many.",
}


def metric_of(run: Measured) -> str:
    return next(name for name in ("factscore", "correct", "exact_match", "string_match") if name in run.metrics)


def marks(run: Measured) -> str:
    reach = [run.metrics[name] for name in ("coverage", "passages_name_answer") if name in run.metrics]
    holds = {
        "†": reach and max(reach) < _COVERED,
        "‡": metric_of(run) == "string_match",
        "§": run.metrics.get("ungraded"),
    }
    return "".join(mark for mark in _NOTES if holds[mark])


def _change(run: Measured, runs: Sequence[Measured]) -> str:
    """From the same model as it usually runs, if just one such run has the same examples and the same grading."""
    usual = [
        one.metrics.get(metric_of(run))
        for one in runs
        if (one.row, one.task) == (Row(run.row.looks_up, run.row.model), run.task)
        and all(one.settings.get(name) == run.settings.get(name) for name in ("data", "judge", "max_new_tokens"))
        and run.settings["base"] in (None, one.settings["base"])
    ]
    value = run.metrics[metric_of(run)]
    if run.row == Row(run.row.looks_up, run.row.model) or len(usual) != 1 or usual[0] is None or value is None:
        return ""
    return f"**{100 * (value - usual[0]):+.1f}**"


def _cell(runs: Sequence[Measured], row: Row, task: str) -> str:
    def entry(run: Measured) -> str:
        if task == "query-time":
            return f"{figure(run, 'query_ms', 1)} [{run.number}]"
        parts = figure(run, metric_of(run)) or "none graded", _change(run, runs), marks(run), f"[{run.number}]"
        return " ".join(filter(None, parts))

    return "<br>".join(entry(run) for run in of_task(runs, task) if run.row == row)


def _paired(rows: Collection[Row], is_wanted: Callable[[Row], bool]) -> list[Row]:
    """The wanted rows, and those of the same models as they usually run."""
    models = {row.model for row in rows if is_wanted(row)}
    return [row for row in rows if is_wanted(row) or (row.model in models and row == Row(row.looks_up, row.model))]


def _papers(scores: Sequence[float], tasks: Sequence[str]) -> list[float | None]:
    return list(map(dict(zip(paper.FACTUAL_TASKS, scores, strict=False)).get, tasks))


def tables(runs: Sequence[Measured], with_paper: bool) -> Iterator[tuple[str, str]]:
    """Each table's title and text. One that no run has a row in has no text."""
    scored = of_task(runs, *NAMES)
    tasks = [task for task in NAMES if task != "simpleqa-verified" or of_task(runs, task)]
    rows = sorted({run.row for run in scored})

    def grid(own: Sequence[Row], columns: Sequence[str], theirs: Sequence[list[str]]) -> str:
        header = ["model", *(NAMES.get(task, "ms for a query") for task in columns)]
        lines = [[as_text(row.label), *(_cell(runs, row, task) for task in columns)] for row in own]
        used = "".join(marks(run) for run in of_task(scored, *columns) if run.row in own)
        notes = [note for mark, note in _NOTES.items() if mark in used]
        return "\n\n".join([table(header, [*lines, *(theirs if with_paper else ())]), *notes]) if own else ""

    def comparing(is_wanted: Callable[[Row], bool]) -> str:
        theirs = [
            from_paper(row.label, _papers(paper.FACTUAL[row], tasks)) for row in _paired(paper.FACTUAL, is_wanted)
        ]
        return grid(_paired(rows, is_wanted), tasks, theirs)

    yield "Table 1: factual precision", comparing(lambda row: row.lookup == "auto" and not row.rag)
    yield "Table 2: RAG", comparing(lambda row: row.rag)
    yield "Table 3: without the base", comparing(lambda row: row.lookup == "off" and not row.rag)
    theirs = [from_paper(name, [*_papers(scores, tasks), ms]) for name, (scores, ms) in paper.QUERIES.items()]
    timed = sorted({run.row for run in of_task(runs, "query-time")})
    yield "Table 4: the cost of a query", grid(timed, [*tasks, "query-time"], theirs)
    yield "Table 5: forced lookup", comparing(lambda row: row.lookup == "force" and not row.rag)
