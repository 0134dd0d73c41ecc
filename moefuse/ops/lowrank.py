"""The factors of a LoRA branch, as the operators take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.ops.arguments import check_tensor

Sizes = list[int | str]  # a string names a size that may have any value


class LowRank(NamedTuple):
    """Adds scale * b @ a @ x to a projection of x.

    With `adapter_ids`, both factors start with a dimension of adapters. For a layer of experts, a
    dimension of experts comes next.
    """

    a: Tensor  # [..., rank, inputs]
    b: Tensor  # [..., outputs, rank]; quickest where its outputs are contiguous
    scale: float | Tensor = 1.0  # a tensor is fp32, with one number for each adapter
    ranks: Tensor | None = None  # int32 [adapters]: the factors past an adapter's own are not read


def as_branches(name: str, given: Any) -> Sequence[LowRank]:
    branches = [given] if isinstance(given, LowRank) else given
    if not isinstance(branches, list | tuple) or not all(isinstance(b, LowRank) for b in branches):
        raise TypeError(f"{name} must be a LowRank or a list of them, got {type(given).__name__}")
    return branches


def check_branch(name: str, branch: LowRank, x: Tensor, adapters: Sizes, weight: Sizes) -> Sizes:
    """`weight` is the shape of what it adapts. Gives `adapters` as the next branch must have it."""
    (a, b, scale, ranks), (*experts, outputs, inputs) = branch, weight
    hint = f" with{'' if adapters else 'out'} adapter_ids"
    check_tensor(f"{name}.a", a, x, COMPUTE_DTYPES, [*adapters, *experts, "rank", inputs], hint)
    adapters = [*a.shape[: len(adapters)]]
    check_tensor(f"{name}.b", b, x, COMPUTE_DTYPES, [*a.shape[:-2], outputs, a.shape[-2]], hint)
    if isinstance(scale, Tensor):
        _check_each_adapter(f"{name}.scale", scale, x, torch.float32, adapters)
    elif not isinstance(scale, int | float):
        raise TypeError(f"{name}.scale must be a number or a tensor, got {type(scale).__name__}")
    if ranks is not None:
        _check_each_adapter(f"{name}.ranks", ranks, x, torch.int32, adapters)
    return adapters


def _check_each_adapter(
    name: str, value: Tensor, x: Tensor, dtype: torch.dtype, adapters: Sizes
) -> None:
    is_lone_number = not adapters and isinstance(value, Tensor) and value.dim() == 0
    shape = [] if is_lone_number else adapters or [1]
    check_tensor(name, value, x, (dtype,), shape, ", one for each adapter")


def planned_fields(branch: LowRank) -> tuple[int, float | None, bool]:
    """Its rank, its scale unless that is an operand, and whether it has `ranks`."""
    constant = None if isinstance(branch.scale, Tensor) else float(guard_scalar(branch.scale))
    return int(guard_scalar(branch.a.shape[-2])), constant, branch.ranks is not None


def vectors_of(branch: LowRank) -> list[Tensor]:
    """Its operands after the factors."""
    return [each.reshape(-1) for each in (branch.scale, branch.ranks) if isinstance(each, Tensor)]
