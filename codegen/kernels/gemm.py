"""The grouped GEMM behind both projections of the thin and wide schedules."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import Programs, await_inputs, multiply_add, narrow
from moefuse.codegen.kernels.projection import (
    Block,
    Projection,
    Weights,
    activate,
    decoded,
    weight_rows,
)
from moefuse.codegen.kernels.routing import weigh
from moefuse.codegen.kernels.rows import Sink, Source, load_rows, locate_rows
from moefuse.codegen.kernels.sort import load_tile


class Product(NamedTuple):
    """How a step multiplies."""

    add: triton.JITFunction
    finish: triton.JITFunction  # takes the sums to fp32 and to scale; None if they are
    per_byte: tl.constexpr  # inputs in one stored number
    sums: tl.constexpr  # their dtype


class Job(NamedTuple):
    expert: tl.tensor
    located: tl.tensor  # its input rows
    column: tl.tensor


class Gemm(NamedTuple):
    source: Source
    product: tl.tuple  # Product or CodeProduct
    projection: Projection
    lora: tl.tuple  # NoLora or TileExpansion
    sink: Sink
    block: Block
    precision: tl.constexpr


class Tiling(NamedTuple):
    tiles: (
        tl.tensor
    )  # the sort's table; None for a shared expert, which takes all `tokens` in order
    tokens: tl.tensor
    rows: tl.constexpr
    thin: tl.constexpr
    tail: tl.constexpr  # a tile with no more rows than this runs thin, at this height
    persistent: tl.constexpr


@triton.jit
def accumulate(
    sums: tl.tensor, inputs: tl.tensor, tile: tl.tensor, thin: tl.constexpr, precision: tl.constexpr
) -> tl.tensor:
    # Hopper's left operand has at least 64 rows and its right as few as 8: few tokens go right.
    if thin:
        return multiply_add(tile, inputs.T, sums, precision)
    else:
        return multiply_add(inputs, tile.T, sums, precision)


@triton.jit
def add_products(
    gemm: Gemm,
    stack: Weights,
    job: Job,
    sums: tl.tensor,
    inputs: tl.tensor,
    start: tl.tensor,
    thin: tl.constexpr,
) -> tl.tensor:
    stored = stack.load(stack, gemm.projection, job.expert, job.column, start, gemm.block)
    row, exists = weight_rows(gemm.projection, job.column, gemm.block)
    tile = decoded(stack, stored, job.expert, row[:, None], exists[:, None], start)
    if tile.dtype != inputs.dtype:
        tile = narrow(tile, inputs.dtype)
    return accumulate(sums, inputs, tile, thin, gemm.precision)


@triton.jit
def multiply_tile(
    gemm: Gemm,
    expert: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    column: tl.tensor,
    rows: tl.constexpr,
    thin: tl.constexpr,
) -> None:
    located = locate_rows(gemm.source, first_row, height, rows)
    job = Job(expert, located, column)
    if thin:
        first = tl.zeros([gemm.block.weight_rows, rows], gemm.product.sums)
    else:
        first = tl.zeros([rows, gemm.block.weight_rows], gemm.product.sums)
    second = first
    length: tl.constexpr = gemm.projection.depth // gemm.product.per_byte
    step: tl.constexpr = gemm.block.depth // gemm.product.per_byte
    for start in range(0, gemm.projection.depth, gemm.block.depth):
        inputs = load_rows(gemm.source, located, start // gemm.product.per_byte, length, step)
        first = gemm.product.add(gemm, gemm.projection.stacks[0], job, first, inputs, start, thin)
        if gemm.projection.pairing == "separate":
            second = gemm.product.add(
                gemm, gemm.projection.stacks[1], job, second, inputs, start, thin
            )
    if gemm.product.finish is not None:
        first = gemm.product.finish(gemm, gemm.projection.stacks[0], job, first, thin)
        second = gemm.product.finish(gemm, gemm.projection.stacks[-1], job, second, thin)
    if gemm.lora.add is not None:
        index = tl.arange(0, rows)
        first, second = gemm.lora.add(
            gemm, first, second, expert, first_row + index, index < height, column, thin
        )
    if thin:
        first, second = first.T, second.T
    factor = 1.0
    if gemm.projection.weights is not None:
        lane = tl.arange(0, rows)[:, None]
        slot = tl.load(gemm.source.order + first_row + lane, lane < height, 0)
        factor = weigh(factor, gemm.projection.weights, slot, lane < height)
    outputs = activate(first, second, gemm.projection, expert, column, gemm.block, factor)
    gemm.sink.store(gemm.sink, outputs, expert, first_row, height, column, gemm.projection.columns)


@triton.jit
def find_job(
    gemm: Gemm, tiling: Tiling, job: tl.tensor, tile_count: tl.tensor, blocks: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Jobs go through bands of eight tiles, column by column, so both operands stay in L2."""
    tile, block = tl.swizzle2d(job // blocks, job % blocks, tile_count, blocks, 8)
    if tiling.tiles is None:
        expert, first_row = tile * 0, tile * tiling.rows
        height = tl.minimum(tiling.tokens - first_row, tiling.rows)
    else:
        expert, first_row, height = load_tile(tiling.tiles, tile)
    return expert, first_row, height, block * gemm.block.columns


@triton.jit
def grouped_gemm(
    gemm: Gemm, tiling: Tiling, programs: Programs, dependent_launch: tl.constexpr
) -> None:
    """Apply each tile's expert to the tile's rows. A job is one block of columns of one tile."""
    await_inputs(dependent_launch)
    blocks: tl.constexpr = (gemm.projection.columns + gemm.block.columns - 1) // gemm.block.columns
    if tiling.persistent:
        if tiling.tiles is None:
            tile_count = tl.cdiv(tiling.tokens, tiling.rows)
        else:
            tile_count = tl.load(tiling.tiles)
        for job in tl.range(programs.own, tile_count * blocks, programs.total, flatten=True):
            expert, first_row, height, column = find_job(gemm, tiling, job, tile_count, blocks)
            multiply_tile(gemm, expert, first_row, height, column, tiling.rows, tiling.thin)
    else:
        tile_count = programs.total // blocks
        expert, first_row, height, column = find_job(gemm, tiling, programs.own, tile_count, blocks)
        if height > tiling.tail:
            multiply_tile(gemm, expert, first_row, height, column, tiling.rows, tiling.thin)
        elif tiling.tail > 0:
            if height > 0:
                multiply_tile(gemm, expert, first_row, height, column, tiling.tail, True)
