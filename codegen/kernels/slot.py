"""The slot schedule: matrix-vector products that stream each chosen expert once, with no sort."""

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs, below, narrow
from moefuse.codegen.kernels.projection import (
    Block,
    Projection,
    activate,
    add_bias,
    load_strided,
    weight_pointers,
)
from moefuse.codegen.kernels.routing import Routing, load_experts, weigh


@triton.jit
def own_block(projection: Projection, block: Block) -> tuple[tl.tensor, ...]:
    """This program's output row and first column."""
    blocks: tl.constexpr = (projection.columns + block.columns - 1) // block.columns
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * block.columns


@triton.jit
def slot_up(
    x: tl.tensor,
    routing: Routing,
    projection: Projection,
    mid: tl.tensor,
    block: Block,
    unroll: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """mid[slot] = activation(the slot's expert applied to its token)."""
    await_inputs(dependent_launch)
    slot, column = own_block(projection, block)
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
        factor = weigh(1.0, projection.weights, slot, live)
        outputs = activate(first, second, projection, expert, column, block, factor)
        n = column + tl.arange(0, block.columns)[None, :]
        exists = below(n, projection.columns, block.columns)
        tl.store(mid + slot * projection.columns + n, narrow(outputs, mid.dtype.element_ty), exists)


@triton.jit
def slot_down(
    mid: tl.tensor,
    routing: Routing,
    weights: tl.tensor,
    projection: Projection,
    out: tl.tensor,
    block: Block,
    lanes: tl.constexpr,
    unroll: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """One program owns a few columns of out[token], and sums them over the token's slots.

    Tensors here are [slots, columns, depth]; `lanes` is top_k rounded up to a power of two.
    """
    token, column = own_block(projection, block)
    lane = tl.arange(0, lanes)[:, None, None]
    n = column + tl.arange(0, block.columns)[None, :, None]
    k = tl.arange(0, block.depth)[None, None, :]
    slot = token * routing.top_k + lane
    expert, live = load_experts(routing, slot, below(lane, routing.top_k, lanes))
    column_exists = below(n, projection.columns, block.columns)
    wanted = live & column_exists
    stack = weight_pointers(projection.stacks[0], expert, n, k)
    inputs = mid + slot * projection.depth + k

    # The first weights arrive while the up projection is still running.
    exists = below(k, projection.depth, block.depth)
    tile = tl.load(stack, wanted & exists, 0.0, eviction_policy="evict_first")
    await_inputs(dependent_launch)
    products = tile.to(tl.float32) * tl.load(inputs, live & exists, 0.0).to(tl.float32)
    for start in tl.range(block.depth, projection.depth, block.depth, loop_unroll_factor=unroll):
        exists = below(start + k, projection.depth, block.depth)
        offset = tl.cast(start, tl.int64) * projection.stacks[0].strides[2]
        tile = tl.load(stack + offset, wanted & exists, 0.0, eviction_policy="evict_first")
        products += tile.to(tl.float32) * tl.load(inputs + start, live & exists, 0.0).to(tl.float32)

    parts = add_bias(tl.sum(products, 2, keep_dims=True), projection.stacks[0], expert, n, wanted)
    total = tl.sum(weigh(parts, weights, slot, live), 0, keep_dims=True)
    row = out + token * projection.columns
    tl.store(row + n, narrow(total, out.dtype.element_ty), column_exists)
