"""Where buffers lie in the one allocation that a call takes for them."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.ir.plan import Regime
from moefuse.ir.sizes import as_function

BUFFER_ALIGNMENT = 128  # a line of the cache


class View(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int = 0  # in bytes

    @property
    def size(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def of(self, memory: Tensor) -> Tensor:
        return memory[self.offset : self.offset + self.size].view(self.dtype).view(self.shape)


class Workspace(NamedTuple):
    size: int
    views: Mapping[str, View]


def in_a_row(buffers: Mapping[str, tuple[torch.dtype, tuple[int, ...]]]) -> Workspace:
    """For buffers that all live together."""
    size, views = 0, {}
    for name, (dtype, shape) in buffers.items():
        views[name] = View(dtype, shape, size)
        size += BUFFER_ALIGNMENT * math.ceil(views[name].size / BUFFER_ALIGNMENT)
    return Workspace(size, views)


@functools.cache
def _evaluator(regime: Regime) -> Callable[[int], Any]:
    places = [[buffer.offset, *buffer.shape] for buffer in regime.buffers]
    return as_function([regime.workspace_bytes, places])


def workspace_of(regime: Regime, tokens: int) -> Workspace:
    size, places = _evaluator(regime)(tokens)
    views = {
        buffer.name: View(buffer.dtype, tuple(shape), offset)
        for buffer, (offset, *shape) in zip(regime.buffers, places, strict=True)
    }
    return Workspace(size, views)
