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
from moefuse.ops.lowrank import LowRank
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
    for a, b, scale, ranks in branches:
        operands += [a, b, *[each.reshape(-1) for each in (scale, ranks) if torch.is_tensor(each)]]
    sizes = (inputs, outputs, x.dtype, x.dtype, x.dtype)
    described = tuple([_describe(branch) for branch in branches])
    plan = _plan(tuple(options.items()), x.device, sizes, described, adapters, bias is not None)
    out = call_lora_linear(operands, plan)
    return out if x.dim() == 2 else out.reshape(*x.shape[:-1], outputs)


def _checked_branches(lora: Any, x: Tensor, outputs: int, has_ids: bool) -> list[LowRank]:
    """Less the empty ones, which add nothing."""
    branches = [lora] if isinstance(lora, LowRank) else lora
    if not isinstance(branches, list | tuple) or not all(isinstance(b, LowRank) for b in branches):
        raise TypeError(f"lora must be a LowRank or a list of them, got {type(lora).__name__}")
    stacked: list[int | str] = ["adapters"] if has_ids else []
    hint = " with adapter_ids" if has_ids else " without adapter_ids"
    for a, b, scale, ranks in branches:
        check_tensor("lora.a", a, x, COMPUTE_DTYPES, [*stacked, "rank", x.shape[-1]], hint)
        stacked = [*a.shape[:-2]]
        check_tensor("lora.b", b, x, COMPUTE_DTYPES, [*stacked, outputs, a.shape[-2]], hint)
        if isinstance(scale, Tensor):
            _check_each_adapter("lora.scale", scale, x, torch.float32, stacked)
        elif not isinstance(scale, int | float):
            raise TypeError(f"lora.scale must be a number or a tensor, got {type(scale).__name__}")
        if ranks is not None:
            _check_each_adapter("lora.ranks", ranks, x, torch.int32, stacked)
    return [branch for branch in branches if branch.a.numel()]


def _check_each_adapter(
    name: str, value: Tensor, x: Tensor, dtype: torch.dtype, stacked: list[int | str]
) -> None:
    is_lone_number = not stacked and isinstance(value, Tensor) and value.dim() == 0
    shape = [] if is_lone_number else stacked or [1]
    check_tensor(name, value, x, (dtype,), shape, ", one for each adapter")


def _describe(branch: LowRank) -> tuple[Any, ...]:
    """The fields of a `LinearBranch`, which Dynamo could not pass to `_plan`."""
    a, b, scale, ranks = branch
    constant = None if isinstance(scale, Tensor) else float(guard_scalar(scale))
    return guard_scalar(a.shape[-2]), a.dtype, b.dtype, constant, ranks is not None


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
