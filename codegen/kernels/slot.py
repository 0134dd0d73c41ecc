"""The slot schedule: matrix-vector products that stream each chosen expert once, with no sort."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import Programs, await_inputs, below
from moefuse.codegen.kernels.epilogue import Epilogue, finish, load_inputs
from moefuse.codegen.kernels.projection import (
    Block,
    Projection,
    Weights,
    activate,
    add_bias,
    decoded,
    load_stored,
    weight_rows,
)
from moefuse.codegen.kernels.routing import Routing, load_experts, weigh
from moefuse.codegen.kernels.rows import Sink


class Slots(NamedTuple):
    """The down projection of the routed experts, or of a shared one."""

    mid: tl.tensor  # or what is prepared from it
    routing: Routing
    weights: tl.tensor
    projection: Projection
    lora: tl.tuple  # NoLora or SlotExpansion
    block: Block
    lanes: tl.constexpr  # top_k, rounded up to a power of two
    kept: tl.constexpr  # sums for each row of weights
    unroll: tl.constexpr


@triton.jit
def own_block(program: tl.tensor, projection: Projection, block: Block) -> tuple[tl.tensor, ...]:
    """The program's output row and first column."""
    blocks: tl.constexpr = (projection.columns + block.columns - 1) // block.columns
    return (program // blocks).to(tl.int64), program % blocks * block.columns


@triton.jit
def products_of(projection: Projection) -> tl.tensor:
    """How many numbers a slot has ahead of the activation."""
    return projection.columns * (1 if projection.pairing == "none" else 2)


@triton.jit
def stream(
    stack: Weights,
    depth: tl.constexpr,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    step: tl.constexpr,
) -> tl.tensor:
    stored = load_stored(stack, depth, expert, row, exists, start, step, read_once=True)
    return decoded(stack, stored, expert, row, exists, start)


@triton.jit
def step_products(tile: tl.tensor, inputs: tl.tensor, kept: tl.constexpr) -> tl.tensor:
    """A row keeps a sum for each place in the step, or else just one."""
    products = tile.to(tl.float32) * inputs.to(tl.float32)
    return tl.sum(products, -1, keep_dims=True) if kept == 1 else products


@triton.jit
def row_sums(
    products: tl.tensor,
    stack: Weights,
    projection: Projection,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    sums = tl.sum(products, -1, keep_dims=True)
    if stack.coding.row_factors is not None:
        sums *= stack.coding.row_factors(stack.coding, projection, expert, row, exists)
    return sums


@triton.jit
def slot_up(
    x: tl.tensor,
    slots_per_row: tl.constexpr,
    routing: Routing,
    projection: Projection,
    mid: Sink,
    products: tl.tensor,
    block: Block,
    kept: tl.constexpr,
    unroll: tl.constexpr,
    programs: Programs,
    dependent_launch: tl.constexpr,
) -> None:
    """mid[slot] = activation(the slot's expert applied to its token).

    With `products` in its place, the bias and the activation are left to the next kernel.
    """
    await_inputs(dependent_launch)
    slot, column = own_block(programs.own, projection, block)
    expert, live = load_experts(routing, slot, True)
    if live:
        depth: tl.constexpr = projection.depth
        token = x + slot // slots_per_row * depth
        row, fed = weight_rows(projection, column, block)
        row, fed = row[:, None], fed[:, None]
        first = tl.zeros([block.weight_rows, kept], tl.float32)
        second = first
        for start in tl.range(0, depth, block.depth, loop_unroll_factor=unroll):
            k = start + tl.arange(0, block.depth)[None, :]
            inputs = tl.load(token + k, below(k, depth, block.depth), 0.0)
            tile = stream(projection.stacks[0], depth, expert, row, fed, start, block.depth)
            first += step_products(tile, inputs, kept)
            if projection.pairing == "separate":
                tile = stream(projection.stacks[1], depth, expert, row, fed, start, block.depth)
                second += step_products(tile, inputs, kept)
        first = row_sums(first, projection.stacks[0], projection, expert, row, fed)
        second = row_sums(second, projection.stacks[-1], projection, expert, row, fed)
        if products is not None:
            cells = products + slot * products_of(projection) + row
            tl.store(cells, first, fed)
            if projection.pairing == "separate":
                tl.store(cells + projection.columns, second, fed)
        else:
            factor = weigh(1.0, projection.weights, slot, live)
            outputs = activate(first.T, second.T, projection, expert, column, block, factor)
            mid.store(mid, outputs, expert, slot, 1, column, projection.columns)


@triton.jit
def sum_slots(
    slots: Slots, token: tl.tensor, n: tl.tensor, exists: tl.tensor, dependent_launch: tl.constexpr
) -> tl.tensor:
    """The token's weighted sum in the columns `n`. Tensors here are [slots, columns, depth]."""
    depth: tl.constexpr = slots.projection.depth
    step: tl.constexpr = slots.block.depth
    lane = tl.arange(0, slots.lanes)[:, None, None]
    k = tl.arange(0, step)[None, None, :]
    slot = token * slots.routing.top_k + lane
    expert, live = load_experts(slots.routing, slot, below(lane, slots.routing.top_k, slots.lanes))
    wanted = live & exists
    inputs = slots.mid + slot * depth + k

    # The first weights arrive while the up projection is still running.
    inside = below(k, depth, step)
    tile = stream(slots.projection.stacks[0], depth, expert, n, wanted, 0, step)
    await_inputs(dependent_launch)
    products = step_products(tile, tl.load(inputs, live & inside, 0.0), slots.kept)
    for start in tl.range(step, depth, step, loop_unroll_factor=slots.unroll):
        inside = below(start + k, depth, step)
        tile = stream(slots.projection.stacks[0], depth, expert, n, wanted, start, step)
        numbers = tl.load(inputs + start, live & inside, 0.0)
        products += step_products(tile, numbers, slots.kept)

    parts = row_sums(products, slots.projection.stacks[0], slots.projection, expert, n, wanted)
    if slots.lora.add is not None:
        parts += slots.lora.add(slots, token, expert, slot, live, n, exists)
    parts = add_bias(parts, slots.projection.stacks[0], expert, n, wanted)
    return tl.sum(weigh(parts, slots.weights, slot, live), 0, keep_dims=True)


@triton.jit
def slot_down(
    routed: Slots,
    shared: Slots,
    folds_shared: tl.constexpr,
    epilogue: Epilogue,
    dependent_launch: tl.constexpr,
) -> None:
    """One program owns a few columns of out[token], and sums them over the token's slots."""
    token, column = own_block(tl.program_id(0), routed.projection, routed.block)
    n = column + tl.arange(0, routed.block.columns)[None, :, None]
    exists = below(n, epilogue.columns, routed.block.columns)
    inputs = load_inputs(epilogue, token, n, exists)
    routed_sum, shared_sum = sum_slots(routed, token, n, exists, dependent_launch), 0.0
    if folds_shared:
        shared_sum = sum_slots(shared, token, n, exists, False)
    finish(epilogue, routed_sum, shared_sum, inputs, token, n, exists)
