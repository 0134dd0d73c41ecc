"""What was fused and what was skipped, as data and as a table."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moefuse.ir.plan import Plan
from moefuse.ir.serial import dtype_name
from moefuse.ir.sizes import T
from moefuse.passes.fusion import Finding

TABLE_WIDTH = 100


def table_text(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(Text, row))  # module names are text, not markup
    Console(file=(text := io.StringIO()), width=TABLE_WIDTH, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _regime_rows(plan: Plan) -> Iterator[list[str]]:
    ends = [regime.first_token - 1 for regime in plan.regimes[1:]]
    for regime, last in zip(plan.regimes, [*ends, None], strict=True):
        first = regime.first_token
        tokens = f"{first} and up" if last is None else f"{first} to {last}"
        # The exact size has a ceiling for each buffer's alignment, and is long. It is near a line.
        fixed, far = (int(regime.workspace_bytes.subs(T, count)) for count in (0, 2**20))
        size = f"{round((far - fixed) / 2**20):,} T" + (f" + {fixed:,}" if fixed else "")
        yield [str(first) if first == last else tokens, regime.schedule, regime.finalize, size]


def plan_text(plan: Plan) -> str:
    spec = plan.spec
    traits = [
        f"{spec.top_k} of {spec.experts} experts",
        f"{spec.hidden} -> {spec.width} -> {spec.out_features}",
        dtype_name(spec.dtype),
        f"gate: {spec.pairing}",
        *(["biases"] if spec.biases else []),
        f"for {plan.device.name}",
    ]
    header = ["tokens (T)", "schedule", "finalize", "workspace bytes, about"]
    regimes = table_text(header, _regime_rows(plan))
    return f"{', '.join(traits)}\nactivation: {spec.activation}\n\n{regimes}"


@dataclass(frozen=True)
class Report:
    fused: list[Finding]
    skipped: list[Finding]

    @staticmethod
    def of(findings: list[Finding]) -> "Report":
        return Report([f for f in findings if f.plan], [f for f in findings if not f.plan])

    @property
    def plans(self) -> list[Plan]:
        """Each distinct plan once."""
        return list(dict.fromkeys(finding.plan for finding in self.fused if finding.plan))

    def __str__(self) -> str:
        if not self.fused and not self.skipped:
            return (
                "No expert GEMMs were found. moefuse fuses experts that are written with a grouped "
                "GEMM, or with bmm on indexed weights; in transformers, load the model with "
                'experts_implementation="grouped_mm".'
            )
        outcomes = {plan: f"fused, plan {number}" for number, plan in enumerate(self.plans)}
        rows = [
            [f.kind, f.source, outcomes[f.plan] if f.plan else f"skipped: {f.reason}"]
            for f in self.fused + self.skipped
        ]
        sections = [
            f"{len(self.fused)} fused, {len(self.skipped)} skipped",
            table_text(["kind", "source", "outcome"], rows),
            *(f"Plan {number}: {plan_text(plan)}" for number, plan in enumerate(self.plans)),
        ]
        return "\n\n".join(sections)

    __repr__ = __str__
