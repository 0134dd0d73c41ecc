"""LoRA in the slot schedule, for the price of one more launch.

The up projection's launch also shrinks x, and leaves its products unactivated. `slot_adapt`
expands, activates and shrinks again, each program for a few columns. The down projection adds
those parts up and expands them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import Programs, await_inputs, below, narrow, start_next_kernel
from moefuse.codegen.kernels.branches import (
    Assignment,
    Expander,
    Shrinking,
    adapter_of,
    lanes_in_use,
    load_expander,
    load_lanes,
    rank_of,
)
from moefuse.codegen.kernels.projection import Block, Projection, activate, weight_rows
from moefuse.codegen.kernels.routing import Routing, load_experts, weigh
from moefuse.codegen.kernels.slot import Slots, own_block, products_of


class SlotExpansion(NamedTuple):
    add: triton.JITFunction
    branches: tuple[Expander, ...]
    count: tl.constexpr
    shrunk: tl.tensor  # [slots, parts, lanes], in fp32
    parts: tl.constexpr
    assignment: Assignment  # not last: there Triton forgets its constants after a loop
    lanes: tl.constexpr


class SlotShrink(NamedTuple):
    inputs: tl.tensor
    depth: tl.constexpr
    by_token: tl.constexpr  # else the inputs lie as the outputs do
    lora: Shrinking
    assignment: Assignment
    # The thin schedule uses it too, while experts have few rows. Else these two are None.
    places: tl.tensor
    row_adapters: tl.tensor
    lanes: tl.constexpr
    step: tl.constexpr


@triton.jit
def slot_shrink(
    shrink: SlotShrink, routing: Routing, programs: Programs, dependent_launch: tl.constexpr
) -> None:
    """A program gives a few lanes of one slot."""
    await_inputs(dependent_launch)
    blocks: tl.constexpr = shrink.lora.lanes // shrink.lanes
    slot = (programs.own // blocks).to(tl.int64)
    lane = programs.own % blocks * shrink.lanes + tl.arange(0, shrink.lanes)[:, None]
    token, row = slot // routing.top_k, slot
    expert, live = load_experts(routing, slot, True)
    adapter = adapter_of(shrink.assignment, token, live)
    if shrink.places is not None:
        row = tl.load(shrink.places + slot).to(tl.int64)
        tl.store(shrink.row_adapters + row, adapter, live)
    if adapter < shrink.assignment.adapters:
        source = shrink.inputs + (token if shrink.by_token else row) * shrink.depth
        used, scales = lanes_in_use(shrink.lora, adapter, lane)
        products = tl.zeros([shrink.lanes, shrink.step], tl.float32)
        for start in tl.range(0, shrink.depth, shrink.step, loop_unroll_factor=8):
            k = start + tl.arange(0, shrink.step)[None, :]
            inside = below(k, shrink.depth, shrink.step)
            inputs = tl.load(source + k, inside, 0.0)
            tile = load_lanes(shrink.lora, adapter, expert, lane, k, used & inside, inputs.dtype)
            products += tile.to(tl.float32) * inputs.to(tl.float32)
        sums = tl.sum(products, 1, keep_dims=True) * scales
        cells = shrink.lora.shrunk + row * shrink.lora.lanes + lane
        tl.store(cells, narrow(sums, cells.dtype.element_ty))


@triton.jit
def expand_slots(
    lora: SlotExpansion,
    stack: tl.constexpr,
    projection: Projection,
    adapter: tl.tensor,
    expert: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    dtype: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> tl.tensor:
    """What the branches add to these rows of one stack. Tensors are [slots, rows, ranks]."""
    step: tl.constexpr = min(triton.next_power_of_2(lora.parts), max(1, 128 // slot.shape[0]))
    added = tl.zeros([slot.shape[0], row.shape[1], 16], tl.float32)
    if adapter < lora.assignment.adapters:
        for each in tl.static_range(lora.count):
            if lora.branches[each].stack == stack:
                rank = rank_of(lora.branches[each].b, adapter)
                for start in range(0, rank, 16):
                    index = start + tl.arange(0, 16)[None, None, :]
                    wanted = live & exists & (index < rank)
                    tile = load_expander(
                        lora.branches[each], projection, adapter, expert, row, index, wanted, dtype
                    )
                    await_inputs(dependent_launch)  # the first tile is on its way by then
                    lanes = lora.shrunk + lora.branches[each].b.first_lane + index
                    sums = tl.zeros([slot.shape[0], step, 16], tl.float32)
                    for first_part in range(0, lora.parts, step):
                        part = first_part + tl.arange(0, step)[None, :, None]
                        cells = lanes + (slot * lora.parts + part) * lora.lanes
                        sums += tl.load(cells, live & (part < lora.parts), 0.0)
                    added += tile.to(tl.float32) * tl.sum(sums, 1, keep_dims=True)
    return tl.sum(added, 2, keep_dims=True)


@triton.jit
def expand_down(
    slots: Slots,
    token: tl.tensor,
    expert: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    n: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    adapter = adapter_of(slots.lora.assignment, token, True)
    dtype: tl.constexpr = slots.mid.dtype.element_ty
    return expand_slots(
        slots.lora,
        0,
        slots.projection,
        adapter,
        expert,
        slot,
        live,
        n,
        exists,
        dtype,
        False,
    )


@triton.jit
def slot_adapt(
    products: tl.tensor,
    routing: Routing,
    projection: Projection,
    up: SlotExpansion,
    down: Shrinking,
    mid: tl.tensor,
    block: Block,
    dependent_launch: tl.constexpr,
) -> None:
    """mid[slot] = activation(products[slot] + the branches), and its part of the next shrink."""
    start_next_kernel(dependent_launch)  # which may read the ids, since they are older than both
    dtype: tl.constexpr = mid.dtype.element_ty
    slot, column = own_block(tl.program_id(0), projection, block)
    expert, live = load_experts(routing, slot, True)
    adapter = adapter_of(up.assignment, slot // routing.top_k, live)
    n = column + tl.arange(0, block.columns)[None, :]
    inside, lane = below(n, projection.columns, block.columns), tl.arange(0, 16)[:, None]
    if down.count:
        # Loaded ahead of the wait. It is read even without an adapter, and then from the first.
        known = adapter % up.assignment.adapters
        used, scales = lanes_in_use(down, known, lane)
        tile = load_lanes(down, known, expert, lane, n, used & inside, dtype)

    row, exists = weight_rows(projection, column, block)
    one = tl.full([1, 1, 1], slot, tl.int64)
    rows, wanted = row[None, :, None], exists[None, :, None]
    first = expand_slots(
        up, 0, projection, adapter, expert, one, one >= 0, rows, wanted, dtype, dependent_launch
    ).reshape(1, block.weight_rows)
    await_inputs(dependent_launch)
    if live:
        cells = products + slot * products_of(projection) + row[None, :]
        first += tl.load(cells, exists[None, :], 0.0)
        second = first
        if projection.pairing == "separate":
            second = tl.load(cells + projection.columns, exists[None, :], 0.0) + expand_slots(
                up, 1, projection, adapter, expert, one, one >= 0, rows, wanted, dtype, False
            ).reshape(1, block.weight_rows)
        factor = weigh(1.0, projection.weights, slot, live)
        outputs = narrow(activate(first, second, projection, expert, column, block, factor), dtype)
        tl.store(mid + slot * projection.columns + n, outputs, inside)
        if down.count:
            inputs = tl.where(inside, outputs.to(tl.float32), 0.0)
            shrunk = down.shrunk + tl.program_id(0).to(tl.int64) * down.lanes
            tl.store(shrunk + lane, tl.sum(tile.to(tl.float32) * inputs, 1, True) * scales)
            for start in range(16, down.lanes, 16):
                used, scales = lanes_in_use(down, known, start + lane)
                tile = load_lanes(down, known, expert, start + lane, n, used & inside, dtype)
                sums = tl.sum(tile.to(tl.float32) * inputs, 1, keep_dims=True)
                tl.store(shrunk + start + lane, sums * scales)
