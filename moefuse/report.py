"""What was fused and what was skipped, as data and as a table."""

import functools
import io
import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moefuse.ir.decoding import StepPlan
from moefuse.ir.linear import LinearPlan
from moefuse.ir.plan import Plan
from moefuse.ir.router import Router
from moefuse.ir.serial import dtype_name
from moefuse.ir.sizes import T
from moefuse.passes.findings import AnyPlan, Finding

TABLE_WIDTH = 100


def table_text(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(Text, row))  # module names are text, not markup
    Console(file=(text := io.StringIO()), width=TABLE_WIDTH, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _ranges(firsts: list[int], most: int | None = None) -> Iterator[str]:
    for first, last in zip(firsts, [*(first - 1 for first in firsts[1:]), most], strict=True):
        end = "" if last == first else " and up" if last is None else f" to {last}"
        yield f"{first}{end}"


def _regime_rows(plan: Plan) -> Iterator[list[str]]:
    regimes = plan.reachable_regimes
    ranges = _ranges([regime.first_token for regime in regimes], plan.chunk_tokens)
    for regime, tokens in zip(regimes, ranges, strict=True):
        # The exact size has a ceiling for each buffer's alignment, and is long. It is near a line.
        fixed, far = (int(regime.workspace_bytes.subs(T, count)) for count in (0, 2**20))
        size = f"{round((far - fixed) / 2**20):,} T" + (f" + {fixed:,}" if fixed else "")
        choices = filter(None, [regime.schedule, regime.finalize, regime.sharing])
        yield [tokens, *choices, size]


@functools.singledispatch
def plan_text(plan: AnyPlan) -> str:
    raise NotImplementedError(type(plan).__name__)


@plan_text.register
def _experts_text(plan: Plan) -> str:
    spec = plan.spec
    traits = [
        f"{spec.top_k} of {spec.experts} experts",
        f"{spec.hidden} -> {spec.width} -> {spec.out_features}",
        dtype_name(spec.dtype),
        f"gate: {spec.pairing}",
        *(["biases"] if spec.biases else []),
        *(["batch-invariant"] if plan.options.batch_invariant else []),
        f"for {plan.device.name}",
    ]
    lines = [", ".join(traits), f"activation: {spec.activation}"]
    for name, format in (("up", spec.up_format), ("down", spec.down_format)):
        if format:
            given = ", which come rounded" if name == "up" and spec.x_is_rounded else ""
            lines.append(f"{name} weights: {format}{given}")
    if spec.branches:
        adapters = f", with one of {spec.adapters} adapters for each token" if spec.adapters else ""
        lines.append(f"LoRA: {'; '.join(map(str, spec.branches))}{adapters}")
    if spec.shared:
        lines.append(f"shared expert, {spec.shared.width} wide: {spec.shared.activation}")
    if spec.epilogue:
        lines.append(f"epilogue: {spec.epilogue}")
    if plan.chunk_tokens:
        limit = plan.options.max_workspace_bytes
        lines.append(f"chunks of at most {plan.chunk_tokens:,} tokens, to fit {limit:,} bytes")
    choices = ["schedule", "finalize", *(["sharing"] if spec.shared else [])]
    regimes = table_text(["tokens (T)", *choices, "workspace bytes, about"], _regime_rows(plan))
    return "\n".join([*map(_wrapped, lines), "", regimes])


@plan_text.register
def _linear_text(plan: LinearPlan) -> str:
    spec = plan.spec
    traits = [
        f"linear, {spec.inputs} -> {spec.outputs}",
        dtype_name(spec.dtype),
        *(["bias"] if spec.has_bias else []),
        *(["a gain for each output"] if spec.has_gain else []),
        *(["batch-invariant"] if plan.options.batch_invariant else []),
        f"for {plan.device.name}",
    ]
    adapters = f", with one of {spec.adapters} adapters for each token" if spec.adapters else ""
    branches = _wrapped(f"LoRA: {'; '.join(map(str, spec.branches)) or 'none'}{adapters}")
    ranges = _ranges([regime.first_token for regime in plan.regimes])
    rows = zip(ranges, [regime.base for regime in plan.regimes], strict=True)
    return "\n".join([", ".join(traits), branches, "", table_text(["tokens (T)", "base"], rows)])


@plan_text.register
def _step_text(plan: StepPlan) -> str:
    step, size = plan.step, plan.sizes
    traits = [
        step.kind,
        *(f"{name} = {each}" for name, each in plan.fixed),
        f"for {plan.device.name}",
    ]
    rows = [
        [role, name, dtype_name(dtype), str(list(shape)), str(dtype.itemsize * math.prod(shape))]
        for role, made in (("result", step.results(size)), ("workspace", step.buffers(size)))
        for name, (dtype, shape) in made.items()
    ]
    tensors = table_text(["role", "name", "dtype", "shape", "bytes"], rows)
    return "\n".join(
        [
            ", ".join(traits),
            textwrap.fill(str(step), TABLE_WIDTH, subsequent_indent="  "),
            "",
            tensors,
        ]
    )


def router_text(router: Router) -> str:
    projection = (
        f"{router.hidden} -> {router.experts} logits" if router.experts else "no projection"
    )
    return f"{projection}\n{_wrapped(str(router))}"


def _wrapped(line: str) -> str:
    """It breaks only between steps."""
    unbroken = re.sub(r"(?<!;) ", "\0", line)
    return textwrap.fill(unbroken, TABLE_WIDTH, subsequent_indent="  ").replace("\0", " ")


@dataclass(frozen=True)
class Report:
    fused: list[Finding]
    skipped: list[Finding]

    @staticmethod
    def of(findings: list[Finding]) -> "Report":
        return Report([f for f in findings if f.plan], [f for f in findings if not f.plan])

    @property
    def plans(self) -> list[AnyPlan]:
        """Each distinct plan once."""
        return list(dict.fromkeys(finding.plan for finding in self.fused if finding.plan))

    @property
    def routers(self) -> list[Router]:
        return list(dict.fromkeys(finding.router for finding in self.fused if finding.router))

    def __str__(self) -> str:
        if not self.fused and not self.skipped:
            return (
                "No layer of experts was found, no LoRA branch and no sampling. If the model loops "
                "over its experts in Python, call moefuse.prepare(model) first."
            )
        plans, routers = self.plans, self.routers

        def outcome(finding: Finding) -> str:
            if finding.plan is None:
                return f"skipped: {finding.reason}"
            router = f", router {routers.index(finding.router)}" if finding.router else ""
            return "; ".join([f"fused, plan {plans.index(finding.plan)}{router}", *finding.notes])

        rows = [[each.kind, each.source, outcome(each)] for each in self.fused + self.skipped]
        sections = [
            f"{len(self.fused)} fused, {len(self.skipped)} skipped",
            table_text(["kind", "source", "outcome"], rows),
            *(f"Plan {number}: {plan_text(plan)}" for number, plan in enumerate(plans)),
            *(f"Router {number}: {router_text(each)}" for number, each in enumerate(routers)),
        ]
        return "\n\n".join(sections)

    __repr__ = __str__
