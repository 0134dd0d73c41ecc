"""A plan's buffers as views of one allocation."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moefuse.ir.plan import Regime
from moefuse.ir.sizes import as_function


class View(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in elements


@functools.cache
def _evaluator(regime: Regime) -> Callable[[int], Any]:
    places = [[buffer.offset, *buffer.shape] for buffer in regime.buffers]
    return as_function([regime.workspace_bytes, places])


class Workspace:
    """The sizes of a regime at one token count."""

    def __init__(self, regime: Regime, tokens: int) -> None:
        self.size, places = _evaluator(regime)(tokens)
        self.views = []
        for buffer, (offset, *shape) in zip(regime.buffers, places, strict=True):
            strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
            start = offset // buffer.dtype.itemsize
            self.views.append(View(buffer.name, buffer.dtype, tuple(shape), strides, start))
        self.dtypes = {view.dtype for view in self.views}

    def allocate(self, device: torch.device) -> dict[str, torch.Tensor]:
        """Fresh for each call: torch's allocator keeps that right under streams and graphs."""
        dtype, *others = self.dtypes
        memory = torch.empty(self.size // dtype.itemsize, dtype=dtype, device=device)
        typed = {dtype: memory} | {other: memory.view(other) for other in others}
        return {
            name: typed[dtype].as_strided(shape, strides, offset)
            for name, dtype, shape, strides, offset in self.views
        }
