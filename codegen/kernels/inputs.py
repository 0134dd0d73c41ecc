"""Smoothing and rounding the inputs of a quantised projection, bit for bit as `Rounding` does."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs, below, narrow, spread
from moefuse.codegen.kernels.codes import encode, fp8_values, nearest_code
from moefuse.codegen.kernels.routing import Routing, load_experts


class Preparation(NamedTuple):
    """What is done to the inputs, and where they go. A tensor that has no part in it is None."""

    depth: tl.constexpr
    smoothing: tl.tensor
    smoothing_stride: tl.constexpr  # from one expert to the next
    code: tl.constexpr
    largest: tl.constexpr
    block: tl.constexpr  # inputs with one scale
    static: tl.tensor
    static_stride: tl.constexpr
    smallest_scale: tl.constexpr
    codes: tl.tensor
    row_scales: tl.tensor
    decoded: tl.tensor  # code * scale
    has_fp8: tl.constexpr


class PreparedSink(NamedTuple):
    """Stands for `mid`, where the up projection prepares the down projection's inputs."""

    how: Preparation
    store: triton.JITFunction
    dtype: tl.constexpr  # that `mid` has


class Patch(NamedTuple):
    """The inputs that one program takes."""

    rows: tl.constexpr
    columns: tl.constexpr


@triton.jit
def store_patch(
    data: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    columns: tl.constexpr,
) -> None:
    n = column + tl.arange(0, values.shape[1])[None, :]
    tl.store(data + row * columns + n, values, live & below(n, columns, values.shape[1]))


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(value.shape, 1.0, tl.float32), value)


@triton.jit
def block_scales(how: Preparation, numbers: tl.tensor) -> tl.tensor:
    block: tl.constexpr = how.block if how.block < how.depth else numbers.shape[1]
    sizes = numbers.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # as integers, NaN is the largest
    largest = tl.max(sizes.reshape(numbers.shape[0], numbers.shape[1] // block, block), 2)
    return largest.to(tl.float32, bitcast=True) * (1 / how.largest)


@triton.jit
def prepare(
    how: Preparation,
    numbers: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
) -> None:
    """`numbers` are fp32, and hold whole blocks unless the scale is static. `row` is [rows, 1]."""
    k = column + tl.arange(0, numbers.shape[1])[None, :]
    inside = below(k, how.depth, numbers.shape[1])
    if how.smoothing is not None:
        if how.smoothing_stride > 0:
            k += expert * how.smoothing_stride
        numbers *= tl.load(how.smoothing + k, inside, 0.0).to(tl.float32)
    if how.code is not None:
        scales = tl.full(row.shape, 1.0, tl.float32)
        if how.static is not None:
            scales *= tl.load(how.static + expert * how.static_stride).to(tl.float32)
        if how.code == "fp4":
            units = block_scales(how, tl.where(inside, numbers, 0.0)) * reciprocal(scales)
            scales = nearest_code(units, "fp8") * scales
        elif how.static is None:
            scales = block_scales(how, tl.where(inside, numbers, 0.0))
        scales = tl.maximum(scales, how.smallest_scale, tl.PropagateNan.ALL)
        numbers *= spread(reciprocal(scales), numbers)
        if how.codes is not None:
            per_byte: tl.constexpr = 2 if how.code == "fp4" else 1
            codes = encode(numbers, how.code, how.has_fp8)
            store_patch(how.codes, codes, row, live, column // per_byte, how.depth // per_byte)
            if how.code == "fp4":
                scales = encode(units, "fp8", how.has_fp8)
            store_scales(how, scales, row, live, column)
        else:
            numbers = nearest_code(numbers, how.code) * spread(scales, numbers)
    if how.decoded is not None:
        values = narrow(numbers, how.decoded.dtype.element_ty)
        store_patch(how.decoded, values, row, live, column, how.depth)


@triton.jit
def store_scales(
    how: Preparation, scales: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor
) -> None:
    """Each block's, by the program in which it starts."""
    if column % how.block == 0:
        blocks: tl.constexpr = (how.depth + how.block - 1) // how.block
        store_patch(how.row_scales, scales, row, live, column // how.block, blocks)


@triton.jit
def store_prepared(
    sink: PreparedSink,
    values: tl.tensor,
    expert: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    column: tl.tensor,
    columns: tl.constexpr,
) -> None:
    lane = tl.arange(0, values.shape[0])[:, None]
    numbers = narrow(values, sink.dtype).to(tl.float32)
    prepare(sink.how, numbers, (first_row + lane).to(tl.int64), lane < height, expert, column)


@triton.jit
def own_patch(depth: tl.constexpr, patch: Patch) -> tuple[tl.tensor, ...]:
    """The program's rows and first column."""
    across: tl.constexpr = (depth + patch.columns - 1) // patch.columns
    first = (tl.program_id(0) // across).to(tl.int64) * patch.rows
    return first + tl.arange(0, patch.rows)[:, None], tl.program_id(0) % across * patch.columns


@triton.jit
def prepare_inputs(
    source: tl.tensor,
    rows: tl.tensor,
    copies: tl.constexpr,
    routing: Routing,
    order: tl.tensor,
    how: Preparation,
    patch: Patch,
    reads_ahead: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """Each row of `source` gives `copies` rows. Those are slots where experts differ.

    With `order` they are sorted, and the rows that dropped slots leave over hold anything.
    """
    if not reads_ahead:
        await_inputs(dependent_launch)
    row, column = own_patch(how.depth, patch)
    live, k = row < rows, column + tl.arange(0, patch.columns)[None, :]
    wanted = live & below(k, how.depth, patch.columns)
    numbers = tl.load(source + row // copies * how.depth + k, wanted, 0.0).to(tl.float32)
    expert = 0
    if how.smoothing_stride + how.static_stride > 0:
        slot = row if order is None else tl.load(order + row, live, -1)
        expert, live = load_experts(routing, slot, (slot >= 0) & (slot < rows))
    if reads_ahead:
        await_inputs(dependent_launch)
    prepare(how, numbers, row, live, expert, column)


@triton.jit
def adopt_inputs(
    x: tl.tensor,
    x_scale: tl.tensor,
    rows: tl.tensor,
    how: Preparation,
    patch: Patch,
    dependent_launch: tl.constexpr,
) -> None:
    """x holds codes already, so only their scales or their values are written."""
    await_inputs(dependent_launch)
    row, column = own_patch(how.depth, patch)
    live = row < rows
    if x_scale is None:
        scales = tl.full(row.shape, 1.0, tl.float32) * tl.load(how.static).to(tl.float32)
    else:
        blocks: tl.constexpr = (how.depth + how.block - 1) // how.block
        count: tl.constexpr = 1 if blocks == 1 else patch.columns // how.block
        block = column // how.block + tl.arange(0, count)[None, :]
        scales = tl.load(x_scale + row * blocks + block, live & (block < blocks)).to(tl.float32)
    if how.row_scales is not None:
        store_scales(how, scales, row, live, column)
    if how.decoded is not None:
        k = column + tl.arange(0, patch.columns)[None, :]
        codes = tl.load(x + row * how.depth + k, live & below(k, how.depth, patch.columns), 0)
        numbers = fp8_values(codes, tl.float32, how.has_fp8) * spread(scales, codes)
        values = narrow(numbers, how.decoded.dtype.element_ty)
        store_patch(how.decoded, values, row, live, column, how.depth)
