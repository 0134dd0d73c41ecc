"""`torch.ops.moefuse.moe`, `route` and `routed_moe`: a layer, its router, and the two as one.

`lora_linear` is a linear layer with low-rank branches. Each carries its plan as a string, because
no pass runs when Inductor finds a graph in its cache.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.ir.definition import routed_definition
from moefuse.ir.invariance import token_by_token
from moefuse.ir.linear import LinearPlan, linear_definition
from moefuse.ir.plan import Plan
from moefuse.ir.router import Router
from moefuse.ir.spec import Operands
from moefuse.runtime.executor import Executor, Launcher, RouterLauncher
from moefuse.runtime.linear import LinearLauncher
from moefuse.runtime.loader import interpreting
from moefuse.runtime.operands import (
    check_linear_operands,
    check_names,
    check_operands,
    check_router_operands,
    named,
)
from moefuse.torch_internals import Shortcuts, break_graph_at, would_reach_its_kernel

_OPERANDS = len(Operands._fields)
GRADIENTS_NEEDED = (
    "gradients are needed, and moefuse fuses inference only: call the model under "
    "torch.no_grad() or torch.inference_mode()"
)


@functools.cache
def warn_of_gradients() -> None:
    warnings.warn(f"running unfused: {GRADIENTS_NEEDED}", stacklevel=1)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


@functools.cache
def _executor(plan: str) -> Executor[Plan]:
    return Executor(read := Plan.from_json(plan), read.operand_shapes(0), Launcher)


@functools.cache
def _router_executor(router: str) -> Executor[Router]:
    return Executor(read := Router.from_json(router), read.operand_shapes(0), RouterLauncher)


@functools.cache
def _linear_executor(plan: str) -> Executor[LinearPlan]:
    return Executor(read := LinearPlan.from_json(plan), read.operand_shapes(0), LinearLauncher)


def reload_tactics() -> None:
    """Make later calls read the tactic table again. A captured CUDA graph keeps its kernels."""
    _executor.cache_clear()
    _linear_executor.cache_clear()


def read_plan(text: str) -> Plan:
    return _executor(text).program


def read_linear_plan(text: str) -> LinearPlan:
    return _linear_executor(text).program


def read_router(text: str) -> Router:
    return _router_executor(text).program


def call_parts(arguments: Sequence[Any]) -> tuple[Operands[Any], str, dict[str, Any]]:
    """The operands of a call of `moe`, its plan, and the operands of LoRA and its epilogue."""
    plan, *extras = arguments[_OPERANDS:]
    names = read_plan(plan).spec.extra_operands
    return Operands(*arguments[:_OPERANDS]), plan, named(names, extras[0] or () if extras else ())


def router_parts(operands: Sequence[Any], router: str) -> dict[str, Any]:
    return _router_executor(router).named(operands)


def linear_parts(operands: Sequence[Any], plan: str) -> dict[str, Any]:
    return _linear_executor(plan).named(operands)


def routed_parts(operands: Sequence[Any], plan: str) -> dict[str, Any]:
    return _executor(plan).named(operands)


def _evaluate(executor: Executor[Any], operands: Sequence[Tensor]) -> list[Tensor]:
    if needs_gradients(*operands):
        warn_of_gradients()
    elif operands and (operands[0].is_cuda or interpreting()):
        return executor.run(operands)
    return _define(executor.program, executor.named(operands))


def _define(program: Plan | Router | LinearPlan, tensors: dict[str, Tensor]) -> list[Tensor]:
    """Run the PyTorch definition."""
    run: Callable[[Any], list[Tensor]]
    if isinstance(program, Plan):
        check_operands(program, tensors)
        run = functools.partial(routed_definition, program)
    elif isinstance(program, LinearPlan):
        check_linear_operands(program.spec, tensors)
        run = functools.partial(linear_definition, program.spec)
    else:
        check_router_operands(program, tensors)
        run = program
    if program.options.batch_invariant:
        return token_by_token(run, tensors, program.operand_shapes)
    return run(tensors)


def run_moe(*arguments: Any, extras: Sequence[Tensor] | None = None) -> Tensor:
    """The dispatcher gives `extras` by position, and Inductor by name."""
    executor = _executor(arguments[_OPERANDS])
    tensors = {name: t for name, t in zip(Operands._fields, arguments) if t is not None}  # noqa: B905
    if extras or len(arguments) > _OPERANDS + 1:
        tensors |= call_parts([*arguments, extras])[2]
    check_names(executor.operand_names, tensors)
    return _evaluate(executor, [tensors[name] for name in executor.operand_names])[0]


def run_routed_moe(operands: list[Tensor], plan: str) -> list[Tensor]:
    return _evaluate(_executor(plan), operands)


def run_route(operands: list[Tensor], router: str) -> list[Tensor]:
    return _evaluate(_router_executor(router), operands)


def run_lora_linear(operands: list[Tensor], plan: str) -> Tensor:
    return _evaluate(_linear_executor(plan), operands)[0]


def _infer_linear(operands: list[Tensor], plan: str) -> Tensor:
    x, spec = operands[0], read_linear_plan(plan).spec
    if needs_gradients(*operands):
        break_graph_at(LORA_LINEAR, x)
    return x.new_empty(x.shape[0], spec.outputs, dtype=spec.out_dtype)


def _infer_result(*arguments: Any) -> Tensor:
    operands, plan, extras = call_parts(arguments)
    x, spec = operands.x, read_plan(plan).spec
    if needs_gradients(*operands, *extras.values()):
        break_graph_at(MOE, x)  # the definition reads counts on the host
    return x.new_empty(x.shape[0], spec.out_features, dtype=spec.out_dtype)


def _infer_routing(operands: list[Tensor], router: str) -> list[Tensor]:
    if needs_gradients(*operands):
        break_graph_at(ROUTE, operands[0])
    shapes = read_router(router).output_shapes(operands[0].shape[0])
    return [operands[0].new_empty(shape, dtype=dtype) for shape, dtype in shapes]


def _infer_routed(operands: list[Tensor], plan: str) -> list[Tensor]:
    if needs_gradients(*operands):
        break_graph_at(ROUTED_MOE, operands[0])
    shapes = read_plan(plan).results(operands[0].shape[0]).values()
    return [operands[0].new_empty(shape, dtype=dtype) for shape, dtype in shapes]


_library = torch.library.Library("moefuse", "DEF")


def register(schema: str, run: Callable[..., Any], infer: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    untraced = torch.compiler.disable(run)  # after a graph break, Dynamo would trace the launcher
    _library.impl(name, untraced, "CPU")
    _library.impl(name, untraced, "CUDA")
    # Autograd stays on inside `run` and records the definition, at no cost to inference.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"moefuse::{name}", infer, lib=_library)
    return getattr(torch.ops.moefuse, name).default


MOE = register(
    "moe(Tensor x, Tensor ids, Tensor up, Tensor down, Tensor? weights, Tensor? gate, "
    "Tensor? up_bias, Tensor? gate_bias, Tensor? down_bias, Tensor? scalars, str plan, "
    "Tensor[]? extras=None) -> Tensor",
    run_moe,
    _infer_result,
)
ROUTE = register("route(Tensor[] operands, str router) -> Tensor[]", run_route, _infer_routing)
ROUTED_MOE = register(
    "routed_moe(Tensor[] operands, str plan) -> Tensor[]", run_routed_moe, _infer_routed
)
LORA_LINEAR = register(
    "lora_linear(Tensor[] operands, str plan) -> Tensor", run_lora_linear, _infer_linear
)
IMPLEMENTATIONS: Shortcuts = {
    MOE: run_moe,
    ROUTE: run_route,
    ROUTED_MOE: run_routed_moe,
    LORA_LINEAR: run_lora_linear,
}
_run_moe_untraced = torch.compiler.disable(run_moe)
_run_linear_untraced = torch.compiler.disable(run_lora_linear)


def skips_dispatcher(tensors: list[Tensor]) -> bool:
    """To save its cost, where it would have nothing to do."""
    return not torch.compiler.is_compiling() and would_reach_its_kernel(tensors)


def call_moe(operands: Operands[Tensor], plan: str, extras: Sequence[Tensor] = ()) -> Tensor:
    tensors = [each for each in (*operands, *extras) if each is not None]
    run = _run_moe_untraced if skips_dispatcher(tensors) else MOE
    return run(*operands, plan, *([extras] if extras else []))


def call_lora_linear(operands: list[Tensor], plan: str) -> Tensor:
    return (_run_linear_untraced if skips_dispatcher(operands) else LORA_LINEAR)(operands, plan)
