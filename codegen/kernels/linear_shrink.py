"""The first launch of LoRA on a linear layer: each token times its adapter's `a`."""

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
from moefuse.codegen.kernels.basics import await_inputs, below, narrow, prefetch
from moefuse.codegen.kernels.strips import (
    Matrix,
    Share,
    Strip,
    by_column,
    by_row,
    multiply_strips,
    strip_of,
)


class Windows(NamedTuple):
    """Within each window of the tokens, those of one adapter share tiles."""

    size: tl.constexpr
    tiles: tl.tensor  # the most that one can need
    bins: tl.constexpr  # a power of two above the number of adapters


class Contraction(NamedTuple):
    a: LinearFactor
    scale: tl.constexpr
    scales: tl.tensor  # each adapter's own, or None
    b: tl.tensor  # to fetch for the next launch, if it is dense


@triton.jit
def tile_of_adapter(
    layer: Linear, windows: Windows, tile: tl.tensor, rows: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Its adapter, its tokens, and which of those exist. Each program counts for itself."""
    if layer.ids is None:
        token = tile * rows + tl.arange(0, rows)
        return tile * 0, token, token < layer.tokens
    else:
        first, index = tile // windows.tiles * windows.size, tile % windows.tiles
        own = adapters_of(layer, first + tl.arange(0, windows.size))
        tiles = tl.cdiv(tl.histogram(own, windows.bins), rows)
        is_earlier = tl.cumsum(tiles) <= index
        adapter = tl.sum(is_earlier.to(tl.int32))
        skipped = (index - tl.sum(tl.where(is_earlier, tiles, 0))) * rows
        # Row n lies at the count of the places that have seen at most n of the tile's tokens.
        seen = tl.minimum(tl.maximum(tl.cumsum((own == adapter).to(tl.int32)) - skipped, 0), rows)
        place, _ = tl.split(tl.cumsum(tl.histogram(seen, 2 * rows)).reshape(2, rows).T)
        return adapter, first + place, place < windows.size


@triton.jit
def prefetch_rows(starts: tl.tensor, length: tl.constexpr, split: tl.tensor, share: Share) -> None:
    """This split's turns at the cache lines of contiguous rows."""
    line: tl.constexpr = 1024 // starts.dtype.element_ty.primitive_bitwidth
    for turn in range(split * 8 * line, length, share.splits * 8 * line):
        prefetch(starts[:, None] + tl.minimum(turn + tl.arange(0, 8)[None, :] * line, length - 1))


@triton.jit
def shrink_tokens(
    layer: Linear,
    branch: Contraction,
    windows: Windows,
    share: Share,
    program: tl.tensor,
    dependent_launch: tl.constexpr,
) -> None:
    blocks: tl.constexpr = branch.a.width // share.columns
    split, job = program % share.splits, program // share.splits
    rank = job % blocks * share.columns + tl.arange(0, share.columns)
    await_inputs(dependent_launch)

    adapter, token, is_token = tile_of_adapter(layer, windows, job // blocks, share.rows)
    if adapter < layer.adapters:
        is_rank = rank < ranks_of(layer, branch.a, adapter)
        if branch.b is not None:
            row = tl.where(is_rank, adapter.to(tl.int64) * branch.a.rank + rank, 0)
            prefetch_rows(branch.b + row * layer.outputs, layer.outputs, split, share)
        x = Strip(layer.x.data + token[:, None].to(tl.int64) * layer.inputs, is_token[:, None])
        a = Strip(rows_of_factor(branch.a, adapter, rank)[:, None], is_rank[:, None])
        sums = multiply_strips(
            layer.x, x, Matrix(None, branch.a.strides[1:], False), a, split, layer.inputs, share
        )
        if branch.scales is None:
            sums *= tl.full([1, 1], branch.scale, tl.float32)
        else:
            sums *= tl.load(branch.scales + adapter)
        sums = tl.where(by_column(is_rank, share), sums, 0.0)
        rows = branch.a.shrunk + (split.to(tl.int64) * layer.tokens + token) * branch.a.width
        cells = by_row(rows, share) + by_column(rank, share)
        tl.store(cells, narrow(sums, cells.dtype.element_ty), by_row(is_token, share))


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
    x = strip_of(layer.x, first_token, layer.tokens, share.rows)
    weight = strip_of(layer.weight, first_column, layer.outputs, share.columns)
    await_inputs(dependent_launch)

    sums = multiply_strips(layer.x, x, layer.weight, weight, split, layer.inputs, share)
    token = by_row(first_token + tl.arange(0, share.rows), share)
    column = by_column(first_column + tl.arange(0, share.columns), share)
    cells = partial + (split.to(tl.int64) * layer.tokens + token) * layer.outputs + column
    tl.store(cells, sums, (token < layer.tokens) & below(column, layer.outputs, share.columns))
