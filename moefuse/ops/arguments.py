"""Check the arguments of `ops.moe`, under the names that its caller knows them by."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.ir.spec import COMPUTE_DTYPES, Operands
from moefuse.ops.quantized import PER_BYTE, STORAGE, Quantized, check_kinds, check_pair
from moefuse.runtime.operands import FLOAT_DTYPES, ID_DTYPES

Shape = tuple[int, int, int]  # [experts, outputs, inputs]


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


def _check_routing(x: Tensor, ids: Tensor, weights: Tensor | None) -> None:
    if check_tensor("x", x, None, (*COMPUTE_DTYPES, STORAGE["fp8"])).dim() == 0:
        raise ValueError("x must have shape [..., hidden], got []")
    check_tensor("expert_ids", ids, x, ID_DTYPES, [*x.shape[:-1], "top_k"])
    if weights is not None:
        check_tensor("expert_weights", weights, x, FLOAT_DTYPES, ids.shape, ", as expert_ids has")


def _check_stack(
    name: str,
    value: object,
    x: Tensor,
    dtype: torch.dtype,
    shape: list[int | str],
    transposed: bool,
) -> Shape:
    """`shape` and the result are [experts, outputs, inputs], however the stack is given."""
    (experts, outputs, inputs), per_byte = shape, 1
    hint = " with transposed=True" if transposed else ""
    if isinstance(value, Quantized):
        check_kinds(name, value)
        per_byte, dtype = PER_BYTE[value.format], STORAGE[value.format]
        hint, name, value = f"{hint} for {value.format}", f"{name}.codes", value.codes
    if not isinstance(inputs, str):
        inputs = (inputs + per_byte - 1) // per_byte
    given = [experts, inputs, outputs] if transposed else [experts, outputs, inputs]
    first, second, third = check_tensor(name, value, x, (dtype,), given, hint).shape
    return (first, third, second * per_byte) if transposed else (first, second, third * per_byte)


def _sketch(value: object) -> str:
    return f"{len(value)} items" if isinstance(value, tuple | list) else type(value).__name__


def split_gate_and_up(gate_up: Any, bias: Any) -> tuple[Any, Any, Any, Any]:
    """The gate, up, and their biases. Unless a pair is given, up's stand for both."""
    if isinstance(gate_up, Quantized) or not isinstance(gate_up, tuple | list):
        return None, gate_up, None, bias
    bias = (None, None) if bias is None else bias
    for name, value in (("gate_up", gate_up), ("gate_up_bias", bias)):
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise TypeError(f"{name} must be a pair (gate, up), got {_sketch(value)}")
    return gate_up[0], gate_up[1], bias[0], bias[1]


def check_arguments(
    given: Operands[Any], transposed: bool, out_dtype: torch.dtype | None
) -> tuple[torch.dtype, Shape, Shape]:
    """Gives the dtype to compute in, and the shapes of the up and the down stack."""
    x, separate = given.x, given.gate is not None
    _check_routing(x, given.ids, given.weights)
    if (dtype := x.dtype if x.dtype in COMPUTE_DTYPES else out_dtype) is None:
        raise TypeError(f"x in {x.dtype} needs an out_dtype, got None")
    up = _check_stack("gate_up", given.up, x, dtype, ["experts", "rows", x.shape[-1]], transposed)
    down = _check_stack("down", given.down, x, dtype, [up[0], "outputs", "width"], transposed)
    rows, width = up[1], down[2]
    if rows != width and (separate or rows != 2 * width):
        wanted = f"{width}" if separate else f"{2 * width} (gated) or {width}"
        raise ValueError(f"gate_up must have {wanted} rows per expert, to fit down, got {rows}")
    if separate:
        _check_stack("gate_up", given.gate, x, dtype, list(up), transposed)
        check_pair(given.gate, given.up)
    for name, bias, shape in (
        ("gate_up_bias", given.gate_bias, up),
        ("gate_up_bias", given.up_bias, up),
        ("down_bias", given.down_bias, down),
    ):
        if bias is not None:
            check_tensor(name, bias, x, FLOAT_DTYPES, shape[:2])
    return dtype, up, down
