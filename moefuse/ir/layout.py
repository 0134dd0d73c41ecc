"""How an operand lies in memory: all that a kernel knows of it before launch."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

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

# These are small, so the runtime makes them contiguous and aligned. Weights are read in place.
PER_CALL_OPERANDS = ("x", "ids", "weights", "scalars")
