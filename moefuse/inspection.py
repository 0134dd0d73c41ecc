"""`explain` and `dump`: what the backend would make of a model, without compiling it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.fx import GraphModule, Node

from moefuse import torch_internals
from moefuse.backend import split_options
from moefuse.codegen.assembler import assemble
from moefuse.ir.plan import Plan
from moefuse.ir.spec import Operands
from moefuse.passes.fusion import Finding, fuse_layers, skip_layers
from moefuse.passes.nodes import value_of
from moefuse.report import Report, plan_text
from moefuse.runtime.executor import choose_kernels
from moefuse.runtime.operands import layouts_of
from moefuse.runtime.operator import GRADIENTS_NEEDED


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


def _write_plan(plan: Plan, call: Node, folder: Path) -> None:
    _write(folder / "plan.json", plan.to_json(indent=2))
    _write(folder / "plan.txt", plan_text(plan))
    operands = Operands(*call.args[:-1]).present()
    tensors = {name: value_of(node) for name, node in operands.items() if isinstance(node, Node)}
    layouts = layouts_of(tensors, lambda fake: int(fake.storage_offset()) * fake.itemsize)
    traced, paths = len(tensors["x"]), []
    for regime in plan.regimes:
        tokens = traced if traced and plan.regime(traced) is regime else regime.first_token
        place = folder / f"tokens_{tokens}_{regime.schedule}"
        for kernel in choose_kernels(plan, layouts, plan.device, tokens):
            paths.append(_write(place / f"{kernel.name}.py", kernel.source))
    assemble(paths, plan.device.arch)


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
    for number, plan in enumerate(report.plans):
        call = next(finding.node for finding in report.fused if finding.plan == plan)
        assert call is not None
        _write_plan(plan, call, root / f"plan_{number}")
    return report
