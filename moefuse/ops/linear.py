"""`ops.lora_linear`: a linear layer with low-rank branches."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.ir.device import check_device_type, describe
from moefuse.ir.linear import LinearBranch, LinearSpec
from moefuse.ir.options import Options
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.ops.arguments import check_tensor
from moefuse.ops.lowrank import (
    LowRank,
    Sizes,
    as_branches,
    check_branch,
    planned_fields,
    vectors_of,
)
from moefuse.passes.lora.planner import plan_linear
from moefuse.runtime.executor import REMEMBERED_CALLS
from moefuse.runtime.operands import ID_DTYPES
from moefuse.runtime.operator import call_lora_linear


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lora: LowRank | Sequence[LowRank],
    adapter_ids: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.linear`, plus scale * b @ a @ x for each branch.

    Args:
        x: [..., inputs], in bf16, fp16 or fp32.
        weight: [outputs, inputs], with any strides.
        bias: [outputs].
        lora: a branch or several, with a [rank, inputs] and b [outputs, rank].
        adapter_ids: [...]. The factors are then [adapters, rank, inputs] and [adapters, outputs,
            rank], and a token takes the adapter that it names. Any other id adds nothing.
        options: those of the backend, such as `batch_invariant`.
    """
    if check_tensor("x", x, None, COMPUTE_DTYPES).dim() == 0:
        raise ValueError("x must have shape [..., inputs], got []")
    check_tensor("weight", weight, x, (x.dtype,), ["outputs", x.shape[-1]])
    outputs, inputs = (int(guard_scalar(size)) for size in weight.shape)
    if not (outputs and inputs):
        raise ValueError(f"weight must not be empty, got shape {[outputs, inputs]}")
    operands = [x if x.dim() == 2 else x.reshape(-1, inputs), weight]
    if bias is not None:
        operands.append(check_tensor("bias", bias, x, COMPUTE_DTYPES, [outputs]))
    if adapter_ids is not None:
        check_tensor("adapter_ids", adapter_ids, x, ID_DTYPES, x.shape[:-1], ", one for each token")
    branches = _checked_branches(lora, x, outputs, adapter_ids is not None)
    adapters = None
    if branches and adapter_ids is not None:
        adapters = guard_scalar(branches[0].a.shape[0])
        operands.append(adapter_ids.reshape(-1))
    for branch in branches:
        operands += [branch.a, branch.b, *vectors_of(branch)]
    sizes = (inputs, outputs, x.dtype, x.dtype, x.dtype)
    described = tuple([_describe(branch) for branch in branches])
    plan = _plan(tuple(options.items()), x.device, sizes, described, adapters, bias is not None)
    out = call_lora_linear(operands, plan)
    return out if x.dim() == 2 else out.reshape(*x.shape[:-1], outputs)


def _checked_branches(lora: Any, x: Tensor, outputs: int, has_ids: bool) -> list[LowRank]:
    """Less the empty ones, which add nothing."""
    adapters: Sizes = ["adapters"] if has_ids else []
    branches = as_branches("lora", lora)
    for branch in branches:
        adapters = check_branch("lora", branch, x, adapters, [outputs, x.shape[-1]])
    return [branch for branch in branches if branch.a.numel()]


def _describe(branch: LowRank) -> tuple[Any, ...]:
    """The fields of a `LinearBranch`, which Dynamo could not pass to `_plan`."""
    rank, scale, has_ranks = planned_fields(branch)
    return rank, branch.a.dtype, branch.b.dtype, scale, has_ranks


@functools.lru_cache(maxsize=REMEMBERED_CALLS)
def _cached_plan(
    options: Options,
    device: torch.device,
    sizes: tuple[int, int, torch.dtype, torch.dtype, torch.dtype],
    described: tuple[tuple[Any, ...], ...],
    adapters: int | None,
    has_bias: bool,
) -> str:
    check_device_type(device, ValueError)
    branches = tuple(LinearBranch(*fields) for fields in described)
    spec = LinearSpec(*sizes, branches, adapters, has_bias)
    return plan_linear(spec, describe(device, options.arch), options).to_json()


_NO_OPTIONS = Options()


@torch.compiler.assume_constant_result
def _plan(options: tuple[tuple[str, Any], ...], *description: Any) -> str:
    return _cached_plan(Options.parse(dict(options)) if options else _NO_OPTIONS, *description)
