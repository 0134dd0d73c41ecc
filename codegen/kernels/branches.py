"""Reading the factors of a projection's LoRA branches.

A branch first *shrinks* a slot's input to its rank, by `a`, and then *expands* that by `b`. A row
of shrunk inputs holds the ranks of all the branches side by side, as its *lanes*.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import narrow
from moefuse.codegen.kernels.projection import Projection


class ExpertFactor(NamedTuple):
    """[adapters, experts, rank, inputs] for `a`, and [adapters, experts, outputs, rank] for `b`."""

    data: tl.tensor
    strides: tuple[tl.constexpr, ...]
    rank: tl.constexpr
    ranks: tl.tensor  # each adapter's own, or None
    first_lane: tl.constexpr


class Shrinker(NamedTuple):
    a: ExpertFactor
    scales: tl.tensor  # each adapter's own, or None
    scale: tl.constexpr


class Expander(NamedTuple):
    b: ExpertFactor
    stack: tl.constexpr  # the one that it adds to
    half: tl.constexpr  # 0 or 1 for the gate's or up's rows alone of one that holds both


class Shrinking(NamedTuple):
    branches: tuple[Shrinker, ...]
    count: tl.constexpr
    shrunk: tl.tensor
    lanes: tl.constexpr


class Assignment(NamedTuple):
    ids: tl.tensor  # None gives every token adapter 0
    adapters: tl.constexpr  # and this number stands for none


@triton.jit
def adapter_of(assignment: Assignment, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    if assignment.ids is None:
        adapter = token * 0
    else:
        adapter = tl.load(assignment.ids + token, live, 0).to(tl.int64)
    named = live & (adapter >= 0) & (adapter < assignment.adapters)
    return tl.where(named, adapter, assignment.adapters).to(tl.int32)


@triton.jit
def next_adapter(row_adapters: tl.tensor, last: tl.tensor, adapters: tl.constexpr) -> tl.tensor:
    """Walks up through those that some row has."""
    return tl.min(tl.where(row_adapters > last, row_adapters, adapters))


@triton.jit
def rank_of(factor: ExpertFactor, adapter: tl.tensor) -> tl.tensor:
    if factor.ranks is None:
        return factor.rank
    else:
        return tl.minimum(tl.load(factor.ranks + adapter), factor.rank)


@triton.jit
def load_factor(
    factor: ExpertFactor,
    adapter: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """In the layer's dtype, to which PEFT rounds factors too."""
    start = adapter.to(tl.int64) * factor.strides[0] + expert.to(tl.int64) * factor.strides[1]
    cell = row.to(tl.int64) * factor.strides[2] + column.to(tl.int64) * factor.strides[3]
    values = tl.load(factor.data + start + cell, mask, 0.0)
    if values.dtype != dtype:
        values = narrow(values.to(tl.float32), dtype)
    return values


@triton.jit
def lanes_in_use(lora: Shrinking, adapter: tl.tensor, lane: tl.tensor) -> tuple[tl.tensor, ...]:
    """Which of these lanes lie within the adapter's ranks, and their scales."""
    used, scales = tl.zeros(lane.shape, tl.int1), tl.zeros(lane.shape, tl.float32)
    for each in tl.static_range(lora.count):
        index = lane - lora.branches[each].a.first_lane
        own = (index >= 0) & (index < rank_of(lora.branches[each].a, adapter))
        if lora.branches[each].scales is None:
            scales = tl.where(own, lora.branches[each].scale, scales)
        else:
            scales = tl.where(own, tl.load(lora.branches[each].scales + adapter), scales)
        used |= own
    return used, scales


@triton.jit
def load_lanes(
    lora: Shrinking,
    adapter: tl.tensor,
    expert: tl.tensor,
    lane: tl.tensor,
    k: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A tile [lanes, depth] of the factors `a`, as if they were one matrix."""
    tile = tl.zeros([lane.shape[0], k.shape[1]], dtype)
    for each in tl.static_range(lora.count):
        index = lane - lora.branches[each].a.first_lane
        own = (index >= 0) & (index < lora.branches[each].a.rank)
        part = load_factor(lora.branches[each].a, adapter, expert, index, k, mask & own, dtype)
        tile = part if each == 0 else tl.where(own, part, tile)
    return tile


@triton.jit
def load_expander(
    branch: Expander,
    projection: Projection,
    adapter: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """`b` at these ranks, for these rows of its stack. Rows that it does not add to are zero."""
    if branch.half is not None:
        if projection.pairing == "halves":
            row -= branch.half * projection.columns
            mask &= (row >= 0) & (row < projection.columns)
        else:
            mask &= row % 2 == branch.half
            row //= 2
    return load_factor(branch.b, adapter, expert, row, index, mask, dtype)
