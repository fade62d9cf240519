"""The report as one Markdown page, with its plots beside it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.evaluation.report import factual, figures, tables
from colmlm_hf.evaluation.report.measured import Measured, collect

_BEGIN, _END = "<!-- `colmlm report` writes from here ... -->", "<!-- ... to here, and keeps the rest. -->"
_READING = (
    "**This page is no reproduction of the paper.** It has the layout of its tables, for the models, bases and samples "
    "in the list of runs. Scores are percentages unless a table says otherwise, with a 95% interval for the choice of "
    "examples in brackets. [1] is the first run in that list, and a bold figure is the change from the model's usual "
    "condition, or for a Co-LMLM in that condition from the one plain model with the same examples."
)
_PAPER = (
    "Rows and panels marked *paper* were copied from it, and were not measured here. Its models were pretrained at "
    "scale and search hundreds of millions of facts or more, so compare them only with each other."
)
_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def _figures(runs: Sequence[Measured], with_paper: bool) -> dict[int, tuple[str, Figure | None]]:
    usual = ["plain", "static", "dynamic"]
    return {
        4: ("perplexity", figures.perplexities(runs, usual, with_paper)),
        5: ("FactScore against NLU, and unlearning", figures.factuality_and_unlearning(runs, with_paper)),
        6: ("normalised perplexity", figures.perplexities(runs, [*usual, "dynamic_normalised"], with_paper)),
        7: ("ROUGE while unlearning", figures.rouge(runs)),
    }


def _sections(runs: Sequence[Measured], out: Path, with_paper: bool) -> Iterator[tuple[str, str]]:
    yield from factual.tables(runs, with_paper)
    yield "Table 12: NLU", tables.nlu(runs, with_paper)
    yield "Perplexity", tables.perplexity(runs, with_paper)
    yield "TOFU", tables.tofu(runs)
    for number, (title, figure) in _figures(runs, with_paper).items():
        path = out / f"figure-{number}.png"
        if figure:
            figure.savefig(path, dpi=110)
        yield f"Figure {number}: {title}", f"![{title}]({path.name})" if figure else ""
    yield "Why answers were wrong", tables.causes(runs)
    yield "Thresholds", tables.sweep(runs)
    yield "The deletion audit", tables.deletion(runs)
    yield "The runs", tables.listing(runs)


def write_report(paths: Sequence[Path], out: Path, with_paper: bool = False) -> Path:
    runs, page = collect(paths), out / "README.md"
    earlier = page.read_text(encoding="utf-8") if page.exists() else f"# Results\n\n{_BEGIN}{_END}\n"
    before, _, rest = earlier.partition(_BEGIN)
    if _END not in rest:
        raise CoLMLMError(f"{page} is not a report, and would be lost. Give another --out.")
    out.mkdir(parents=True, exist_ok=True)
    with rc_context(_STYLE):  # type: ignore[arg-type]
        sections = dict(_sections(runs, out, with_paper))
    parts = [_BEGIN, _READING, *([_PAPER] if with_paper else [])]
    if missing := [title for title, text in sections.items() if not text]:
        parts.append(f"No run belongs in: {'; '.join(missing)}.")
    parts += [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    page.write_text(before + "\n\n".join([*parts, _END]) + rest.partition(_END)[2], encoding="utf-8")
    return page
