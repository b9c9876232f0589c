"""One chart: for each shape, our share of the copy rate beside the best peer's."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.kernels.cases import ANALYSIS, KINDS, TRAINING
from benchmarks.kernels.results import OURS, Results, Row

_PANELS = {
    "layernorm": "Layernorm",
    "reduce": "Reductions",
    "family": "Related operations",
    ANALYSIS: "Expressions, statistics and quantization",
    TRAINING: "Training",
    KINDS: "Kinds of shape",
}
_BLUE, _GREY, _INK = "#2f7ed8", "#b9bec6", "#20242a"
_BAR = 0.38


def draw(results: Results, path: Path) -> None:
    panels: dict[str, dict[str, list[Row]]] = {}
    for row in results.rows:
        case = row.case
        is_mixed = case.group in ("family", ANALYSIS, TRAINING)
        label = f"{case.work} {case.problem}" if is_mixed else case.problem
        if case.quantizes:
            label = case.work
        label = case.kind or label
        panel = panels.setdefault(_PANELS.get(case.group, "Shapes outside the suite"), {})
        panel.setdefault(label, []).append(row)

    heights = [len(lines) + 0.4 for lines in panels.values()]
    figure = Figure(figsize=(9, 1.7 + 0.3 * sum(heights) + 0.3 * len(panels)), layout="constrained")
    plots = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for plot, (title, lines) in zip(plots, panels.items(), strict=True):
        _draw_panel(plot, title, lines)
    plots[-1].xaxis.set_major_formatter(PercentFormatter(1))
    plots[-1].set_xlabel(
        "Share of a plain copy's rate.\nA dot is one type and operation; a bar is their "
        "geometric mean."
    )
    handles, labels = plots[0].get_legend_handles_labels()
    labels[1:] = [f"best of {', '.join(results.peers)}" for _ in labels[1:]]
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"Kernels on {results.hardware}", fontweight="bold")
    figure.savefig(path, dpi=130)


def _draw_panel(plot: Any, title: str, lines: dict[str, list[Row]]) -> None:
    ours = [[row.share() for row in rows] for rows in lines.values()]
    theirs = [
        [row.share(peer) for row in rows if (peer := row.best_peer)] for rows in lines.values()
    ]
    for label, shares, shift, colour in ((OURS, ours, -1, _BLUE), ("peer", theirs, 1, _GREY)):
        bars = {line + shift * _BAR / 2: each for line, each in enumerate(shares) if each}
        if bars:
            means = [geometric_mean(each) for each in bars.values()]
            plot.barh(list(bars), means, _BAR, color=colour, label=label, zorder=2)
        for height, each in bars.items():
            plot.scatter(each, [height] * len(each), 7, _INK, linewidths=0, alpha=0.7, zorder=3)
    plot.axvline(1, color=_INK, linewidth=0.8, linestyle="--", zorder=4)
    plot.set_yticks(range(len(lines)), list(lines), fontsize=9)
    plot.set_ylim(len(lines) - 0.4, -0.6)
    plot.set_title(title, loc="left", fontsize=11)
    plot.grid(axis="x", color="#e6e8eb", zorder=0)
    plot.tick_params(length=0, labelbottom=True)
    plot.spines[:].set_visible(False)
