"""The second launch of LoRA on a linear layer: the base, plus the shrunk tokens times `b`.

A branch is a few more steps of the base's product. A step has a *lane* for each of several ranks of
each of a *group* of neighbouring adapters, and a token is zero in the lanes of other adapters.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.adapters import (
    Linear,
    LinearFactor,
    adapters_of,
    ranks_of,
    rows_of_factor,
)
from moefuse.codegen.kernels.basics import INTERPRETED, await_inputs, below, count_bits, narrow
from moefuse.codegen.kernels.strips import (
    Matrix,
    Share,
    add_product,
    by_column,
    by_row,
    multiply_strips,
    strip_of,
)


class Expansion(NamedTuple):
    b: LinearFactor
    lanes: tl.constexpr  # of one adapter
    group: tl.constexpr  # adapters
    stages: tl.constexpr


class OutputTile(NamedTuple):
    token: tl.tensor
    own: tl.tensor  # each token's adapter
    column: tl.tensor


class LinearOutput(NamedTuple):
    out: Matrix
    partial: tl.tensor  # [splits, tokens, outputs], or None if this launch computes the base
    splits: tl.constexpr
    gain: tl.tensor
    bias: tl.tensor


@triton.jit
def sum_splits(
    cells: tl.tensor, exists: tl.tensor, apart: tl.tensor, splits: tl.constexpr
) -> tl.tensor:
    total = tl.load(cells, exists, 0.0)
    for split in tl.static_range(1, splits):
        total += tl.load(cells + split * apart, exists, 0.0)
    return total


@triton.jit
def finite(tile: tl.tensor) -> tl.tensor:
    """Other adapters' tokens multiply a lane by zero, which would not cancel an infinity or NaN."""
    if tile.dtype == tl.bfloat16 and not INTERPRETED:
        clamp: tl.constexpr = """{ .reg .b32 most, least;
            mov.b32 most, 0x7F7F7F7F; mov.b32 least, 0xFF7FFF7F;
            min.bf16x2 $0, $1, most; max.bf16x2 $0, $0, least; }"""
        return tl.inline_asm_elementwise(clamp, "=r,r", [tile], tl.bfloat16, True, 2)
    else:
        largest: tl.constexpr = 65504.0 if tile.dtype == tl.float16 else 3e38
        wide = tile.to(tl.float32)
        return tl.where(tl.abs(wide) < float("inf"), wide, largest).to(tile.dtype)


@triton.jit
def expand_step(
    sums: tl.tensor,
    layer: Linear,
    branch: Expansion,
    job: OutputTile,
    group: tl.tensor,
    first_rank: tl.tensor,
    share: Share,
) -> tl.tensor:
    lane = tl.arange(0, branch.group * branch.lanes)
    adapter = group * branch.group + lane // branch.lanes
    rank = first_rank + lane % branch.lanes
    cells = branch.b.shrunk + job.token[:, None].to(tl.int64) * branch.b.width + rank[None, :]
    is_own = tl.where(job.own < layer.adapters, job.own, -1)[:, None] == adapter[None, :]
    apart = tl.cast(layer.tokens, tl.int64) * branch.b.width
    shrunk = sum_splits(cells, is_own, apart, branch.b.splits)

    if branch.b.ranks is None and layer.adapters % branch.group == 0:
        exists = below(rank, branch.b.rank, branch.lanes)  # simple enough to load by vectors
    else:
        exists = rank < ranks_of(layer, branch.b, adapter)
    starts = rows_of_factor(branch.b, adapter, rank)[None, :]
    inside = below(job.column, layer.outputs, share.columns)[:, None] & exists[None, :]
    tile = tl.load(starts + job.column[:, None].to(tl.int64) * branch.b.strides[2], inside, 0.0)
    if layer.ids is not None:
        tile = finite(tile)
    if branch.b.splits > 1 and share.precision == "split" and tile.dtype == tl.bfloat16:
        shrunk = narrow(shrunk, tl.bfloat16)
    return add_product(sums, shrunk, tile, share)


@triton.jit
def expand_branch(
    sums: tl.tensor, layer: Linear, branch: Expansion, job: OutputTile, share: Share
) -> tl.tensor:
    """Only the groups that a token names are visited. The bits of a word list 32 of them."""
    groups: tl.constexpr = (layer.adapters + branch.group - 1) // branch.group
    if layer.ids is None:
        for first_rank in tl.range(0, branch.b.rank, branch.lanes, num_stages=branch.stages):
            sums = expand_step(sums, layer, branch, job, 0, first_rank, share)
    else:
        own_rank = ranks_of(layer, branch.b, job.own)
        for first_rank in range(0, branch.b.rank, branch.lanes):
            for first_group in range(0, groups, 32):
                bit = job.own // branch.group - first_group
                is_named = (first_rank < own_rank) & (bit >= 0) & (bit < 32)
                pending = tl.reduce_or(tl.where(is_named, 1 << (bit & 31), 0), 0)
                for _ in tl.range(count_bits(pending), num_stages=branch.stages):
                    group = first_group + count_bits(~pending & (pending - 1))
                    pending &= pending - 1
                    sums = expand_step(sums, layer, branch, job, group, first_rank, share)
    return sums


@triton.jit
def finish_linear(
    layer: Linear,
    branches: "tuple[Expansion, ...]",
    output: LinearOutput,
    share: Share,
    dependent_launch: tl.constexpr,
) -> None:
    """All but the shrunk rows and the partial sums is two kernels old, so the wait comes late."""
    blocks: tl.constexpr = (layer.outputs + share.columns - 1) // share.columns
    job = tl.program_id(0)
    tile, block = tl.swizzle2d(job // blocks, job % blocks, tl.num_programs(0) // blocks, blocks, 8)
    first_token, first_column = tile * share.rows, block * share.columns
    token = first_token + tl.arange(0, share.rows)
    column = first_column + tl.arange(0, share.columns)
    inside = below(column, layer.outputs, share.columns)
    cell = by_row(token, share).to(tl.int64) * layer.outputs + by_column(column, share)
    exists = by_row(token < layer.tokens, share) & by_column(inside, share)
    own = adapters_of(layer, token)
    if output.partial is None:
        x = strip_of(layer.x, first_token, layer.tokens, share.rows)
        weight = strip_of(layer.weight, first_column, layer.outputs, share.columns)
        sums = multiply_strips(layer.x, x, layer.weight, weight, 0, layer.inputs, share)
        await_inputs(dependent_launch, eager=True)
    else:
        await_inputs(dependent_launch, eager=True)
        apart = tl.cast(layer.tokens, tl.int64) * layer.outputs
        sums = sum_splits(output.partial + cell, exists, apart, output.splits).to(tl.float32)

    if output.gain is not None:
        sums *= by_column(tl.load(output.gain + column, inside, 0.0), share)
    for index in tl.static_range(layer.branches):
        sums = expand_branch(sums, layer, branches[index], OutputTile(token, own, column), share)
    if output.bias is not None:
        sums += by_column(tl.load(output.bias + column, inside, 0.0).to(tl.float32), share)
    if output.out.tma:
        result = narrow(sums, output.out.data.dtype)
        output.out.data.store([first_token, first_column], result.T if share.thin else result)
    else:
        tl.store(output.out.data + cell, narrow(sums, output.out.data.dtype.element_ty), exists)
