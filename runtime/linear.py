"""Running a linear layer with low-rank branches on generated kernels."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from moefuse.codegen.launch import Kernel
from moefuse.codegen.linear import LinearLayer
from moefuse.ir.chunks import GRAIN, split
from moefuse.ir.device import describe
from moefuse.ir.layout import Layout
from moefuse.ir.linear import Base, LinearPlan, LinearSpec, LinearTactic
from moefuse.runtime.launcher import CallLauncher, Work
from moefuse.runtime.linear_tactics import LinearCase
from moefuse.runtime.operands import check_linear_operands, layouts_of
from moefuse.runtime.table import tactic_for
from moefuse.runtime.values import Values
from moefuse.runtime.workspace import Workspace, in_a_row


@functools.cache
def _kernels(
    spec: LinearSpec, layouts: tuple[tuple[str, Layout], ...], tactic: LinearTactic, contracts: bool
) -> list[Kernel]:
    return LinearLayer(spec, dict(layouts), tactic, contracts).kernels()


def linear_kernels(case: LinearCase, tactic: LinearTactic) -> list[Kernel]:
    contracts = not case.plan.options.batch_invariant
    return _kernels(case.plan.spec, tuple(case.layouts.items()), tactic, contracts)


def _multiply_into(name: str, values: Values) -> None:
    torch.mm(values["x"], values["weight"].T, out=values[name])


class LinearLauncher(CallLauncher):
    def __init__(
        self, plan: LinearPlan, tensors: dict[str, Tensor], tactic: LinearTactic | None = None
    ) -> None:
        check_linear_operands(plan.spec, tensors)
        spec, x, layouts = plan.spec, tensors["x"], layouts_of(tensors)
        gpu = describe(x.device) if x.is_cuda else plan.device

        @functools.cache
        def work_for(tokens: int) -> Work:
            case = LinearCase(plan, layouts, gpu, tokens)
            layer = LinearLayer(spec, layouts, tactic or tactic_for(case))
            kernels, workspace = linear_kernels(case, layer.tactic), in_a_row(layer.buffers(tokens))
            if layer.tactic.base is not Base.LIBRARY:
                return Work(kernels, workspace)
            return Work(kernels, workspace, functools.partial(_multiply_into, str(layer.partial)))

        chunks = _chunks(len(x), plan.options.max_workspace_bytes, lambda n: work_for(n).workspace)
        results = {"out": ((len(x), spec.outputs), spec.out_dtype)}
        super().__init__(tensors, spec.operand_shapes(0), results, chunks, work_for, gpu.arch)


def _chunks(tokens: int, limit: int | None, workspace: Callable[[int], Workspace]) -> list[range]:
    """The tactic decides the workspace, so chunks are halved until theirs fit."""
    chunks = split(tokens, None)
    while limit and (size := max((workspace(len(c)).size for c in chunks), default=0)) > limit:
        if len(chunks[0]) <= GRAIN:
            raise ValueError(
                f"max_workspace_bytes must be at least {size} for this layer, which is what a "
                f"chunk of {len(chunks[0])} tokens takes; got {limit}"
            )
        chunks = split(tokens, GRAIN * math.ceil(len(chunks[0]) / (2 * GRAIN)))
    return chunks
