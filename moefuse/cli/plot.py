"""The figure of a `moefuse bench` run: a panel for each layer, of time over the floor."""

import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moefuse.cli.results import DIRECT, PER_SIZE, WALKED, Cell, Results, by_heading

PANELS_IN_A_ROW = 4
_LINES: dict[str, dict[str, Any]] = {
    PER_SIZE: dict(color="0.35"),
    WALKED: dict(color="0.6", linestyle="--"),
    "moefuse": dict(linewidth=2.2),
}
# Text stays text, and the ids of an SVG are the same in every run.
_SETTINGS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "moefuse",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _draw_panel(axes: Axes, cells: list[Cell], headings: list[str]) -> None:
    tokens = [cell.tokens for cell in cells]
    for heading in headings:
        ratios = [by_heading(cell.us)[heading] / cell.floor for cell in cells]
        axes.plot(tokens, ratios, marker=".", label=heading, **_LINES.get(heading, {}))
    axes.axhline(1, color="black", linewidth=0.8, linestyle=":", label="floor")
    axes.set(title=cells[0].subject, xlabel="tokens", xscale="log")
    axes.set_xticks(tokens, [str(n) if n % 1024 else f"{n // 1024}K" for n in tokens])
    axes.minorticks_off()
    axes.grid(axis="y", color="0.92")


def draw(results: Results) -> Figure:
    subjects = results.subjects
    columns = min(len(subjects), PANELS_IN_A_ROW)
    rows = math.ceil(len(subjects) / columns)
    figure = Figure(figsize=(max(2.5 * columns, 6), 0.8 + 2.6 * rows), layout="constrained")
    headings = [heading for heading in results.headings if heading != DIRECT]  # not a whole layer
    for number, subject in enumerate(subjects):
        axes = figure.add_subplot(rows, columns, number + 1, sharey=next(iter(figure.axes), None))
        _draw_panel(axes, [cell for cell in results.cells if cell.subject == subject], headings)
    figure.suptitle(results.title)
    figure.supylabel("time / floor", fontsize="medium")
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=columns + 1, frameon=False)
    return figure


def save_plot(results: Results, path: Path) -> None:
    with matplotlib.rc_context(_SETTINGS):
        draw(results).savefig(path, dpi=150, metadata={"Date": None, "Creator": None})
