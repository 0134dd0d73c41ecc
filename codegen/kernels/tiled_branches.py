"""LoRA in the thin and wide schedules: a kernel shrinks, and the grouped GEMM expands."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs, below, multiply_add, narrow
from moefuse.codegen.kernels.branches import (
    Assignment,
    Expander,
    Shrinking,
    adapter_of,
    lanes_in_use,
    load_expander,
    load_lanes,
    next_adapter,
    rank_of,
)
from moefuse.codegen.kernels.gemm import Gemm, accumulate
from moefuse.codegen.kernels.projection import weight_rows
from moefuse.codegen.kernels.rows import Source, load_rows, locate_rows
from moefuse.codegen.kernels.sort import load_tile


class TileShrink(NamedTuple):
    source: Source
    depth: tl.constexpr
    lora: Shrinking
    assignment: Assignment
    order: tl.tensor
    row_adapters: tl.tensor  # written here, for the grouped GEMM
    rows: tl.constexpr
    lanes: tl.constexpr
    together: tl.constexpr  # adapters in one pass over the rows
    step: tl.constexpr
    precision: tl.constexpr


class ShrinkJobs(NamedTuple):
    tiles: tl.tensor
    most_rows: tl.constexpr  # of a tile, if an entry holds all its expert's rows, as CUDA's do
    experts: tl.constexpr
    bands: tl.tensor  # the most tiles that there can be, divided by the experts
    parts: tl.constexpr  # programs that share a tile's rows
    teams: tl.constexpr  # programs that share the adapters of those rows


class TileExpansion(NamedTuple):
    add: triton.JITFunction
    branches: tuple[Expander, ...]
    count: tl.constexpr
    shrunk: tl.tensor
    lanes: tl.constexpr
    row_adapters: tl.tensor
    adapters: tl.constexpr


@triton.jit
def shrink_rows(
    shrink: TileShrink,
    expert: tl.tensor,
    row: tl.tensor,
    located: tl.tensor,
    row_adapters: tl.tensor,
    lane: tl.tensor,
    lane_adapters: tl.tensor,
) -> None:
    """Each lane is for one adapter, and is stored in the rows that have it."""
    dtype: tl.constexpr = shrink.source.data.dtype.element_ty
    named = lane_adapters < shrink.assignment.adapters
    adapter = tl.where(named, lane_adapters, 0)
    used, scales = lanes_in_use(shrink.lora, adapter, lane)
    sums = tl.zeros([shrink.rows, lane.shape[0]], tl.float32)
    for start in range(0, shrink.depth, shrink.step):
        k = start + tl.arange(0, shrink.step)[None, :]
        wanted = (named & used)[:, None] & below(k, shrink.depth, shrink.step)
        tile = load_lanes(shrink.lora, adapter[:, None], expert, lane[:, None], k, wanted, dtype)
        inputs = load_rows(shrink.source, located, start, shrink.depth, shrink.step)
        sums = multiply_add(inputs, tile.T, sums, shrink.precision)
    cells = shrink.lora.shrunk + row.to(tl.int64)[:, None] * shrink.lora.lanes + lane[None, :]
    exists = named & below(lane, shrink.lora.lanes, shrink.lanes)
    own = exists[None, :] & (row_adapters[:, None] == lane_adapters[None, :])
    tl.store(cells, narrow(sums * scales[None, :], dtype), own)


@triton.jit
def shrink_tiles(shrink: TileShrink, jobs: ShrinkJobs, dependent_launch: tl.constexpr) -> None:
    """shrunk[row] = scale * a[adapter, expert] @ input, for each sorted row with an adapter."""
    await_inputs(dependent_launch)
    blocks: tl.constexpr = (shrink.lora.lanes + shrink.lanes - 1) // shrink.lanes
    place = tl.arange(0, shrink.together * shrink.lanes)
    lane = tl.program_id(0) % blocks * shrink.lanes + place % shrink.lanes
    member = place // shrink.lanes
    job = tl.program_id(0) // blocks
    part, round_ = job // jobs.experts % jobs.parts, job // jobs.experts // jobs.parts
    band, team = round_ % jobs.bands, round_ // jobs.bands
    # Neighbouring programs take the same part of different experts: the same tokens, from L2.
    count = tl.load(jobs.tiles)
    bands = tl.cdiv(count, jobs.experts)
    tile = job % jobs.experts * bands + band
    if (band < bands) & (tile < count):
        expert, first_row, height = load_tile(jobs.tiles, tile)
        if jobs.most_rows is not None:
            share = tl.cdiv(height, tl.cdiv(height, jobs.most_rows))
            ahead = tl.load(jobs.tiles + 4 * (tile + 1) + 3) * share
            first_row, height = first_row + ahead, tl.minimum(share, height - ahead)
        for done in range(part * shrink.rows, height, jobs.parts * shrink.rows):
            row = first_row + done + tl.arange(0, shrink.rows)
            inside = row < first_row + height
            token = tl.load(shrink.order + row, inside, 0) // shrink.source.top_k
            adapters = adapter_of(shrink.assignment, token, inside)
            tl.store(shrink.row_adapters + row, adapters, inside)
            located = locate_rows(shrink.source, first_row + done, height - done, shrink.rows)
            adapter, turn = tl.min(adapters), team * 0
            while adapter < shrink.assignment.adapters:
                lowest, chosen = adapter, tl.zeros(member.shape, tl.int32)
                for each in tl.static_range(shrink.together):
                    chosen = tl.where(member == each, adapter, chosen)
                    adapter = next_adapter(adapters, adapter, shrink.assignment.adapters)
                if turn % jobs.teams == team:
                    own = tl.where((adapters >= lowest) & (adapters < adapter), located, -1)
                    shrink_rows(shrink, expert, row, own, adapters, lane, chosen)
                turn += 1


@triton.jit
def expand_tile(
    gemm: Gemm,
    first: tl.tensor,
    second: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    column: tl.tensor,
    thin: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """More steps of the GEMM for each adapter in the tile, in which other rows are zero."""
    dtype: tl.constexpr = gemm.lora.shrunk.dtype.element_ty
    n, exists = weight_rows(gemm.projection, column, gemm.block)
    adapters = tl.load(gemm.lora.row_adapters + row, inside, gemm.lora.adapters)
    shrunk = gemm.lora.shrunk + row.to(tl.int64)[:, None] * gemm.lora.lanes
    adapter = tl.min(adapters)
    while adapter < gemm.lora.adapters:
        for each in tl.static_range(gemm.lora.count):
            rank = rank_of(gemm.lora.branches[each].b, adapter)
            for start in tl.range(0, rank, 16, num_stages=1):
                index = start + tl.arange(0, 16)[None, :]
                lanes = shrunk + gemm.lora.branches[each].b.first_lane + index
                inputs = tl.load(lanes, (adapters == adapter)[:, None], 0.0)
                wanted = exists[:, None] & (index < rank)
                tile = load_expander(
                    gemm.lora.branches[each],
                    gemm.projection,
                    adapter,
                    expert,
                    n[:, None],
                    index,
                    wanted,
                    dtype,
                )
                if gemm.lora.branches[each].stack == 0:
                    first = accumulate(first, inputs, tile, thin, gemm.precision)
                else:
                    second = accumulate(second, inputs, tile, thin, gemm.precision)
        adapter = next_adapter(adapters, adapter, gemm.lora.adapters)
    return first, second
