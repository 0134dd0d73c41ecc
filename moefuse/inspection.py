"""`explain` and `dump`: what the backend would make of a model, without compiling it."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import GraphModule, Node
from torch.nn import Module

from moefuse import torch_internals
from moefuse.backend import split_options
from moefuse.codegen.assembler import assemble
from moefuse.codegen.launch import Kernel
from moefuse.integrations.peft import wrappers_left_alone
from moefuse.ir.device import Device
from moefuse.ir.layout import Layouts
from moefuse.ir.linear import LinearPlan
from moefuse.ir.plan import Plan
from moefuse.ir.router import Router
from moefuse.loops import loops_left_alone
from moefuse.passes.findings import Finding
from moefuse.passes.fusion import fuse_layers, skip_layers
from moefuse.passes.nodes import value_of
from moefuse.report import Report, plan_text, router_text
from moefuse.runtime.executor import choose_kernels
from moefuse.runtime.linear import linear_kernels
from moefuse.runtime.linear_tactics import LinearCase
from moefuse.runtime.operands import layouts_of
from moefuse.runtime.operator import (
    GRADIENTS_NEEDED,
    call_parts,
    linear_parts,
    read_linear_plan,
    routed_parts,
    router_parts,
)
from moefuse.runtime.routing import router_kernels, router_tactic
from moefuse.runtime.table import tactic_for


def _inspect(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any] | None,
    show: Callable[[str, GraphModule], None] = lambda stage, module: None,
) -> Report:
    """`show` sees each graph at the stages "before" and "after"."""
    if not callable(function):
        raise TypeError(
            f"model_or_fn must be a module or a function, got {type(function).__name__}"
        )
    ours, _ = split_options(options or {})
    findings: list[Finding] = []

    def observe(module: GraphModule, needs_gradients: bool) -> None:
        show("before", module)
        for graph in (part.graph for part in module.modules() if isinstance(part, GraphModule)):
            if needs_gradients:
                findings.extend(skip_layers(graph, GRADIENTS_NEEDED))
            else:
                findings.extend(fuse_layers(graph, ours))
        show("after", module)

    torch_internals.observe_graphs(function, args, kwargs, observe)
    if isinstance(model := getattr(function, "__self__", function), Module):
        findings += loops_left_alone(model) + wrappers_left_alone(model)
    return Report.of(findings)


def explain(
    model_or_fn: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Call the model once, and report what the backend fuses in such a call.

    `options` are those of `torch.compile`. The model and its inputs may be on the meta device.
    """
    return _inspect(model_or_fn, args, kwargs, options)


def _write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text.rstrip() + "\n", encoding="utf-8")
    return path


def _layouts(operands: Mapping[str, Node]) -> tuple[Layouts, int]:
    """And the number of tokens."""
    tensors = {name: value_of(node) for name, node in operands.items()}
    layouts = layouts_of(tensors, lambda fake: int(fake.storage_offset()) * fake.itemsize)
    return layouts, len(next(iter(tensors.values())))


def call_layouts(plan: Plan, call: Node) -> tuple[Layouts, int]:
    """Of a fused layer's operands in the traced call, and its number of tokens."""
    if plan.wiring:
        return _layouts(routed_parts(*call.args))  # type: ignore[arg-type]
    given, _, extras = call_parts(call.args)
    return _layouts(given.present() | extras)


def linear_case(call: Node) -> LinearCase:
    """As the operator was traced."""
    plan = read_linear_plan(str(call.args[1]))
    layouts, tokens = _layouts(linear_parts(*call.args))  # type: ignore[arg-type]
    return LinearCase(plan, layouts, plan.device, tokens)


def _write_kernels(kernels: Sequence[Kernel], folder: Path) -> list[Path]:
    return [_write(folder / kernel.file_name, kernel.source) for kernel in kernels]


def _write_linear(traced: LinearCase, folder: Path) -> list[Path]:
    plan, paths = traced.plan, []
    for regime in plan.regimes:
        is_traced = traced.tokens and plan.regime(traced.tokens) is regime
        case = traced if is_traced else traced._replace(tokens=regime.first_token)
        tactic = tactic_for(case)
        kernels = linear_kernels(case, tactic)
        paths += _write_kernels(kernels, folder / f"tokens_{case.tokens}_{tactic.base}")
    return paths


def _write_plan(plan: Plan | LinearPlan, call: Node, folder: Path) -> list[Path]:
    _write(folder / "plan.json", plan.to_json(indent=2))
    _write(folder / "plan.txt", plan_text(plan))
    if isinstance(plan, LinearPlan):
        return _write_linear(linear_case(call), folder)
    (layouts, traced), paths = call_layouts(plan, call), []
    traced = plan.at_once(traced)
    for regime in plan.reachable_regimes:
        tokens = traced if traced and plan.regime(traced) is regime else regime.first_token
        kernels = choose_kernels(plan, layouts, plan.device, tokens)
        paths += _write_kernels(kernels, folder / f"tokens_{tokens}_{regime.schedule}")
    return paths


def _write_router(router: Router, call: Node | None, gpu: Device, folder: Path) -> list[Path]:
    """With no call of its own, its kernels are among those of its layer's plan."""
    _write(folder / "router.json", router.to_json(indent=2))
    _write(folder / "router.txt", router_text(router))
    if call is None:
        return []
    layouts, tokens = _layouts(router_parts(*call.args))  # type: ignore[arg-type]
    kernels = router_kernels(router, layouts, router_tactic(router, layouts, gpu, tokens or 1))
    return _write_kernels(kernels, folder / f"tokens_{tokens or 1}")


def dump(
    model_or_fn: Callable[..., Any],
    args: Sequence[Any],
    directory: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """As `explain`, and write the graphs, plans, kernels and PTX to a new or empty directory."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the model's inputs, got {type(args).__name__}")
    root = Path(directory).expanduser()
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise FileExistsError(f"directory must be new or empty, got {str(root)!r}, which is not")
    listings: dict[str, list[str]] = {"before": [], "after": []}

    def show(stage: str, module: GraphModule) -> None:
        listings[stage].append(module.print_readable(print_output=False))

    report = _inspect(model_or_fn, args, kwargs or {}, options, show)
    _write(root / "report.txt", str(report))
    for stage, texts in listings.items():
        for number, text in enumerate(texts):
            _write(root / f"graph_{number}" / f"{stage}.txt", text)
    kernels: dict[int, list[Path]] = defaultdict(list)
    for number, plan in enumerate(report.plans):
        finding = next(finding for finding in report.fused if finding.plan == plan)
        assert finding.node
        paths, folder = kernels[plan.device.arch], root / f"plan_{number}"
        paths += _write_plan(plan, finding.node, folder)
        for index, norm in enumerate(finding.norms):
            paths += _write_plan(linear_case(norm).plan, norm, folder / f"norm_{index}")
    for number, router in enumerate(report.routers):
        finding = next(finding for finding in report.fused if finding.router == router)
        assert finding.plan
        gpu, folder = finding.plan.device, root / f"router_{number}"
        kernels[gpu.arch] += _write_router(router, finding.router_node, gpu, folder)
    for arch, paths in kernels.items():
        assemble(paths, arch)
    return report
