"""A stable counting sort of the slots by expert, and the table of expert tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs
from moefuse.codegen.kernels.routing import Routing, load_experts


class SortShape(NamedTuple):
    bins: tl.constexpr  # the experts, rounded up to a power of two
    block: tl.constexpr  # slots placed in one step
    count_block: tl.constexpr  # slots counted in one step
    table_block: tl.constexpr  # rows of `counts` or `tiles` handled in one step


@triton.jit
def own_slots(slots: tl.tensor, shape: SortShape) -> tuple[tl.tensor, ...]:
    """The range of slots that this program handles."""
    share = tl.cdiv(tl.cdiv(slots, shape.block), tl.num_programs(0)) * shape.block
    first = tl.minimum(tl.program_id(0) * share, slots)
    return first, tl.minimum(first + share, slots)


@triton.jit
def histogram(routing: Routing, first: tl.tensor, end: tl.tensor, shape: SortShape) -> tl.tensor:
    count = tl.zeros([shape.bins], tl.int32)
    for start in range(first, end, shape.count_block):
        slot = start + tl.arange(0, shape.count_block)
        expert, live = load_experts(routing, slot, slot < end)
        count += tl.histogram(expert, shape.bins, live)
    return count


@triton.jit
def count_slots(
    routing: Routing,
    slots: tl.tensor,
    counts: tl.tensor,
    shape: SortShape,
    dependent_launch: tl.constexpr,
) -> None:
    """counts[p, e] = how many of the slots of program p go to expert e."""
    await_inputs(dependent_launch)
    first, end = own_slots(slots, shape)
    row = counts + tl.program_id(0) * shape.bins
    tl.store(row + tl.arange(0, shape.bins), histogram(routing, first, end, shape))


@triton.jit
def add_up_counts(counts: tl.tensor, shape: SortShape) -> tuple[tl.tensor, ...]:
    """Each expert's slots in the programs before this one, and in all of them."""
    earlier = tl.zeros([shape.table_block, shape.bins], tl.int32)
    total = tl.zeros([shape.table_block, shape.bins], tl.int32)
    for start in range(0, tl.num_programs(0), shape.table_block):
        program = start + tl.arange(0, shape.table_block)[:, None]
        cells = counts + program * shape.bins + tl.arange(0, shape.bins)[None, :]
        count = tl.load(cells, program < tl.num_programs(0), 0)
        earlier += tl.where(program < tl.program_id(0), count, 0)
        total += count
    return tl.sum(earlier, 0), tl.sum(total, 0)


@triton.jit
def write_tiles(
    tiles: tl.tensor, capacity: tl.tensor, total: tl.tensor, rows: tl.constexpr, shape: SortShape
) -> None:
    """Cut each expert's run into tiles: see `load_tile`. Spare entries get no rows."""
    tile_count = tl.cdiv(total, rows)
    tile_end, row_end = tl.cumsum(tile_count, 0), tl.cumsum(total, 0)
    # An expert's tile t starts at row origin + t * rows.
    origin = row_end - total - (tile_end - tile_count) * rows
    if tl.program_id(0) == 0:
        tl.store(tiles, tl.sum(tile_count))
    step = tl.num_programs(0) * shape.table_block
    for start in range(tl.program_id(0) * shape.table_block, capacity, step):
        tile = start + tl.arange(0, shape.table_block)
        finished = tl.sum((tile_end[None, :] <= tile[:, None]).to(tl.int32), 1)
        expert = tl.minimum(finished, shape.bins - 1)
        first_row = tl.gather(origin, expert, 0) + tile * rows
        height = tl.minimum(tl.gather(row_end, expert, 0) - first_row, rows)
        entry = tiles + 4 * (tile + 1)
        tl.store(entry, expert, tile < capacity)
        tl.store(entry + 1, first_row, tile < capacity)
        tl.store(entry + 2, tl.where(finished < shape.bins, height, 0), tile < capacity)


@triton.jit
def load_tile(tiles: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's expert, first sorted row and height. The number of tiles is at `tiles[0]`."""
    entry = tiles + 4 * (tile + 1)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def sort_slots(
    routing: Routing,
    slots: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    tiles: tl.tensor,
    capacity: tl.tensor,
    rows: tl.constexpr,
    shape: SortShape,
    dependent_launch: tl.constexpr,
) -> None:
    """order[row] = slot, and places[slot] = row, or -1 for a dropped slot.

    Without `counts` every program counts all the slots itself, which beats a second launch
    while they are few.
    """
    await_inputs(dependent_launch)
    first, end = own_slots(slots, shape)
    if counts is None:
        earlier = histogram(routing, 0, first, shape)
        total = earlier + histogram(routing, first, slots, shape)
    else:
        earlier, total = add_up_counts(counts, shape)
    write_tiles(tiles, capacity, total, rows, shape)

    next_row = tl.cumsum(total, 0) - total + earlier
    lane = tl.arange(0, shape.block)
    for start in range(first, end, shape.block):
        slot = start + lane
        expert, live = load_experts(routing, slot, slot < end)
        key = tl.where(live, expert, -1)
        ahead = (key[:, None] == key[None, :]) & (lane[:, None] < lane[None, :])
        row = tl.gather(next_row, expert, 0) + tl.sum(ahead.to(tl.int32), 0)
        tl.store(order + row, slot, live)
        if places is not None:
            tl.store(places + slot, tl.where(live, row, -1), slot < end)
        next_row += tl.histogram(expert, shape.bins, live)
