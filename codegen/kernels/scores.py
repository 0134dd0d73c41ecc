"""A router's operators on whole rows. `ir/router.py` defines each of them.

A row of `width` numbers is a tensor [tokens, lanes], where `lanes` is the next power of two. Spare
lanes and spare tokens hold anything, so reductions mask them and positions are kept in range.
"""

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import below, narrow

NO_KEY = tl.constexpr(-0x7FFFFFFF)  # below that of any number


@triton.jit
def load_row(
    data: tl.tensor, token: tl.tensor, live: tl.tensor, width: tl.constexpr, stride: tl.constexpr
) -> tl.tensor:
    lanes: tl.constexpr = triton.next_power_of_2(width)
    lane = tl.arange(0, lanes)[None, :]
    return tl.load(data + token * stride + lane, live & below(lane, width, lanes), 0).to(tl.float32)


@triton.jit
def load_logits(
    logits: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    experts: tl.constexpr,
    splits: tl.constexpr,
) -> tl.tensor:
    total = load_row(logits, token, token < tokens, experts, experts)
    for split in tl.static_range(1, splits):
        total += load_row(logits, split * tokens + token, token < tokens, experts, experts)
    return total


@triton.jit
def store_row(
    data: tl.tensor, token: tl.tensor, live: tl.tensor, row: tl.tensor, width: tl.constexpr
) -> None:
    lane = tl.arange(0, row.shape[1])[None, :]
    mask = live & below(lane, width, row.shape[1])
    tl.store(data + token * width + lane, narrow(row, data.dtype.element_ty), mask)


@triton.jit
def lanes_at(row: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """`lane` is [tokens, n] or [1, n]."""
    if row.shape[1] == 1:
        return row.broadcast_to(row.shape[0], lane.shape[1])
    else:
        lane = tl.minimum(tl.maximum(lane, 0), row.shape[1] - 1)
        return tl.gather(row, lane.broadcast_to(row.shape[0], lane.shape[1]), 1)


@triton.jit
def segments(row: tl.tensor, width: tl.constexpr, length: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The row as [tokens, segments, lanes], and which of those lanes exist."""
    count: tl.constexpr = triton.next_power_of_2(width // length)
    lanes: tl.constexpr = triton.next_power_of_2(length)
    if count > 1 and lanes != length:
        lane = tl.arange(0, count * lanes)[None, :]
        row = lanes_at(row, lane // lanes * length + lane % lanes)
    exists = below(tl.arange(0, lanes)[None, None, :], length, lanes)
    return row.reshape(row.shape[0], count, lanes), exists


@triton.jit
def order_keys(values: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with NaN first. A warp compares those in one step."""
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    keys = tl.where(values == values, bits ^ ((bits >> 31) & 0x7FFFFFFF), 0x7FFFFFFF)
    return tl.where(exists, keys, NO_KEY)


@triton.jit
def row_sum(row: tl.tensor, width: tl.constexpr, length: tl.constexpr) -> tl.tensor:
    values, exists = segments(row, width, length)
    return tl.sum(tl.where(exists, values, 0.0), 2)


@triton.jit
def row_max(row: tl.tensor, width: tl.constexpr, length: tl.constexpr) -> tl.tensor:
    values, exists = segments(row, width, length)
    key = tl.max(order_keys(values, exists), 2)
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def row_largest(
    row: tl.tensor, width: tl.constexpr, length: tl.constexpr, count: tl.constexpr
) -> tl.tensor:
    values, exists = segments(row, width, length)
    keys = order_keys(values, exists)
    ranks: tl.constexpr = triton.next_power_of_2(count)
    lane, rank = tl.arange(0, keys.shape[2])[None, None, :], tl.arange(0, ranks)[None, None, :]
    chosen = tl.zeros([keys.shape[0], keys.shape[1], ranks], tl.int32)
    for turn in tl.static_range(count):
        best = tl.max(keys, 2, keep_dims=True)
        position = tl.min(tl.where(keys == best, lane, length), 2, keep_dims=True)
        chosen = tl.where(rank == turn, position, chosen)
        keys = tl.where(lane == position, NO_KEY, keys)
    chosen = chosen.reshape(keys.shape[0], keys.shape[1] * ranks)
    if keys.shape[1] > 1 and ranks != count:
        packed = tl.arange(0, triton.next_power_of_2(width // length * count))[None, :]
        chosen = lanes_at(chosen, packed // count * ranks + packed % count)
    return chosen.to(tl.float32)


@triton.jit
def row_take(
    row: tl.tensor,
    positions: tl.tensor,
    width: tl.constexpr,
    length: tl.constexpr,
    count: tl.constexpr,
) -> tl.tensor:
    segment = tl.arange(0, positions.shape[1])[None, :] // count
    return lanes_at(row, segment * length + positions.to(tl.int32))


@triton.jit
def row_put(
    row: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    width: tl.constexpr,
    count: tl.constexpr,
) -> tl.tensor:
    lane, turns = tl.arange(0, row.shape[1])[None, :], tl.arange(0, positions.shape[1])[None, :]
    for turn in tl.static_range(count):
        position = tl.max(tl.where(turns == turn, positions.to(tl.int32), -1), 1, keep_dims=True)
        value = tl.sum(tl.where(turns == turn, values, -0.0), 1, keep_dims=True)
        row = tl.where(lane == position, value, row)
    return row


@triton.jit
def row_pick(
    row: tl.tensor,
    width: tl.constexpr,
    picked: tl.constexpr,
    start: tl.constexpr,
    step: tl.constexpr,
    repeats: tl.constexpr,
    count: tl.constexpr,
) -> tl.tensor:
    lane = tl.arange(0, triton.next_power_of_2(picked))[None, :]
    return lanes_at(row, lane // repeats % count * step + start)


@triton.jit
def row_join(
    left: tl.tensor, right: tl.tensor, width: tl.constexpr, more: tl.constexpr
) -> tl.tensor:
    lane = tl.arange(0, triton.next_power_of_2(width + more))[None, :]
    return tl.where(lane < width, lanes_at(left, lane), lanes_at(right, lane - width))
