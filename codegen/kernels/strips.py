"""The dense product behind LoRA on a linear layer: some tokens times some rows of a matrix."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import below, narrow
from moefuse.codegen.kernels.gemm import accumulate


class Matrix(NamedTuple):
    data: tl.tensor  # a pointer, or with `tma` a descriptor
    strides: tuple[tl.constexpr, ...]
    tma: tl.constexpr


class Strip(NamedTuple):
    """The rows of a matrix that one program reads."""

    data: tl.tensor  # a pointer to each; or the descriptor
    place: tl.tensor  # whether each exists; or the number of the first


class Share(NamedTuple):
    """What one program computes of a product."""

    rows: tl.constexpr
    columns: tl.constexpr
    depth: tl.constexpr
    splits: tl.constexpr  # programs that take turns at the steps of one sum
    thin: tl.constexpr  # its sums are [columns, rows]
    precision: tl.constexpr  # for fp32 operands, or "split" to make them pairs of bf16


@triton.jit
def strip_of(matrix: Matrix, first: tl.tensor, limit: tl.tensor, size: tl.constexpr) -> Strip:
    if matrix.tma:
        return Strip(matrix.data, first)
    else:
        row = first + tl.arange(0, size)[:, None]
        starts = matrix.data + row.to(tl.int64) * matrix.strides[0]
        return Strip(starts, row < limit)


@triton.jit
def load_strip(
    matrix: Matrix, strip: Strip, start: tl.tensor, inputs: tl.constexpr, share: Share
) -> tl.tensor:
    if not matrix.tma:
        k = start + tl.arange(0, share.depth)[None, :]
        inside = below(k, inputs, share.depth * share.splits)
        return tl.load(strip.data + k.to(tl.int64) * matrix.strides[1], strip.place & inside, 0.0)
    elif matrix.strides[1] == 1:
        return strip.data.load([strip.place, start])
    else:
        return strip.data.load([start, strip.place]).T


@triton.jit
def bf16_pair(value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Their sum has 16 bits of the value, and all of fp32's range."""
    high = narrow(value.to(tl.float32), tl.bfloat16)
    return high, narrow(value.to(tl.float32) - high.to(tl.float32), tl.bfloat16)


@triton.jit
def add_product(sums: tl.tensor, inputs: tl.tensor, tile: tl.tensor, share: Share) -> tl.tensor:
    """sums += inputs[rows, depth] @ tile[columns, depth].T, for operands of any two dtypes."""
    if share.precision != "split":
        inputs, tile = inputs.to(tl.float32), tile.to(tl.float32)
        return accumulate(sums, inputs, tile, share.thin, share.precision)
    elif inputs.dtype == tile.dtype and inputs.dtype != tl.float32:
        return accumulate(sums, inputs, tile, share.thin, "ieee")
    else:
        high_inputs, low_inputs = bf16_pair(inputs)
        high_tile, low_tile = bf16_pair(tile)
        if inputs.dtype != tl.bfloat16:
            sums = accumulate(sums, low_inputs, high_tile, share.thin, "ieee")
        if tile.dtype != tl.bfloat16:
            sums = accumulate(sums, high_inputs, low_tile, share.thin, "ieee")
        return accumulate(sums, high_inputs, high_tile, share.thin, "ieee")


@triton.jit
def multiply_strips(
    x: Matrix,
    tokens: Strip,
    matrix: Matrix,
    columns: Strip,
    split: tl.tensor,
    inputs: tl.constexpr,
    share: Share,
) -> tl.tensor:
    if share.thin:
        sums = tl.zeros([share.columns, share.rows], tl.float32)
    else:
        sums = tl.zeros([share.rows, share.columns], tl.float32)
    for turn in range(0, inputs, share.splits * share.depth):
        start = turn + split * share.depth
        rows = load_strip(x, tokens, start, inputs, share)
        sums = add_product(sums, rows, load_strip(matrix, columns, start, inputs, share), share)
    return sums


@triton.jit
def by_row(values: tl.tensor, share: Share) -> tl.tensor:
    """A vector over a program's rows, shaped to go with its sums."""
    if share.thin:
        return values[None, :]
    else:
        return values[:, None]


@triton.jit
def by_column(values: tl.tensor, share: Share) -> tl.tensor:
    if share.thin:
        return values[:, None]
    else:
        return values[None, :]
