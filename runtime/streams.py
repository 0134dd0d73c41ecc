"""Launching a list of kernels, some of them on a side stream."""

import functools
from collections.abc import Sequence

import torch

from moefuse.runtime.loader import LoadedKernel
from moefuse.runtime.values import Values


@functools.cache
def side_stream(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """One for each stream, because it joins a graph capture along with that stream."""
    return torch.cuda.Stream(main.device, priority=-1)


def launch_all(kernels: Sequence[LoadedKernel], values: Values, stream: int | None) -> None:
    """`stream` is the current one. The interpreter has none."""
    if kernels[0].on_side_stream and stream is not None:
        _fork_and_join(kernels, values)
    else:
        for kernel in kernels:
            kernel.launch(values, stream)


def _fork_and_join(kernels: Sequence[LoadedKernel], values: Values) -> None:
    """The side stream works only between two points of the current one.

    So memory that the allocator gave to the current stream is safe on both.
    """
    main = torch.cuda.current_stream()
    side = side_stream(main)
    side.wait_stream(main)
    try:
        for kernel in kernels[:-1]:
            kernel.launch(values, (side if kernel.on_side_stream else main).cuda_stream)
    finally:
        main.wait_stream(side)
    kernels[-1].launch(values, main.cuda_stream)
