"""The tables and the plot of `biographies.py`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

GROUPS = {"trained": "people in training", "added": "people added by indexing"}
_SYSTEMS = {
    "colmlm": ("Co-LMLM", "#0072B2", "o"),
    "standard": ("Standard", "#D55E00", "s"),
    "asker": ("Asker", "#009E73", "^"),
    "relational": ("Rel-LMLM", "#CC79A7", "v"),
    "cross-attention": ("cross-attention", "#E69F00", "D"),
}
_COLUMNS = (
    ("with its base", "with_base", ".1%"),
    ("right value retrieved", "retrieved", ".1%"),
    ("no base", "alone", ".1%"),
    ("no base, choosing", "chosen", ".1%"),
    ("choosing after a wrong value", "misled", ".1%"),
    ("plain perplexity", "plain", ".3f"),
    ("static", "static", ".3f"),
    ("dynamic", "dynamic", ".3f"),
    ("normalised", "dynamic_normalised", ".3f"),
    ("tokens a lookup", "tokens_per_lookup", ".1f"),
)


def table(results: dict[str, Any]) -> str:
    lines = []
    for group, title in GROUPS.items():
        lines += [f"| {title} | {' | '.join(label for label, _, _ in _COLUMNS)} |", "|---" * (len(_COLUMNS) + 1) + "|"]
        for method, system in results["systems"].items():
            cells = (format(system[group][name], form) if name in system[group] else "" for _, name, form in _COLUMNS)
            lines.append(f"| {_SYSTEMS[method][0]} | {' | '.join(cells)} |")
        lines.append("")
    times = ", ".join(f"{method} {took:.2f}" for method, took in results["query_ms"].items())
    minutes = ", ".join(f"{method} {system['minutes']:.1f}" for method, system in results["systems"].items())
    lines.append(f"Milliseconds a query: {times}. Minutes of training: {minutes}.")
    lines.append(f"Guessing gets {results['guessing']:.0%}. {results['hardware']}.")
    return "\n".join(lines)


def plot(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (group, title) in zip(figure.subplots(1, 2, sharey=True), GROUPS.items(), strict=True):
        for method, system in results["systems"].items():
            (label, colour, marker), points = _SYSTEMS[method], system["by_step"]
            passes = [results["passes"] * int(step) / system["steps"] for step in points]
            shares = [100 * point[group].get("with_base", point[group]["alone"]) for point in points.values()]
            axes.plot(passes, shares, color=colour, marker=marker, markersize=5, label=label)
        axes.axhline(100 * results["guessing"], color="grey", linestyle=":", label="guessing")
        axes.set(title=f"{results['people'][group]:,} {title}", xlabel="passes over the biographies", ylim=(-4, 104))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("facts right in an unseen wording, %")
    figure.axes[1].legend(loc="center right", frameon=False)
    figure.savefig(path, dpi=110)
