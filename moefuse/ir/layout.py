"""How an operand lies in memory: all that a kernel knows of it before launch."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from moefuse.ir.formats import OF_WEIGHTS

ALIGNMENT = 16  # bytes in the widest load, and the granule of a TMA descriptor


class Layout(NamedTuple):
    dtype: torch.dtype
    strides: tuple[int, ...]
    aligned: bool = True

    def suits_tma(self, contiguous_dim: int) -> bool:
        """Whether a TMA descriptor can address it, with `contiguous_dim` innermost."""
        outer = [stride for dim, stride in enumerate(self.strides) if dim != contiguous_dim]
        return (
            self.aligned
            and self.strides[contiguous_dim] == 1
            and all(stride and stride * self.dtype.itemsize % ALIGNMENT == 0 for stride in outer)
        )

    @property
    def transposed(self) -> bool:
        """For weights: whether neighbours in memory belong to different outputs."""
        return self.strides[1] == 1 and self.strides[2] != 1


Layouts = Mapping[str, Layout]


@functools.cache
def is_read_in_place(operand: str) -> bool:
    """Weights are. The rest is small, so the runtime makes it contiguous and aligned."""
    if operand.startswith("lora"):
        return operand.endswith(("_a", "_b"))
    own_name = operand.removeprefix("shared_").removeprefix("router_")
    stack, _, part = own_name.partition("_")
    return stack in ("gate", "up", "down", "weight") and part in ("", "bias", *OF_WEIGHTS)
