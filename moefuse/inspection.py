"""`explain` and `dump`: what the backend would make of a model, without compiling it."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import GraphModule
from torch.nn import Module

from moefuse import torch_internals
from moefuse.backend import split_options
from moefuse.codegen.assembler import assemble
from moefuse.integrations.peft import wrappers_left_alone
from moefuse.loops import loops_left_alone
from moefuse.passes.findings import Finding
from moefuse.passes.fusion import fuse_layers, skip_layers
from moefuse.plan_files import linear_case, write, write_plan, write_router
from moefuse.report import Report
from moefuse.runtime.operator import (
    GRADIENTS_NEEDED,
)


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
    ours, settings = split_options(options or {})
    findings: list[Finding] = []

    def observe(module: GraphModule, needs_gradients: bool) -> None:
        show("before", module)
        for graph in (part.graph for part in module.modules() if isinstance(part, GraphModule)):
            if needs_gradients:
                findings.extend(skip_layers(graph, GRADIENTS_NEEDED))
            else:
                findings.extend(fuse_layers(graph, ours))
        show("after", module)

    with torch_internals.with_inductor_settings(settings):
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
    write(root / "report.txt", str(report))
    for stage, texts in listings.items():
        for number, text in enumerate(texts):
            write(root / f"graph_{number}" / f"{stage}.txt", text)
    kernels: dict[int, list[Path]] = defaultdict(list)
    for number, plan in enumerate(report.plans):
        finding = next(finding for finding in report.fused if finding.plan == plan)
        assert finding.node
        paths, folder = kernels[plan.device.arch], root / f"plan_{number}"
        paths += write_plan(plan, finding.node, folder)
        for index, norm in enumerate(finding.norms):
            paths += write_plan(linear_case(norm).plan, norm, folder / f"norm_{index}")
    for number, router in enumerate(report.routers):
        finding = next(finding for finding in report.fused if finding.router == router)
        assert finding.plan
        gpu, folder = finding.plan.device, root / f"router_{number}"
        kernels[gpu.arch] += write_router(router, finding.router_node, gpu, folder)
    for arch, paths in kernels.items():
        assemble(paths, arch)
    return report
