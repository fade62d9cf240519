"""The paper's Figures 4 to 7. Each function gives None if no run belongs in its figure."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from matplotlib.figure import Figure

from colmlm_hf.evaluation.report import paper
from colmlm_hf.evaluation.report.measured import Measured, Row, of_task
from colmlm_hf.evaluation.report.tables import VARIANTS, method_of

_PANEL = (4.6, 3.8)  # inches
_CURVES = {
    "forget_quality": "forget quality (p-value)",
    "model_utility": "model utility",
    "forget_rouge": "ROUGE on the forget set",
    "retain_rouge": "ROUGE on the retain set",
}


def _panels(count: int) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(_PANEL[0] * count, _PANEL[1]), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _legend(figure: Figure) -> Figure:
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=2 * len(figure.axes), frameon=False)
    return figure


def _error(run: Measured, metric: str, scale: float = 1) -> list[list[float]] | None:
    bounds, value = run.intervals.get(metric), run.metrics[metric]
    return [[scale * max(0, value - bounds[0])], [scale * max(0, bounds[1] - value)]] if bounds else None


def _short(run: Measured) -> str:
    return f"{run.row.label.rstrip('/').rpartition('/')[2]} [{run.number}]"


def _bars(axes: Any, groups: dict[str, dict[str, tuple[float, Any]]], hatch: str | None = None) -> None:
    """`groups` has, under each label, the value and the error of each variant."""
    for place, values in enumerate(groups.values()):
        for index, (name, (value, error)) in enumerate(values.items()):
            options = {"color": f"C{list(VARIANTS).index(name)}", "label": None if hatch else VARIANTS[name]}
            bar = axes.bar(
                place + 0.22 * (index - (len(values) - 1) / 2), value, 0.21, yerr=error, hatch=hatch, **options
            )
            axes.bar_label(bar, fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(groups)), list(groups), fontsize=8)
    axes.set(ylabel="perplexity", xlim=(-0.6, len(groups) - 0.4))


def perplexities(runs: Sequence[Measured], variants: Sequence[str], with_paper: bool) -> Figure | None:
    """A panel for each text, and a group of bars for each model and base."""
    runs = of_task(runs, "perplexity")
    if not (texts := list(dict.fromkeys(run.data for run in runs))):
        return None
    figure, panels = _panels(len(texts) + with_paper)
    for text, axes in zip(texts, panels, strict=False):
        groups = {
            f"{_short(run)}\n{run.base or ''}": {
                name: (run.metrics[name], _error(run, name)) for name in variants if name in run.metrics
            }
            for run in runs
            if run.data == text
        }
        _bars(axes, groups)
        axes.set_title(text)
    if with_paper:
        theirs = {
            model.replace("-135", "\n135").replace("-360", "\n360"): {name: (one, None) for name, one in values.items()}
            for model, values in paper.PERPLEXITY.items()
        }
        _bars(panels[-1], theirs, hatch="//")
        panels[-1].set_title(f"From the paper: {paper.PERPLEXITY_DATA}")
    return _legend(figure)


def _curve(axes: Any, runs: Sequence[Measured], metric: str) -> None:
    """The mean over NPO's seeds, or the median p-value, with their range. The dotted line is the start."""
    for index, run in enumerate(runs):
        steps: dict[int, list[float]] = {}
        for point in run.details["curve"]:
            steps.setdefault(point["step"], []).append(point[metric])
        places, color = [100 * step / max(steps) for step in steps], f"C{index}"
        label = f"{_short(run)}: {method_of(run)}, {max(steps)} steps"
        axes.plot(
            places,
            list(map(median if metric == "forget_quality" else fmean, steps.values())),
            "o-",
            color=color,
            label=label,
        )
        axes.fill_between(places, *(list(map(end, steps.values())) for end in (min, max)), color=color, alpha=0.2)
        axes.axhline(steps[0][0], color=color, linestyle=":", linewidth=1)
    axes.set(xlabel="unlearning steps done (%)", ylabel=_CURVES[metric])
    if metric == "forget_quality":
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:.0e}")
        axes.yaxis.set_minor_formatter("")
        axes.axhline(0.05, color="grey", linestyle="--", linewidth=1, label="p = 0.05")


def _trade_off(axes: Any, pairs: Sequence[tuple[Measured, Measured]], with_paper: bool) -> None:
    for nlu, facts in pairs:
        place = 100 * nlu.metrics["average"], 100 * facts.metrics["factscore"]
        axes.errorbar(*place, _error(facts, "factscore", 100), _error(nlu, "average", 100), "o", color="black")
        doubt = "\nby a judge that failed its controls" if facts.metrics["judge_controls"] < 1 else ""
        axes.annotate(_short(facts) + doubt, place, (4, 4), textcoords="offset points", fontsize=7)
    for model, scores in paper.NLU.items() if with_paper else ():
        place = scores[-1], paper.FACTUAL[Row("LMLM" in model, model)][-1]
        axes.plot(*place, "x", color="grey", label="from the paper")
        axes.annotate(model, place, (3, -7), textcoords="offset points", fontsize=5, color="grey")
    axes.set(xlabel="NLU average (%)", ylabel="FactScore (%)")


def factuality_and_unlearning(runs: Sequence[Measured], with_paper: bool) -> Figure | None:
    pairs = [
        (nlu, facts)
        for nlu in of_task(runs, "nlu")
        for facts in of_task(runs, "factscore")
        if facts.row == nlu.row and "average" in nlu.metrics and facts.metrics["factscore"] is not None
    ]
    tofu = of_task(runs, "tofu")
    if not (pairs or tofu):
        return None
    figure, panels = _panels(bool(pairs) + 2 * bool(tofu))
    if pairs:
        _trade_off(panels.pop(0), pairs, with_paper)
    for axes, metric in zip(panels, ("forget_quality", "model_utility"), strict=False):
        _curve(axes, tofu, metric)
    return _legend(figure)


def rouge(runs: Sequence[Measured]) -> Figure | None:
    if not (tofu := of_task(runs, "tofu")):
        return None
    figure, panels = _panels(2)
    for axes, metric in zip(panels, ("forget_rouge", "retain_rouge"), strict=True):
        _curve(axes, tofu, metric)
    return _legend(figure)
