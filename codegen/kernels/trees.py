"""Reading draft trees. `ir/decoding/trees.py` describes them.

A program holds some columns of one request's paths as a tile. A node is in as many rows as it has
leaves, so several lanes may store the same value for it. Sets of nodes are words of bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import INTERPRETED, count_bits


class Trees(NamedTuple):
    paths: tl.tensor
    batch: tl.tensor
    batch_lanes: tl.constexpr  # a power of two, at least `batch`
    nodes: tl.constexpr
    columns: tl.constexpr


@triton.jit
def lanes_for(size: tl.constexpr) -> tl.tensor:
    lanes: tl.constexpr = triton.next_power_of_2(size)
    return tl.arange(0, lanes)


@triton.jit
def clamped(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(value, most), least)


@triton.jit
def load_int(pointer: tl.tensor, mask: tl.tensor = None, other: tl.constexpr = None) -> tl.tensor:
    return tl.load(pointer, mask, other).to(tl.int32)


@triton.jit
def load_batch(values: tl.tensor, trees: Trees) -> tl.tensor:
    """One number for each request, and then zeros."""
    request = tl.arange(0, trees.batch_lanes)
    return load_int(values + request, request < trees.batch, 0)


@triton.jit
def sum_before(counts: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, counts.shape[0]) < end, counts, 0))


@triton.jit
def load_columns(
    trees: Trees, request: tl.tensor, first: tl.constexpr, count: tl.constexpr
) -> tl.tensor:
    """Lanes that are outside the paths, or past `count`, hold -1."""
    row, column = lanes_for(trees.nodes)[:, None], lanes_for(count)[None, :]
    inside = (row < trees.nodes) & (column < count) & (first + column < trees.columns)
    start = trees.paths + request * (trees.nodes * trees.columns) + first
    return load_int(start + row * trees.columns + column, inside, -1)


@triton.jit
def store_paths(out: tl.tensor, trees: Trees, paths: tl.tensor) -> None:
    """Those of this program's request."""
    row, column = lanes_for(trees.nodes)[:, None], lanes_for(trees.columns)[None, :]
    place = (tl.program_id(0) * trees.nodes + row) * trees.columns + column
    tl.store(out + place, paths, (row < trees.nodes) & (column < trees.columns))


@triton.jit
def bit_in_word(index: tl.tensor, word: tl.constexpr) -> tl.tensor:
    return tl.where(index >> 5 == word, tl.full(index.shape, 1, tl.int32) << (index & 31), 0)


@triton.jit
def union_by_column(words: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it would call a Python function for each element
        bit = tl.arange(0, 32)
        return tl.sum(tl.max((words[:, :, None] >> bit) & 1, 0) << bit, 1)[None, :]
    else:
        return tl.reduce_or(words, 0)[None, :]


@triton.jit
def rank_by_depth(node: tl.tensor, chosen: tl.tensor, nodes: tl.constexpr) -> tuple[tl.tensor, ...]:
    """As the function of this name in `ir/decoding/trees.py`, for one request."""
    chosen &= (node >= 0) & (node < nodes)
    rank, size = tl.zeros(node.shape, tl.int32), tl.zeros([1, node.shape[1]], tl.int32)
    for word in tl.static_range((nodes + 31) // 32):
        bit = bit_in_word(node, word)
        held = union_by_column(tl.where(chosen, bit, 0))
        rank = tl.where(bit != 0, size + count_bits(held & (bit - 1)), rank)
        size += count_bits(held)
    return chosen, rank, size
