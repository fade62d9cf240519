"""The table and the plot of `biographies.py`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

GROUPS = {"trained": "people in training", "added": "people added by indexing"}
_ACCURACIES = (
    ("Co-LMLM with its base", "colmlm", "with_base"),
    ("Co-LMLM, lookups off", "colmlm", "alone"),
    ("Co-LMLM, lookups off, choosing among the relation's values", "colmlm", "chosen"),
    ("Co-LMLM, choosing among the others after a wrong value", "colmlm", "misled"),
    ("Standard", "standard", "alone"),
    ("Standard, choosing among the relation's values", "standard", "chosen"),
)
_PERPLEXITIES = (
    ("Co-LMLM, static", "colmlm", "static"),
    ("Co-LMLM, dynamic", "colmlm", "dynamic"),
    ("Co-LMLM, dynamic-normalised", "colmlm", "dynamic_normalised"),
    ("Standard", "standard", "plain"),
)
_CURVES = (
    ("Co-LMLM with its base", "colmlm", "with_base", "#0072B2", "o"),
    ("Standard", "standard", "alone", "#D55E00", "s"),
    ("Co-LMLM, lookups off, choosing a value", "colmlm", "chosen", "#009E73", "^"),
)


def table(results: dict[str, Any]) -> str:
    lines = []
    for heading, rows, form in (("facts right", _ACCURACIES, ".1%"), ("perplexity", _PERPLEXITIES, ".3f")):
        lines += [f"| {heading} | {' | '.join(GROUPS.values())} |", "|---|---|---|"]
        for label, method, figure in rows:
            lines.append(f"| {label} | {' | '.join(format(results[method][one][figure], form) for one in GROUPS)} |")
        lines.append("")
    minutes = ", ".join(f"{method} {results[method]['minutes']:.1f}" for method in ("colmlm", "standard"))
    lines.append(f"Guessing gets {results['guessing']:.0%}. Minutes of training: {minutes}. {results['hardware']}.")
    return "\n".join(lines)


def plot(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (group, title) in zip(figure.subplots(1, 2, sharey=True), GROUPS.items(), strict=True):
        for label, method, name, colour, marker in _CURVES:
            points = results[method]["by_step"]
            passes = [results["passes"] * int(step) / results[method]["steps"] for step in points]
            shares = [100 * point[group][name] for point in points.values()]
            axes.plot(passes, shares, color=colour, marker=marker, markersize=5, label=label)
        axes.axhline(100 * results["guessing"], color="grey", linestyle=":", label="guessing")
        axes.set(title=f"{results['people'][group]:,} {title}", xlabel="passes over the biographies", ylim=(-4, 104))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("facts right in an unseen wording, %")
    figure.axes[1].legend(loc="center right", frameon=False)
    figure.savefig(path, dpi=110)
