"""Where a grouped GEMM reads its input rows, and where it puts its output rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from moefuse.codegen.kernels.basics import below, narrow
from moefuse.codegen.kernels.routing import weigh


class Source(NamedTuple):
    data: tl.tensor
    tma: tl.constexpr
    order: tl.tensor  # None where the rows of `data` are already sorted by expert
    top_k: tl.constexpr


class Sink(NamedTuple):
    data: tl.tensor
    store: triton.JITFunction


class ScatterSink(NamedTuple):
    data: tl.tensor
    store: triton.JITFunction
    order: tl.tensor
    weights: tl.tensor
    top_k: tl.constexpr


@triton.jit
def locate_rows(
    source: Source, first_row: tl.tensor, height: tl.tensor, rows: tl.constexpr
) -> tl.tensor:
    """What `load_rows` needs to find a tile's inputs. A spare lane gets a negative row."""
    if source.tma:
        return first_row
    else:
        lane = tl.arange(0, rows)
        row = first_row + lane
        if source.order is not None:
            row = tl.load(source.order + row, lane < height, 0) // source.top_k
        return tl.where(lane < height, row, -1).to(tl.int64)


@triton.jit
def load_rows(
    source: Source, located: tl.tensor, start: tl.tensor, depth: tl.constexpr, step: tl.constexpr
) -> tl.tensor:
    if source.tma:
        return source.data.load([located, start])
    else:
        k = tl.arange(0, step)[None, :]
        pointers = source.data + located[:, None] * depth + k
        mask = (located[:, None] >= 0) & below(start + k, depth, step)
        return tl.load(pointers + start, mask, 0)


@triton.jit
def store_sorted(
    sink: Sink,
    values: tl.tensor,
    expert: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    column: tl.tensor,
    columns: tl.constexpr,
) -> None:
    lane = tl.arange(0, values.shape[0])[:, None]
    n = column + tl.arange(0, values.shape[1])[None, :]
    pointers = sink.data + (first_row + lane).to(tl.int64) * columns + n
    mask = (lane < height) & below(n, columns, values.shape[1])
    tl.store(pointers, narrow(values, sink.data.dtype.element_ty), mask)


@triton.jit
def store_sorted_tma(
    sink: Sink,
    values: tl.tensor,
    expert: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    column: tl.tensor,
    columns: tl.constexpr,
) -> None:
    """In two halves, which frees shared memory for one more pipeline stage.

    The descriptor is ragged: the hardware drops the rows past `height`.
    """
    half: tl.constexpr = values.shape[1] // 2
    halves = narrow(values, sink.data.dtype).reshape(values.shape[0], 2, half)
    left, right = halves.permute(0, 2, 1).split()
    wrap, end, row = to_ragged_indices(first_row, height, 0)
    sink.data.store([wrap, end, row, column], left.reshape(1, 1, values.shape[0], half))
    sink.data.store([wrap, end, row, column + half], right.reshape(1, 1, values.shape[0], half))


@triton.jit
def scatter_to_tokens(
    sink: ScatterSink,
    values: tl.tensor,
    expert: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    column: tl.tensor,
    columns: tl.constexpr,
) -> None:
    lane = tl.arange(0, values.shape[0])[:, None]
    n = column + tl.arange(0, values.shape[1])[None, :]
    slot = tl.load(sink.order + first_row + lane, lane < height, 0)
    pointers = sink.data + (slot // sink.top_k).to(tl.int64) * columns + n
    mask = (lane < height) & below(n, columns, values.shape[1])
    tl.atomic_add(pointers, weigh(values, sink.weights, slot, lane < height), mask, sem="relaxed")
