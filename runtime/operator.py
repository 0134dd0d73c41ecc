"""`torch.ops.moefuse.moe`, `route` and `routed_moe`: a layer, its router, and the two as one.

Each carries its plan as a string, because no pass runs when Inductor finds a graph in its cache.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.ir.definition import moe_definition, routed_definition
from moefuse.ir.invariance import token_by_token
from moefuse.ir.plan import Plan
from moefuse.ir.router import Router
from moefuse.ir.spec import Operands
from moefuse.runtime.executor import Executor, Launcher, RouterLauncher
from moefuse.runtime.loader import interpreting
from moefuse.runtime.operands import check_operands, check_router_operands
from moefuse.torch_internals import break_graph_at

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
    return Executor(Plan.from_json(plan), Launcher)


@functools.cache
def _router_executor(router: str) -> Executor[Router]:
    return Executor(Router.from_json(router), RouterLauncher)


def reload_tactics() -> None:
    """Make later calls read the tactic table again. A captured CUDA graph keeps its kernels."""
    _executor.cache_clear()


def read_plan(text: str) -> Plan:
    return _executor(text).program


def read_router(text: str) -> Router:
    return _router_executor(text).program


def call_parts(arguments: Sequence[Any]) -> tuple[Operands[Any], str, dict[str, Any]]:
    """The operands of a call of `moe`, its plan, and the operands of its epilogue."""
    count = len(Operands._fields)
    plan, *extras = arguments[count:]
    names = read_plan(plan).spec.extra_operands
    return Operands(*arguments[:count]), plan, _named(names, extras[0] or () if extras else ())


def router_parts(operands: Sequence[Any], router: str) -> dict[str, Any]:
    return _named(read_router(router).operand_shapes(0), operands)


def routed_parts(operands: Sequence[Any], plan: str) -> dict[str, Any]:
    return _named(read_plan(plan).operand_shapes(0), operands)


def _named(names: Collection[str], values: Sequence[Any]) -> dict[str, Any]:
    if len(names) != len(values):
        raise ValueError(f"this plan takes a list of {list(names)}, got {len(values)} tensors")
    return dict(zip(names, values, strict=True))


def _runs_kernels(tensors: dict[str, Tensor]) -> bool:
    if needs_gradients(*tensors.values()):
        warn_of_gradients()
        return False
    return next(iter(tensors.values())).is_cuda or interpreting()


def _define(program: Plan | Router, tensors: dict[str, Tensor]) -> list[Tensor]:
    """Run the PyTorch definition."""
    run = functools.partial(routed_definition, program) if isinstance(program, Plan) else program
    if program.options.batch_invariant:
        return token_by_token(run, tensors, program.operand_shapes)
    return run(tensors)


@torch.compiler.disable  # after a graph break, Dynamo would otherwise trace the launcher
def _run(*arguments: Any) -> Tensor:
    operands, plan, extras = call_parts(arguments)
    tensors, executor = operands.present() | extras, _executor(plan)
    if _runs_kernels(tensors):
        return executor(tensors)[0]
    check_operands(executor.program, tensors)
    if executor.program.options.batch_invariant:
        return _define(executor.program, tensors)[0]
    return moe_definition(executor.program.spec, operands, extras)


@torch.compiler.disable
def _route(operands: list[Tensor], router: str) -> list[Tensor]:
    tensors, executor = router_parts(operands, router), _router_executor(router)
    if _runs_kernels(tensors):
        return executor(tensors)
    check_router_operands(executor.program, tensors)
    return _define(executor.program, tensors)


@torch.compiler.disable
def _run_routed(operands: list[Tensor], plan: str) -> list[Tensor]:
    tensors, executor = routed_parts(operands, plan), _executor(plan)
    if _runs_kernels(tensors):
        return executor(tensors)
    check_operands(executor.program, tensors)
    return _define(executor.program, tensors)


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


def _register(schema: str, run: Callable[..., Any], infer: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CPU")
    _library.impl(name, run, "CUDA")
    # Autograd stays on inside `run` and records the definition, at no cost to inference.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"moefuse::{name}", infer, lib=_library)
    return getattr(torch.ops.moefuse, name).default


MOE = _register(
    "moe(Tensor x, Tensor ids, Tensor up, Tensor down, Tensor? weights, Tensor? gate, "
    "Tensor? up_bias, Tensor? gate_bias, Tensor? down_bias, Tensor? scalars, str plan, "
    "Tensor[]? extras=None) -> Tensor",
    _run,
    _infer_result,
)
ROUTE = _register("route(Tensor[] operands, str router) -> Tensor[]", _route, _infer_routing)
ROUTED_MOE = _register(
    "routed_moe(Tensor[] operands, str plan) -> Tensor[]", _run_routed, _infer_routed
)
