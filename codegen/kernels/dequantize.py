"""Reading quantised weights: weight = (code - zero) * scale * global_scale.

A scale that changes along a row multiplies the codes. The others multiply the sums, in fp32.
Tiles may have any dimensions ahead of the depth, and `expert` and `row` broadcast to those.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import below, narrow, spread
from moefuse.codegen.kernels.codes import fp4_values, fp8_values, integer_values, minus, times
from moefuse.codegen.kernels.projection import Projection


class Grid(NamedTuple):
    """One number for each block of a stack: [experts, blocks down, blocks along]."""

    data: tl.tensor  # None where the format has no such numbers
    strides: tuple[tl.constexpr, ...]
    kind: tl.constexpr  # "e4m3" or "e8m0" for bytes that hold such floats
    swizzled: tl.constexpr  # each expert's lie in tiles of 128 x 4, along one stride


class Coding(NamedTuple):
    decode: triton.JITFunction
    row_factors: triton.JITFunction
    per_byte: tl.constexpr
    code: tl.constexpr
    scale: Grid
    zero: Grid
    global_scale: Grid
    part_rows: tl.constexpr  # the blocks start anew after so many
    block_rows: tl.constexpr
    block_depth: tl.constexpr
    blocks: tl.constexpr  # along a row
    run: tl.constexpr  # weights of a tile's row that are sure to share a block
    working: tl.constexpr  # the dtype in which it decodes
    has_fp8: tl.constexpr


@triton.jit
def load_grid(
    grid: Grid,
    coding: Coding,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    step: tl.constexpr,
) -> tl.tensor:
    """As they are stored: one number for each run of the tile at `start`."""
    if coding.block_rows > 1:
        in_part: tl.constexpr = (coding.part_rows + coding.block_rows - 1) // coding.block_rows
        row = row // coding.part_rows * in_part + row % coding.part_rows // coding.block_rows
    block = 0
    if coding.blocks > 1:
        runs = tl.arange(0, step // coding.run)
        if coding.run == coding.block_depth:
            block = start // coding.run + runs
            exists &= below(block, coding.blocks, step // coding.run)
        else:
            block = (start + runs * coding.run) // coding.block_depth
            exists &= block < coding.blocks
    own = grid.data + expert.to(tl.int64) * grid.strides[0]
    if grid.swizzled:
        tile = row // 128 * ((coding.blocks + 3) // 4) + block // 4
        place = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
        return tl.load(own + place.to(tl.int64) * grid.strides[1], exists, 0)
    else:
        place = row.to(tl.int64) * grid.strides[1] + tl.cast(block, tl.int64) * grid.strides[2]
        return tl.load(own + place, exists, 0)


@triton.jit
def scale_values(stored: tl.tensor, coding: Coding) -> tl.tensor:
    """In fp32."""
    if coding.scale.kind == "e4m3":
        return fp8_values(stored, tl.float32, coding.has_fp8)
    elif coding.scale.kind == "e8m0":
        return tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        return stored.to(tl.float32)


@triton.jit
def decode(
    coding: Coding,
    stored: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
) -> tl.tensor:
    """A tile's weights, but for `row_factors`."""
    step: tl.constexpr = stored.shape[-1] * coding.per_byte
    if coding.code == "fp4":
        tile = fp4_values(stored, coding.working)
    elif coding.code == "fp8":
        tile = fp8_values(stored, coding.working, coding.has_fp8)
    else:
        middle = tl.full([1], 8 if coding.code == "int4" else 0, tl.int32)
        zero = middle
        if coding.zero.data is not None:
            zero = load_grid(coding.zero, coding, expert, row, exists, start, step)
        if zero.dtype.is_int():
            tile = integer_values(stored, zero.to(tl.int32), coding.code, coding.working)
        else:
            tile = integer_values(stored, middle, coding.code, coding.working)
            tile = minus(tile, spread(narrow(zero.to(tl.float32) - middle, coding.working), tile))
    if coding.blocks > 1:
        scales = load_grid(coding.scale, coding, expert, row, exists, start, step)
        tile = times(tile, spread(narrow(scale_values(scales, coding), coding.working), tile))
    return tile


@triton.jit
def row_factors(
    coding: Coding, projection: Projection, expert: tl.tensor, row: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """What multiplies the whole of each row, in fp32."""
    factors = tl.full(row.shape, 1.0, tl.float32)
    if coding.blocks == 1:
        factors *= scale_values(load_grid(coding.scale, coding, expert, row, exists, 0, 1), coding)
    if coding.global_scale.data is not None:
        half = row % 2 if projection.pairing == "interleaved" else row // projection.columns
        place = expert.to(tl.int64) * coding.global_scale.strides[0]
        place += half * coding.global_scale.strides[1]
        factors *= tl.load(coding.global_scale.data + place, exists, 0.0).to(tl.float32)
    return factors
