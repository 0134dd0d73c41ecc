"""LoRA on a linear layer. One launch shrinks x by `a`, and the next expands that by `b`.

A product over a factor has a *lane* for each of several ranks of each of a *group* of neighbouring
adapters. Groups that no token of a tile names are skipped.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import (
    INTERPRETED,
    await_inputs,
    below,
    count_bits,
    narrow,
    prefetch,
)
from moefuse.codegen.kernels.strips import (
    Matrix,
    Share,
    Strip,
    add_product,
    by_column,
    by_row,
    multiply_strips,
    strip_of,
)

PREFETCHED_LINES = tl.constexpr(8)  # of 128 bytes, from each row


class Linear(NamedTuple):
    x: Matrix
    weight: Matrix
    ids: tl.tensor  # None gives every token the only adapter
    tokens: tl.tensor
    inputs: tl.constexpr
    outputs: tl.constexpr
    adapters: tl.constexpr
    branches: tl.constexpr


class Factor(NamedTuple):
    data: tl.tensor
    strides: tuple[tl.constexpr, ...]  # of [adapters, rank, inputs or outputs]
    shrunk: tl.tensor  # fp32 [splits, tokens, rank]: each token's product with its own `a`
    splits: tl.constexpr
    rank: tl.constexpr
    ranks: tl.tensor  # each adapter's own, or None
    lanes: tl.constexpr  # of one adapter
    group: tl.constexpr  # adapters


class Expansion(NamedTuple):
    b: Factor
    scale: tl.constexpr
    scales: tl.tensor  # each adapter's own, or None
    stages: tl.constexpr


class Output(NamedTuple):
    out: Matrix
    partial: tl.tensor  # [splits, tokens, outputs], or None if this launch computes the base
    splits: tl.constexpr
    gain: tl.tensor
    bias: tl.tensor


@triton.jit
def adapters_of(layer: Linear, token: tl.tensor) -> tl.tensor:
    """`layer.adapters` stands for none."""
    if layer.ids is None:
        return tl.where(token < layer.tokens, 0, 1)
    else:
        ids = tl.load(layer.ids + token, token < layer.tokens, 0).to(tl.int64)
        named = (token < layer.tokens) & (ids >= 0) & (ids < layer.adapters)
        return tl.where(named, ids, layer.adapters).to(tl.int32)


@triton.jit
def ranks_of(layer: Linear, factor: Factor, adapter: tl.tensor) -> tl.tensor:
    if factor.ranks is None:
        return tl.where(adapter < layer.adapters, factor.rank, 0)
    else:
        return tl.minimum(tl.load(factor.ranks + adapter, adapter < layer.adapters, 0), factor.rank)


@triton.jit
def lanes_of(factor: Factor, group: tl.tensor, first_rank: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each lane's adapter and rank, and where its part of the factor starts."""
    lane = tl.arange(0, factor.group * factor.lanes)
    if factor.group == 1:
        adapter, rank = group + lane * 0, first_rank + lane
    else:
        adapter = group * factor.group + lane // factor.lanes
        rank = first_rank + lane % factor.lanes
    offset = adapter.to(tl.int64) * factor.strides[0] + rank.to(tl.int64) * factor.strides[1]
    return adapter, rank, factor.data + offset


@triton.jit
def prefetch_rows(starts: tl.tensor, first: tl.tensor, length: tl.constexpr) -> None:
    """Some lines of contiguous rows, from line `first` on. `starts` is a column."""
    line: tl.constexpr = 1024 // starts.dtype.element_ty.primitive_bitwidth
    place = (first + tl.arange(0, PREFETCHED_LINES)[None, :]) * line
    prefetch(starts + tl.minimum(place, length - 1))


@triton.jit
def shrink(
    layer: Linear,
    a: Factor,
    b: tl.tensor,
    share: Share,
    program: tl.tensor,
    dependent_launch: tl.constexpr,
) -> None:
    """`b`, unless None, is dense. Its part for the same lanes is fetched for the next launch."""
    groups: tl.constexpr = (layer.adapters + a.group - 1) // a.group
    blocks: tl.constexpr = (a.rank + a.lanes - 1) // a.lanes
    split, job = program % share.splits, program // share.splits
    group, first_rank = job % groups, job // groups % blocks * a.lanes
    first_token = job // (groups * blocks) * share.rows
    token = first_token + tl.arange(0, share.rows)
    await_inputs(dependent_launch)

    own = adapters_of(layer, token)
    is_user = (own // a.group == group) & (first_rank < ranks_of(layer, a, own))
    if layer.ids is None or tl.max(is_user.to(tl.int32)) > 0:
        adapter, rank, starts = lanes_of(a, group, first_rank)
        exists = rank < ranks_of(layer, a, adapter)
        if b is not None:
            rows = b + tl.where(exists, adapter.to(tl.int64) * a.rank + rank, 0) * layer.outputs
            lines: tl.constexpr = layer.outputs * b.dtype.element_ty.primitive_bitwidth // 1024
            for line in range(split * PREFETCHED_LINES, lines, share.splits * PREFETCHED_LINES):
                prefetch_rows(rows[:, None], line, layer.outputs)
        x = strip_of(layer.x, first_token, layer.tokens, share.rows)
        lanes = Strip(starts[:, None], exists[:, None])
        sums = multiply_strips(
            layer.x, x, Matrix(a.data, a.strides[1:], False), lanes, split, layer.inputs, share
        )
        row = split.to(tl.int64) * layer.tokens + by_row(token, share)
        is_own = (by_row(own, share) == by_column(adapter, share)) & by_column(exists, share)
        tl.store(a.shrunk + row * a.rank + by_column(rank, share), sums, is_own)


@triton.jit
def multiply_part(
    layer: Linear,
    partial: tl.tensor,
    share: Share,
    program: tl.tensor,
    dependent_launch: tl.constexpr,
) -> None:
    """partial[split] = that split's part of x @ weight.T, in fp32."""
    blocks: tl.constexpr = (layer.outputs + share.columns - 1) // share.columns
    split, job = program % share.splits, program // share.splits
    first_token, first_column = job // blocks * share.rows, job % blocks * share.columns
    weight = strip_of(layer.weight, first_column, layer.outputs, share.columns)
    if dependent_launch and layer.weight.strides[1] == 1:
        starts = tl.where(weight.place, weight.data, layer.weight.data)
        prefetch_rows(starts, split * PREFETCHED_LINES, layer.inputs)
    await_inputs(dependent_launch)

    x = strip_of(layer.x, first_token, layer.tokens, share.rows)
    sums = multiply_strips(layer.x, x, layer.weight, weight, split, layer.inputs, share)
    token = by_row(first_token + tl.arange(0, share.rows), share)
    column = by_column(first_column + tl.arange(0, share.columns), share)
    cells = partial + (split.to(tl.int64) * layer.tokens + token) * layer.outputs + column
    tl.store(cells, sums, (token < layer.tokens) & below(column, layer.outputs, share.columns))


@triton.jit
def sum_splits(
    cells: tl.tensor, exists: tl.tensor, apart: tl.tensor, splits: tl.constexpr
) -> tl.tensor:
    total = tl.load(cells, exists, 0.0).to(tl.float32)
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
def load_group(
    layer: Linear, b: Factor, group: tl.tensor, first_rank: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's adapter, and b[columns, lanes]."""
    adapter, rank, starts = lanes_of(b, group, first_rank)
    if layer.ids is None and b.ranks is None:  # a mask that the compiler can see through
        exists = rank < b.rank
    else:
        exists = rank < ranks_of(layer, b, adapter)
    inside = below(column, layer.outputs, column.shape[0])
    cells = starts[None, :] + column[:, None].to(tl.int64) * b.strides[2]
    return adapter, tl.load(cells, inside[:, None] & exists[None, :], 0.0)


@triton.jit
def expand(
    sums: tl.tensor,
    layer: Linear,
    branch: Expansion,
    token: tl.tensor,
    own: tl.tensor,
    column: tl.tensor,
    share: Share,
) -> tl.tensor:
    """Add one branch, as more steps of the product that made `sums`."""
    own_rank = ranks_of(layer, branch.b, own)
    if branch.scales is None:
        scale = tl.full(own.shape, branch.scale, tl.float32)
    else:
        scale = tl.load(branch.scales + own, own_rank > 0, 0.0)
    apart = tl.cast(layer.tokens, tl.int64) * branch.b.rank
    for first_rank in tl.range(0, branch.b.rank, branch.b.lanes, num_stages=1):
        rank = first_rank + tl.arange(0, branch.b.lanes)[None, :]
        cells = branch.b.shrunk + token[:, None].to(tl.int64) * branch.b.rank + rank
        if branch.b.ranks is None:
            exists = (own_rank[:, None] > 0) & below(rank, branch.b.rank, branch.b.lanes)
        else:
            exists = rank < own_rank[:, None]
        shrunk = sum_splits(cells, exists, apart, branch.b.splits) * scale[:, None]
        # fp16 would lack the range for the scale.
        if share.precision == "split" and branch.b.data.dtype.element_ty == tl.bfloat16:
            shrunk = narrow(shrunk, tl.bfloat16)
        if layer.ids is None:
            _, tile = load_group(layer, branch.b, 0, first_rank, column)
            sums = add_product(sums, shrunk, tile, share)
        else:
            group = tl.where(first_rank < own_rank, own // branch.b.group, -1)
            sums = expand_groups(sums, layer, branch, shrunk, own, group, first_rank, column, share)
    return sums


@triton.jit
def expand_groups(
    sums: tl.tensor,
    layer: Linear,
    branch: Expansion,
    shrunk: tl.tensor,
    own: tl.tensor,
    group: tl.tensor,
    first_rank: tl.tensor,
    column: tl.tensor,
    share: Share,
) -> tl.tensor:
    """One step for each group that a row names. The bits of a word list 32 of them."""
    groups: tl.constexpr = (layer.adapters + branch.b.group - 1) // branch.b.group
    repeated = tl.broadcast_to(shrunk[:, None, :], [share.rows, branch.b.group, branch.b.lanes])
    repeated = repeated.reshape(share.rows, branch.b.group * branch.b.lanes)
    for first_group in range(0, groups, 32):
        bit = group - first_group
        pending = tl.reduce_or(tl.where((bit >= 0) & (bit < 32), 1 << (bit & 31), 0), 0)
        for _ in tl.range(count_bits(pending), num_stages=branch.stages):
            next_group = first_group + count_bits(~pending & (pending - 1))
            pending &= pending - 1
            adapter, tile = load_group(layer, branch.b, next_group, first_rank, column)
            rows = tl.where(own[:, None] == adapter[None, :], repeated, tl.zeros_like(repeated))
            sums = add_product(sums, rows, finite(tile), share)
    return sums


@triton.jit
def finish_linear(
    layer: Linear,
    branches: "tuple[Expansion, ...]",
    output: Output,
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
        sums = sum_splits(output.partial + cell, exists, apart, output.splits)

    if output.gain is not None:
        sums *= by_column(tl.load(output.gain + column, inside, 0.0), share)
    for index in tl.static_range(layer.branches):
        sums = expand(sums, layer, branches[index], token, own, column, share)
    if output.bias is not None:
        sums += by_column(tl.load(output.bias + column, inside, 0.0).to(tl.float32), share)
    if output.out.tma:
        result = narrow(sums, output.out.data.dtype)
        output.out.data.store([first_token, first_column], result.T if share.thin else result)
    else:
        tl.store(output.out.data + cell, narrow(sums, output.out.data.dtype.element_ty), exists)
