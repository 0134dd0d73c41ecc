"""Checking a call's tensors against its spec, and describing their layouts."""

from collections.abc import Callable

import torch
from torch import Tensor

from moefuse.ir.layout import ALIGNMENT, PER_CALL_OPERANDS, Layout
from moefuse.ir.spec import COMPUTE_DTYPES, MAX_SLOTS, MoeSpec

ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
FLOAT_DTYPES = (*COMPUTE_DTYPES, torch.float64)


def allowed_dtypes(spec: MoeSpec, name: str) -> tuple[torch.dtype, ...]:
    if name in ("x", "gate", "up", "down"):
        return (spec.dtype,)
    return {"ids": ID_DTYPES, "scalars": (torch.float32,)}.get(name, FLOAT_DTYPES)


def check_operands(spec: MoeSpec, tensors: dict[str, Tensor]) -> None:
    """Kernels trust their operands, so nothing is launched on ones that differ from the spec."""
    x = tensors["x"]
    shapes = spec.operand_shapes(len(x))
    if tensors.keys() != shapes.keys():
        raise ValueError(f"this plan takes the operands {sorted(shapes)}, got {sorted(tensors)}")
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name]:
            raise ValueError(f"{name} must have shape {shapes[name]}, got {tuple(tensor.shape)}")
        if tensor.dtype not in (dtypes := allowed_dtypes(spec, name)):
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if tensor.device != x.device:
            raise ValueError(f"{name} must be on {x.device} with x, got {tensor.device}")
    if (slots := len(x) * spec.top_k) > MAX_SLOTS:
        raise ValueError(f"tokens times experts per token must be at most {MAX_SLOTS}, got {slots}")


def layouts_of(
    tensors: dict[str, Tensor], address: Callable[[Tensor], int] = Tensor.data_ptr
) -> dict[str, Layout]:
    return {
        name: Layout(tensor.dtype, ())
        if name in PER_CALL_OPERANDS
        else Layout(tensor.dtype, tensor.stride(), address(tensor) % ALIGNMENT == 0)
        for name, tensor in tensors.items()
    }


def make_dense(tensors: dict[str, Tensor]) -> None:
    """Copy those per-call operands that are not contiguous and aligned."""
    for name in PER_CALL_OPERANDS:
        tensor = tensors.get(name)
        if tensor is not None and (tensor.data_ptr() % ALIGNMENT or not tensor.is_contiguous()):
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
