"""`torch.ops.moefuse.moe`, the one operator that a fused layer becomes.

It carries its plan as a string, because no pass runs when Inductor finds a graph in its cache.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from moefuse.ir.definition import moe_definition
from moefuse.ir.plan import Plan
from moefuse.ir.spec import Operands
from moefuse.runtime.executor import Executor
from moefuse.runtime.loader import interpreting
from moefuse.runtime.operands import check_operands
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
def executor_for(plan: str) -> Executor:
    return Executor(Plan.from_json(plan))


@torch.compiler.disable  # after a graph break, Dynamo would otherwise trace the launcher
def _run(*arguments: Any) -> Tensor:
    *tensors, plan = arguments
    operands, executor = Operands(*tensors), executor_for(plan)
    if needs_gradients(*tensors):
        warn_of_gradients()
    elif operands.x.is_cuda or interpreting():
        return executor(operands.present())
    check_operands(executor.plan.spec, operands.present())
    return moe_definition(executor.plan.spec, operands)


def _infer_result(*arguments: Any) -> Tensor:
    *tensors, plan = arguments
    if needs_gradients(*tensors):
        break_graph_at(MOE, tensors[0])  # the definition reads counts on the host
    x, spec = tensors[0], executor_for(plan).plan.spec
    return x.new_empty(x.shape[0], spec.out_features, dtype=spec.out_dtype)


_library = torch.library.Library("moefuse", "DEF")
_library.define(
    "moe(Tensor x, Tensor ids, Tensor up, Tensor down, Tensor? weights, Tensor? gate, "
    "Tensor? up_bias, Tensor? gate_bias, Tensor? down_bias, Tensor? scalars, str plan) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("moe", _run, "CPU")
_library.impl("moe", _run, "CUDA")
# Autograd stays on inside `_run` and records the definition, at no cost to inference.
_library.impl("moe", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("moefuse::moe", _infer_result, lib=_library)

MOE = torch.ops.moefuse.moe.default
