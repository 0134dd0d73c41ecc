"""The slot schedule: matrix-vector products that stream each chosen expert once, with no sort."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import Programs, await_inputs, below, narrow
from moefuse.codegen.kernels.epilogue import Epilogue, finish, load_inputs
from moefuse.codegen.kernels.projection import (
    Block,
    Projection,
    activate,
    add_bias,
    load_strided,
    weight_pointers,
    weight_rows,
)
from moefuse.codegen.kernels.routing import Routing, load_experts, weigh


class Slots(NamedTuple):
    """The down projection of the routed experts, or of a shared one."""

    mid: tl.tensor
    routing: Routing
    weights: tl.tensor
    projection: Projection
    lora: tl.tuple  # NoLora or SlotExpansion
    block: Block
    lanes: tl.constexpr  # top_k, rounded up to a power of two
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
def slot_up(
    x: tl.tensor,
    routing: Routing,
    projection: Projection,
    mid: tl.tensor,
    products: tl.tensor,
    block: Block,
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
        token = x + slot // routing.top_k * projection.depth
        first = tl.zeros([block.weight_rows, block.depth], tl.float32)
        second = first
        for start in tl.range(0, projection.depth, block.depth, loop_unroll_factor=unroll):
            k = start + tl.arange(0, block.depth)[None, :]
            inputs = tl.load(token + k, below(k, projection.depth, block.depth), 0.0).to(tl.float32)
            first += inputs * load_strided(
                projection.stacks[0], projection, expert, column, start, block, read_once=True
            ).to(tl.float32)
            if projection.pairing == "separate":
                second += inputs * load_strided(
                    projection.stacks[1], projection, expert, column, start, block, read_once=True
                ).to(tl.float32)
        first, second = tl.sum(first, 1)[None, :], tl.sum(second, 1)[None, :]
        if products is not None:
            row, fed = weight_rows(projection, column, block)
            cells = products + slot * products_of(projection) + row[None, :]
            tl.store(cells, first, fed[None, :])
            if projection.pairing == "separate":
                tl.store(cells + projection.columns, second, fed[None, :])
        else:
            factor = weigh(1.0, projection.weights, slot, live)
            outputs = activate(first, second, projection, expert, column, block, factor)
            n = column + tl.arange(0, block.columns)[None, :]
            exists = below(n, projection.columns, block.columns)
            tl.store(
                mid + slot * projection.columns + n, narrow(outputs, mid.dtype.element_ty), exists
            )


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
    stack = weight_pointers(slots.projection.stacks[0], expert, n, k)
    inputs = slots.mid + slot * depth + k

    # The first weights arrive while the up projection is still running.
    inside = below(k, depth, step)
    tile = tl.load(stack, wanted & inside, 0.0, eviction_policy="evict_first")
    await_inputs(dependent_launch)
    products = tile.to(tl.float32) * tl.load(inputs, live & inside, 0.0).to(tl.float32)
    for start in tl.range(step, depth, step, loop_unroll_factor=slots.unroll):
        inside = below(start + k, depth, step)
        offset = tl.cast(start, tl.int64) * slots.projection.stacks[0].strides[2]
        tile = tl.load(stack + offset, wanted & inside, 0.0, eviction_policy="evict_first")
        products += tile.to(tl.float32) * tl.load(inputs + start, live & inside, 0.0).to(tl.float32)

    parts = tl.sum(products, 2, keep_dims=True)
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
