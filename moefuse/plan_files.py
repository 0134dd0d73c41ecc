"""The files of a dump: each plan as text and as JSON, and the kernels of its traced call."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor
from torch.fx import Node

from moefuse.codegen.launch import Kernel
from moefuse.ir.decoding import StepPlan
from moefuse.ir.device import Device
from moefuse.ir.layout import Layouts
from moefuse.ir.linear import LinearPlan
from moefuse.ir.plan import Plan
from moefuse.ir.router import Router
from moefuse.passes.decoding.fusion import step_tensors
from moefuse.passes.findings import AnyPlan
from moefuse.passes.nodes import value_of
from moefuse.report import plan_text, router_text
from moefuse.runtime.decoding import needs_copy_for, step_kernels
from moefuse.runtime.executor import choose_kernels
from moefuse.runtime.linear import linear_kernels
from moefuse.runtime.linear_tactics import LinearCase
from moefuse.runtime.operands import layouts_of
from moefuse.runtime.operator import (
    call_parts,
    linear_parts,
    read_linear_plan,
    routed_parts,
    router_parts,
)
from moefuse.runtime.routing import router_kernels, router_tactic
from moefuse.runtime.table import tactic_for


def write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text.rstrip() + "\n", encoding="utf-8")
    return path


def _address(fake: Tensor) -> int:
    return int(fake.storage_offset()) * fake.itemsize


def _layouts(operands: Mapping[str, Node]) -> tuple[Layouts, int]:
    """And the number of tokens."""
    tensors = {name: value_of(node) for name, node in operands.items()}
    return layouts_of(tensors, _address), len(next(iter(tensors.values())))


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
    return [write(folder / kernel.file_name, kernel.source) for kernel in kernels]


@functools.singledispatch
def _write_calls(plan: AnyPlan, call: Node, folder: Path) -> list[Path]:
    """The kernels of the traced call, and of one call in each other regime."""
    raise NotImplementedError(type(plan).__name__)


@_write_calls.register
def _write_experts(plan: Plan, call: Node, folder: Path) -> list[Path]:
    (layouts, traced), paths = call_layouts(plan, call), []
    traced = plan.at_once(traced)
    for regime in plan.reachable_regimes:
        tokens = traced if traced and plan.regime(traced) is regime else regime.first_token
        kernels = choose_kernels(plan, layouts, plan.device, tokens)
        paths += _write_kernels(kernels, folder / f"tokens_{tokens}_{regime.schedule}")
    return paths


@_write_calls.register
def _write_linear(plan: LinearPlan, call: Node, folder: Path) -> list[Path]:
    traced, paths = linear_case(call), []
    for regime in plan.regimes:
        is_traced = traced.tokens and plan.regime(traced.tokens) is regime
        case = traced if is_traced else traced._replace(tokens=regime.first_token)
        tactic = tactic_for(case)
        kernels = linear_kernels(case, tactic)
        paths += _write_kernels(kernels, folder / f"tokens_{case.tokens}_{tactic.base}")
    return paths


@_write_calls.register
def _write_step(plan: StepPlan, call: Node, folder: Path) -> list[Path]:
    def as_launched(name: str, tensor: Tensor) -> Tensor:
        return tensor.contiguous() if needs_copy_for(plan.step, name, tensor) else tensor

    tensors = {name: as_launched(name, tensor) for name, tensor in step_tensors(call).items()}
    kernels = step_kernels(plan.step, tensors, plan.device, _address)
    return _write_kernels(kernels, folder / f"batch_{plan.step.sizes(tensors)['B']}")


def write_plan(plan: AnyPlan, call: Node, folder: Path) -> list[Path]:
    """Gives the paths of its kernels."""
    write(folder / "plan.json", plan.to_json(indent=2))
    write(folder / "plan.txt", plan_text(plan))
    return _write_calls(plan, call, folder)


def write_router(router: Router, call: Node | None, gpu: Device, folder: Path) -> list[Path]:
    """With no call of its own, its kernels are among those of its layer's plan."""
    write(folder / "router.json", router.to_json(indent=2))
    write(folder / "router.txt", router_text(router))
    if call is None:
        return []
    layouts, tokens = _layouts(router_parts(*call.args))  # type: ignore[arg-type]
    kernels = router_kernels(router, layouts, router_tactic(router, layouts, gpu, tokens or 1))
    return _write_kernels(kernels, folder / f"tokens_{tokens or 1}")
