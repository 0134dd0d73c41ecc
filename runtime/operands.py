"""Checking a call's tensors against its spec, and describing their layouts."""

import functools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from moefuse.ir.codes import Code
from moefuse.ir.formats import OPERAND_DTYPES
from moefuse.ir.layout import ALIGNMENT, Layout, is_read_in_place
from moefuse.ir.linear import LinearSpec
from moefuse.ir.plan import Plan
from moefuse.ir.router import Router
from moefuse.ir.spec import COMPUTE_DTYPES, MAX_SLOTS, MoeSpec
from moefuse.torch_internals import matmul_precision

ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
FLOAT_DTYPES = (*COMPUTE_DTYPES, torch.float64)
ROUTER_DTYPES = (*COMPUTE_DTYPES, torch.bool)


def tf32_allowed(dtype: torch.dtype = torch.float32) -> bool:
    return dtype is torch.float32 and matmul_precision() == "tf32"


def allowed_dtypes(spec: MoeSpec, name: str) -> tuple[torch.dtype, ...]:
    if name.startswith("router_"):
        return ROUTER_DTYPES
    if name.startswith("lora"):
        kinds = {"scale": (torch.float32,), "ranks": (torch.int32,)}
        return kinds.get(name.partition("_")[2], COMPUTE_DTYPES)
    stack, _, part = name.partition("_")
    if stack in spec.stacks and part in OPERAND_DTYPES:
        return OPERAND_DTYPES[part]
    if name == "x_scale":
        return OPERAND_DTYPES["input_scale"]
    if name in spec.stacks and (format := spec.format_of(name)):
        return (format.code.dtype,)
    if name == "x" and spec.x_is_rounded:
        return (Code.FP8.dtype,)
    name = name.removeprefix("shared_").removeprefix("adapter_")
    if name in ("x", "gate", "up", "down"):
        return (spec.dtype,)
    return {"ids": ID_DTYPES, "scalars": (torch.float32,)}.get(name, FLOAT_DTYPES)


def named[Operand](names: Collection[str], values: Sequence[Operand]) -> dict[str, Operand]:
    if len(names) != len(values):
        raise ValueError(f"this plan takes a list of {list(names)}, got {len(values)} tensors")
    return dict(zip(names, values, strict=True))


def check_names(names: Collection[str], tensors: dict[str, Tensor]) -> None:
    if tensors.keys() != set(names):
        raise ValueError(f"this plan takes the operands {sorted(names)}, got {sorted(tensors)}")


def _check(
    tensors: dict[str, Tensor],
    shapes: dict[str, tuple[int, ...]],
    allowed: Callable[[str], tuple[torch.dtype, ...]],
) -> None:
    """Kernels trust their operands, so nothing is launched on ones that differ from the spec."""
    check_names(shapes, tensors)
    first, device = next((name, tensor.device) for name, tensor in tensors.items())
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name]:
            raise ValueError(f"{name} must have shape {shapes[name]}, got {tuple(tensor.shape)}")
        if tensor.dtype not in (dtypes := allowed(name)):
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"{name} must be on {device} with {first}, got {tensor.device}")


def check_router_operands(router: Router, tensors: dict[str, Tensor]) -> None:
    tokens = len(next(iter(tensors.values())))
    _check(tensors, router.operand_shapes(tokens), lambda _: ROUTER_DTYPES)


def check_operands(plan: Plan, tensors: dict[str, Tensor]) -> None:
    x, spec = tensors["x"], plan.spec
    _check(tensors, plan.operand_shapes(len(x)), functools.partial(allowed_dtypes, spec))
    if (slots := len(x) * spec.top_k) > MAX_SLOTS:
        raise ValueError(f"tokens times experts per token must be at most {MAX_SLOTS}, got {slots}")


def check_linear_operands(spec: LinearSpec, tensors: dict[str, Tensor]) -> None:
    exact = {"x": spec.dtype, "weight": spec.weight_dtype, "gain": torch.float32}
    for name, branch in spec.named_branches.items():
        exact |= {f"{name}_a": branch.a_dtype, f"{name}_b": branch.b_dtype}
        exact |= {f"{name}_scale": torch.float32, f"{name}_ranks": torch.int32}
    allowed = {"ids": ID_DTYPES, "bias": COMPUTE_DTYPES} | {n: (each,) for n, each in exact.items()}
    _check(tensors, spec.operand_shapes(len(tensors["x"])), allowed.__getitem__)


def layouts_of(
    tensors: dict[str, Tensor], address: Callable[[Tensor], int] = Tensor.data_ptr
) -> dict[str, Layout]:
    return {
        name: Layout(tensor.dtype, tensor.stride(), address(tensor) % ALIGNMENT == 0)
        if is_read_in_place(name)
        else Layout(tensor.dtype, ())
        for name, tensor in tensors.items()
    }


def needs_copy(name: str, tensor: Tensor) -> bool:
    """Kernels take all operands but the weights to be contiguous and aligned."""
    is_dense = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0
    return not (is_dense or is_read_in_place(name))
