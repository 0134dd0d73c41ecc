"""Check the arguments of `ops.moe`, under the names that its caller knows them by."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.runtime.operands import FLOAT_DTYPES, ID_DTYPES


def check_tensor(
    name: str,
    value: object,
    like: Tensor | None,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str] | None = None,
    meaning: str = "",
) -> Tensor:
    """In `shape`, a string names a size that may have any value."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} must be on {like.device} with x, got {value.device}")
    if shape is not None and not _fits(value.shape, shape):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}]{meaning}, got {list(value.shape)}")
    return value


def _fits(actual: Sequence[int], wanted: Sequence[int | str]) -> bool:
    if len(actual) != len(wanted):
        return False
    return all(isinstance(want, str) or size == want for size, want in zip(actual, wanted))  # noqa: B905


def check_routing(x: Tensor, ids: Tensor, weights: Tensor | None) -> None:
    if check_tensor("x", x, None, COMPUTE_DTYPES).dim() == 0:
        raise ValueError("x must have shape [..., hidden], got []")
    check_tensor("expert_ids", ids, x, ID_DTYPES, [*x.shape[:-1], "top_k"])
    if weights is not None:
        check_tensor("expert_weights", weights, x, FLOAT_DTYPES, ids.shape, ", as expert_ids has")


def check_stack(
    name: str, value: object, x: Tensor, shape: list[int | str], transposed: bool
) -> Tensor:
    """`shape` and the result are [experts, outputs, inputs], however the stack is given."""
    experts, outputs, inputs = shape
    given = [experts, inputs, outputs] if transposed else shape
    hint = " with transposed=True" if transposed else ""
    stack = check_tensor(name, value, x, (x.dtype,), given, hint)
    return stack.transpose(1, 2) if transposed else stack


def check_bias(name: str, value: object, stack: Tensor) -> Tensor | None:
    if value is None:
        return None
    return check_tensor(name, value, stack, FLOAT_DTYPES, stack.shape[:2])
