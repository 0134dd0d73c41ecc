"""Steps of the grouped GEMM in which tensor cores multiply codes, and the scales of its sums."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import INTERPRETED, below, narrow, spread
from moefuse.codegen.kernels.codes import fp4_values, fp8_values
from moefuse.codegen.kernels.dequantize import load_grid, scale_values
from moefuse.codegen.kernels.gemm import Gemm, Job, accumulate
from moefuse.codegen.kernels.projection import Weights, weight_rows


class CodeProduct(NamedTuple):
    """A `Product` whose inputs are codes too."""

    add: triton.JITFunction
    finish: triton.JITFunction
    per_byte: tl.constexpr
    sums: tl.constexpr
    row_scales: tl.tensor  # [rows, blocks]
    block: tl.constexpr
    blocks: tl.constexpr
    unit: tl.tensor  # of FP4's row scales
    unit_stride: tl.constexpr  # from one expert to the next
    is_native: tl.constexpr  # else the codes are widened, as on a GPU that the plan is not for
    dtype: tl.constexpr  # to which FP4 is widened


@triton.jit
def input_scales(gemm: Gemm, job: Job, start: tl.tensor) -> tl.tensor:
    cells = job.located * gemm.product.blocks + start // gemm.product.block
    return tl.load(gemm.product.row_scales + cells, job.located >= 0, 0.0)


@triton.jit
def add_byte_products(
    gemm: Gemm,
    stack: Weights,
    job: Job,
    sums: tl.tensor,
    inputs: tl.tensor,
    start: tl.tensor,
    thin: tl.constexpr,
) -> tl.tensor:
    """A step lies within one block of either operand's scales."""
    tile = stack.load(stack, gemm.projection, job.expert, job.column, start, gemm.block)
    if stack.coding.code == "fp8":
        if gemm.product.is_native and not INTERPRETED:
            inputs = inputs.to(tl.float8e4nv, bitcast=True)
            tile = tile.to(tl.float8e4nv, bitcast=True)
        else:
            inputs = fp8_values(inputs, tl.float16, has_fp8=False)
            tile = fp8_values(tile, tl.float16, has_fp8=False)
    if stack.coding.blocks * gemm.product.blocks == 1:
        return accumulate(sums, inputs, tile, thin, gemm.precision)
    else:
        scales = 1.0
        if gemm.product.blocks > 1:
            scales *= tl.expand_dims(input_scales(gemm, job, start), 0 if thin else 1)
        if stack.coding.blocks > 1:
            row, exists = weight_rows(gemm.projection, job.column, gemm.block)
            stored = load_grid(
                stack.coding.scale, stack.coding, job.expert, row, exists, start, gemm.block.depth
            )
            scales *= tl.expand_dims(scale_values(stored, stack.coding), 1 if thin else 0)
        part = tl.zeros(sums.shape, tl.int32 if stack.coding.code == "int8" else tl.float32)
        return sums + accumulate(part, inputs, tile, thin, gemm.precision).to(tl.float32) * scales


@triton.jit
def multiply_add_fp4(
    a: tl.tensor, a_scales: tl.tensor, b: tl.tensor, b_scales: tl.tensor, sums: tl.tensor
) -> tl.tensor:
    a_scales = a_scales.to(tl.float8e4nv, bitcast=True)
    b_scales = b_scales.to(tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(a, a_scales, "e2m1", b.T, b_scales, "e2m1", sums)


@triton.jit
def fp4_tile(stored: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    values = fp4_values(stored, tl.float32)
    return narrow(values * spread(scales, values), dtype)


@triton.jit
def add_fp4_products(
    gemm: Gemm,
    stack: Weights,
    job: Job,
    sums: tl.tensor,
    inputs: tl.tensor,
    start: tl.tensor,
    thin: tl.constexpr,
) -> tl.tensor:
    """Both operands have a scale for each 16 codes."""
    tile = stack.load(stack, gemm.projection, job.expert, job.column, start, gemm.block)
    row, exists = weight_rows(gemm.projection, job.column, gemm.block)
    by_weight = load_grid(
        stack.coding.scale,
        stack.coding,
        job.expert,
        row[:, None],
        exists[:, None],
        start,
        gemm.block.depth,
    )
    count: tl.constexpr = gemm.block.depth // gemm.product.block
    block = start // gemm.product.block + tl.arange(0, count)[None, :]
    wanted = (job.located[:, None] >= 0) & below(block, gemm.product.blocks, count)
    cells = job.located[:, None] * gemm.product.blocks + block
    by_input = tl.load(gemm.product.row_scales + cells, wanted, 0)
    if INTERPRETED or not gemm.product.is_native:
        if stack.coding.blocks == 1:
            by_weight = tl.full([1, 1], 1.0, tl.float32)  # `row_factors` has it
        else:
            by_weight = scale_values(by_weight, stack.coding)
        by_input = fp8_values(by_input, tl.float32, stack.coding.has_fp8)
        inputs = fp4_tile(inputs, by_input, gemm.product.dtype)
        tile = fp4_tile(tile, by_weight, gemm.product.dtype)
        return accumulate(sums, inputs, tile, thin, gemm.precision)
    elif thin:
        return multiply_add_fp4(tile, by_weight, inputs, by_input, sums)
    else:
        return multiply_add_fp4(inputs, by_input, tile, by_weight, sums)


@triton.jit
def scale_rows(
    gemm: Gemm, stack: Weights, job: Job, sums: tl.tensor, thin: tl.constexpr
) -> tl.tensor:
    row, exists = weight_rows(gemm.projection, job.column, gemm.block)
    factors = stack.coding.row_factors(stack.coding, gemm.projection, job.expert, row, exists)
    return sums.to(tl.float32) * tl.expand_dims(factors, 1 if thin else 0)


@triton.jit
def scale_codes(
    gemm: Gemm, stack: Weights, job: Job, sums: tl.tensor, thin: tl.constexpr
) -> tl.tensor:
    """By all that the steps have left out."""
    sums = scale_rows(gemm, stack, job, sums, thin)
    if gemm.product.unit is not None:
        sums *= tl.load(gemm.product.unit + job.expert * gemm.product.unit_stride).to(tl.float32)
    if stack.coding.code != "fp4" and gemm.product.blocks == 1:
        sums *= tl.expand_dims(input_scales(gemm, job, 0), 0 if thin else 1)
    return sums
