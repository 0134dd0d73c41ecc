"""From the pool of a dynamic tree to its nodes and its paths. One program takes a request."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs
from moefuse.codegen.kernels.eagle_tokens import Pool
from moefuse.codegen.kernels.scores import order_keys
from moefuse.codegen.kernels.trees import (
    Trees,
    clamped,
    lanes_for,
    load_columns,
    store_paths,
)


class Growth(NamedTuple):
    layer: tl.constexpr
    top_k: tl.constexpr
    filled: tl.constexpr  # entries of the pool that was given
    first: tl.constexpr  # entry that may become a node
    kept: tl.constexpr  # drafts of the tree that was given
    added: tl.constexpr
    is_last: tl.constexpr


@triton.jit
def among_best(score: tl.tensor, exists: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Which are the `count` best. Among equals the first ones are."""
    keys = order_keys(tl.where(score == score, score, -float("inf")), exists)
    least = tl.full([], -(2**31), tl.int32)
    for done in range(32):  # find the key of the last one, bit by bit
        trial = least ^ (tl.full([], 1, tl.int32) << (31 - done))
        least = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= count, trial, least)
    room = count - tl.sum((keys > least).to(tl.int32))
    return (keys > least) | ((keys == least) & (tl.cumsum((keys == least).to(tl.int32), 0) <= room))


@triton.jit
def write_paths(
    out: tl.tensor, trees: Trees, parents: tl.tensor, size: tl.constexpr, growth: Growth
) -> None:
    """The paths of a tree of `size` nodes, in lexicographic order.

    Nodes are numbered breadth-first. So at each depth, the leaves whose paths come before a given
    one are those before some node: the path's own, or past its end the first child from there on.
    """
    node, step = lanes_for(size + 1), lanes_for(growth.layer + 2)[None, :]
    is_draft = (node > 0) & (node < size)
    parent = clamped(tl.load(parents + node, is_draft, 0), 0, node - 1)
    parent = tl.where(node < size, parent, node.shape[0])
    first_child, stride = node * 0, node.shape[0] // 2
    while stride > 0:  # a binary search for the last node with an earlier parent
        trial = first_child + stride
        first_child = tl.where(tl.gather(parent, trial, 0) < node, trial, first_child)
        stride //= 2
    first_child += 1
    is_leaf = is_draft & (tl.gather(parent, first_child, 0) != node)
    leaves_before = tl.cumsum(is_leaf.to(tl.int32), 0) - is_leaf.to(tl.int32)

    above, row, depth = tl.where(is_draft, node, 0), node * 0, node * 0
    line = tl.zeros([node.shape[0], step.shape[1]], tl.int32)  # each node, then its ancestors
    for turn in tl.static_range(growth.layer + 1):
        line = tl.where(step == turn, above[:, None], line)
        row += tl.gather(leaves_before, above, 0)
        depth += (above > 0).to(tl.int32)
        above = tl.gather(parent, above, 0)
    below = node
    for turn in tl.static_range(growth.layer + 1):
        below = tl.gather(first_child, below, 0)
        row += tl.where(depth + turn <= growth.layer, tl.gather(leaves_before, below, 0), 0)
    row -= tl.sum(tl.where(node == 0, row, 0))  # the root's sum is of the shallower leaves

    is_leaf &= (row >= 0) & (row < trees.nodes)
    end = out + (tl.program_id(0) * trees.nodes + row) * trees.columns + depth
    tl.store(end[:, None] - step, line, is_leaf[:, None] & (step <= depth[:, None]))
    if not growth.is_last:
        tl.store(end + 1, trees.nodes + 1, is_leaf & (node > growth.kept))


@triton.jit
def copy_entries(given: tl.tensor, made: tl.tensor, count: tl.constexpr) -> None:
    entry = lanes_for(count)
    tl.store(made + entry, tl.load(given + entry, entry < count), entry < count)


@triton.jit
def grow_tree(
    trees: Trees,
    given: Pool,
    pool: Pool,
    growth: Growth,
    draft_tokens: tl.tensor,
    new_draft_tokens: tl.tensor,
    new_draft_lens: tl.tensor,
    new_paths: tl.tensor,
    new_scores: tl.tensor,
    new_expand_indices: tl.tensor,
    node_parents: tl.tensor,
    dependent_launch: tl.constexpr,
) -> None:
    """The pool has its new entries already. Barriers order the program's own stores and loads."""
    request, slot = tl.program_id(0), lanes_for(trees.nodes - 1)
    drafts, start = request * (trees.nodes - 1), request * pool.width
    parents = node_parents + request * trees.nodes
    if growth.kept > 0:
        old_parent = load_columns(trees, request, 0, growth.layer)
        old_node = load_columns(trees, request, 1, growth.layer)
    await_inputs(dependent_launch)
    if growth.filled > 0:
        old = request * given.width
        copy_entries(given.pool_scores + old, pool.pool_scores + start, growth.filled)
        copy_entries(given.pool_tokens + old, pool.pool_tokens + start, growth.filled)
        copy_entries(given.pool_parents + old, pool.pool_parents + start, growth.filled)
    if growth.kept > 0:
        copy_entries(draft_tokens + drafts, new_draft_tokens + drafts, growth.kept)
        tl.store(parents + slot + 1, 0, slot < growth.kept)  # malformed paths may lack a node
    store_paths(new_paths, trees, -1)
    tl.debug_barrier()

    entry = growth.first + lanes_for(pool.width - growth.first)
    exists = entry < pool.width
    score = tl.load(pool.pool_scores + start + entry, exists, 0.0)
    token = tl.load(pool.pool_tokens + start + entry, exists, 0)
    parent_id = tl.load(pool.pool_parents + start + entry, exists, 0)
    if growth.added == pool.width - growth.first:
        chosen = exists
    else:
        chosen = among_best(score, exists, growth.added)
    node = growth.kept + tl.cumsum(chosen.to(tl.int32), 0)
    tl.store(new_draft_tokens + drafts + node - 1, token, chosen)
    is_spare = (slot >= growth.kept + growth.added) & (slot < trees.nodes - 1)
    tl.store(new_draft_tokens + drafts + slot, -1, is_spare)
    tl.store(new_draft_lens + request, growth.kept + growth.added)

    if growth.layer == 0:
        parent = node * 0
    elif growth.is_last:
        parent = tl.gather(tl.where(chosen, node, 0), clamped(parent_id - 1, 0, pool.width - 1), 0)
        parent = tl.where(parent_id > 0, parent, 0)
    else:
        parent = growth.kept - growth.top_k + 1 + (entry - growth.first) // growth.top_k
        tl.store(parents + old_node, old_parent, (old_node > 0) & (old_node <= growth.kept))
    tl.store(parents + node, parent, chosen)
    if not growth.is_last:
        place = request * growth.top_k + node - growth.kept - 1
        tl.store(new_scores + place, score, chosen)
        tl.store(new_expand_indices + place, entry + 1, chosen)
    tl.debug_barrier()
    write_paths(new_paths, trees, parents, growth.kept + growth.added + 1, growth)
