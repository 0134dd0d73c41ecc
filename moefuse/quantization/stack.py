"""Quantised weights as part of a model."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from moefuse.ops.quantized import Quantized, format_fields, read_format


class QuantizedStack(nn.Module):
    """Takes the place and the name of a dense parameter, and has its shape, dtype and device.

    It is no tensor, so code that knows only dense weights fails on it, and cannot misread codes.
    """

    def __init__(self, stack: Quantized, dtype: torch.dtype, transposed: bool = False) -> None:
        """`transposed` says that the parameter was [E, depth, rows]. `stack` never is."""
        super().__init__()
        experts, rows, depth = stack.shape
        self.shape = torch.Size((experts, depth, rows) if transposed else (experts, rows, depth))
        self.dtype, self.transposed = dtype, transposed
        tensors = {k: v.detach() for k, v in stack._asdict().items() if isinstance(v, Tensor)}
        self.settings = {k: v for k, v in stack._asdict().items() if k not in tensors}
        self.tensor_names = tuple(tensors)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    @property
    def quantized(self) -> Quantized:
        """As `ops.moe` takes it."""
        tensors = {name: getattr(self, name) for name in self.tensor_names}
        return Quantized(**tensors, **self.settings)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("codes").device

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {read_format(format_fields(self.quantized))}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half` and their like. A cast would spoil codes and scales."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            sample = fn(tensor.new_empty(0))
            return fn(tensor) if sample.dtype is tensor.dtype else tensor.to(sample.device)

        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        return super()._apply(keeping_dtype, recurse)

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain `pickle` cannot read a tensor of FP8 back, so those go as bytes."""
        stack = self.quantized
        tensors = {name: getattr(stack, name) for name in self.tensor_names}
        narrow = {name: each.dtype for name, each in tensors.items() if each.itemsize == 1}
        stack = stack._replace(**{name: tensors[name].view(torch.uint8) for name in narrow})
        return _from_bytes, (stack, narrow, self.dtype, self.transposed, self.training)

    def _refuse(self, *_: Any) -> Any:
        raise TypeError(
            "these experts are quantised, so only moefuse can read their weights, and nothing can "
            "be merged into them"
        )

    __getitem__ = _refuse
    data = property(_refuse)


def _from_bytes(
    stack: Quantized,
    narrow: dict[str, torch.dtype],
    dtype: torch.dtype,
    transposed: bool,
    training: bool,
) -> QuantizedStack:
    views = {name: getattr(stack, name).view(own) for name, own in narrow.items()}
    return QuantizedStack(stack._replace(**views), dtype, transposed).train(training)


def holds_quantized(module: nn.Module) -> bool:
    return any(isinstance(part, QuantizedStack) for part in module.modules())
