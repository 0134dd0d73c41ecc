"""Checking a call's tensors against its spec, and describing their layouts."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from moefuse.ir.layout import ALIGNMENT, Layout, is_read_in_place
from moefuse.ir.plan import Plan
from moefuse.ir.router import Router
from moefuse.ir.spec import COMPUTE_DTYPES, MAX_SLOTS, MoeSpec

ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
FLOAT_DTYPES = (*COMPUTE_DTYPES, torch.float64)
ROUTER_DTYPES = (*COMPUTE_DTYPES, torch.bool)


def tf32_allowed(dtype: torch.dtype = torch.float32) -> bool:
    return dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def allowed_dtypes(spec: MoeSpec, name: str) -> tuple[torch.dtype, ...]:
    if name.startswith("router_"):
        return ROUTER_DTYPES
    name = name.removeprefix("shared_")
    if name in ("x", "gate", "up", "down"):
        return (spec.dtype,)
    return {"ids": ID_DTYPES, "scalars": (torch.float32,)}.get(name, FLOAT_DTYPES)


def _check(
    tensors: dict[str, Tensor],
    shapes: dict[str, tuple[int, ...]],
    allowed: Callable[[str], tuple[torch.dtype, ...]],
) -> None:
    """Kernels trust their operands, so nothing is launched on ones that differ from the spec."""
    if tensors.keys() != shapes.keys():
        raise ValueError(f"this plan takes the operands {sorted(shapes)}, got {sorted(tensors)}")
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


def layouts_of(
    tensors: dict[str, Tensor], address: Callable[[Tensor], int] = Tensor.data_ptr
) -> dict[str, Layout]:
    return {
        name: Layout(tensor.dtype, tensor.stride(), address(tensor) % ALIGNMENT == 0)
        if is_read_in_place(name)
        else Layout(tensor.dtype, ())
        for name, tensor in tensors.items()
    }


def make_dense(tensors: dict[str, Tensor]) -> None:
    """Copy those per-call operands that are not contiguous and aligned."""
    for name, tensor in tensors.items():
        if not is_read_in_place(name) and (
            tensor.data_ptr() % ALIGNMENT or not tensor.is_contiguous()
        ):
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
