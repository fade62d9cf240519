"""Figures as Markdown."""

from collections.abc import Iterable, Sequence

from colmlm_hf.evaluation.report.measured import Measured
from colmlm_hf.hub.cards import as_text


def figure(run: Measured, metric: str, scale: float = 100, spec: str = ".1f") -> str:
    """With its interval, if it has one. It is a percentage unless `scale` says otherwise."""
    if (value := run.metrics.get(metric)) is None:
        return ""
    low, high = run.intervals.get(metric) or (0, 0)  # a bootstrap over equal values has no width, and says nothing
    return format(scale * value, spec) + (f" ({scale * low:{spec}}–{scale * high:{spec}})" if low < high else "")


def named(run: Measured) -> str:
    return f"{as_text(run.row.label)} [{run.number}]"


def from_paper(label: str, cells: Iterable[object]) -> list[str]:
    return [f"*paper: {label}*", *(f"*{cell}*" if cell is not None else "" for cell in cells)]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
