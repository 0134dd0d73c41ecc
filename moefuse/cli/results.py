"""The figures of one `moefuse bench` run: its JSON file and its tables."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

PER_SIZE, WALKED, DIRECT = "Inductor, per size", "Inductor, walked", "ops.moe"
_HEADINGS = {"inductor_grouped": PER_SIZE, "inductor_batched": PER_SIZE, "inductor_dynamic": WALKED}


@dataclass(frozen=True)
class Cell:
    """One layer at one token count. The dictionaries are by contender."""

    subject: str
    tokens: int
    floor: float
    us: dict[str, float]
    no_graph_us: dict[str, float]
    error: dict[str, float]


def by_heading(times: Mapping[str, float]) -> dict[str, float]:
    """Of contenders that share a column, the fastest stands."""
    best: dict[str, float] = {}
    for name, time in times.items():
        heading = _HEADINGS.get(name, name)
        best[heading] = min(time, best.get(heading, time))
    return best


class Table:
    """Markdown of fixed widths, so that a row can be printed before the next is known."""

    def __init__(self, header: Sequence[str], labels: Iterable[str]) -> None:
        """`labels` are those of the first column."""
        self.header = header
        self.widths = [max(map(len, [header[0], *labels])), *(max(len(h), 6) for h in header[1:])]

    def head(self) -> str:
        rule = ["-" * self.widths[0], *("-" * (width - 1) + ":" for width in self.widths[1:])]
        return f"{self.row(self.header)}\n{self.row(rule)}"

    def row(self, texts: Sequence[str]) -> str:
        figures = map(str.rjust, texts[1:], self.widths[1:])
        return f"| {' | '.join([texts[0].ljust(self.widths[0]), *figures])} |"


def figure_text(figure: float | None) -> str:
    return "" if figure is None else f"{figure:.{1 if figure < 100 else 0}f}"


@dataclass(frozen=True)
class Results:
    device: str
    routing: str
    bytes_per_us: float
    flops_per_us: float
    cells: list[Cell] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1), encoding="utf-8")

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            results = Results(**{**stored, "cells": [Cell(**cell) for cell in stored["cells"]]})
        except (KeyError, TypeError, ValueError) as failure:
            raise ValueError(f"{str(path)!r} is not a file of `--json`: {failure!r}") from None
        if not results.cells:
            raise ValueError(f"{str(path)!r} holds no timings")
        return results

    @property
    def subjects(self) -> list[str]:
        return list(dict.fromkeys(cell.subject for cell in self.cells))

    @property
    def headings(self) -> list[str]:
        """Every cell has the same."""
        return list(by_heading(self.cells[0].us))

    @property
    def title(self) -> str:
        rates = f"{self.bytes_per_us / 1e6:.2f} TB/s, {self.flops_per_us / 1e6:.0f} TFLOP/s"
        return f"{self.device} ({rates}), bf16, {self.routing} routing"


def print_results(results: Results, cells: Iterable[Cell], subjects: Sequence[str]) -> None:
    """`cells` yields those of `results`, and may still be measuring them."""

    def table() -> Table:
        return Table(["Layer", "Tokens", "Floor", *results.headings], subjects)

    def row(cell: Cell, times: Mapping[str, float]) -> str:
        figures = [cell.floor, *map(by_heading(times).get, results.headings)]
        return table().row([cell.subject, str(cell.tokens), *map(figure_text, figures)])

    for number, cell in enumerate(cells):
        if number == 0:
            print(results.title, "In a CUDA graph, µs per call:", table().head(), sep="\n\n")
        print(row(cell, cell.us), flush=True)
    if rows := [row(cell, cell.no_graph_us) for cell in results.cells if cell.no_graph_us]:
        print("\nWithout a graph, µs per call:\n", table().head(), *rows, sep="\n")
