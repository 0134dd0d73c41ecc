"""The best tokens of each row of a draft model's logits, after a survey. One program takes a row.

The k best tokens lie in the k groups with the largest maxima, so no other group is read again.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs
from moefuse.codegen.kernels.cut import ALL_TIES, RANK_BITS, descending_bits, key_of
from moefuse.codegen.kernels.trees import (
    Trees,
    clamped,
    lanes_for,
    load_batch,
    load_columns,
    load_int,
    rank_by_depth,
    sum_before,
)
from moefuse.codegen.kernels.vocabulary import LARGEST, Logits, by_group, logits_at

PAST_ALL_KEYS = tl.constexpr(2**62)  # its token is 0


class Pool(NamedTuple):
    pool_scores: tl.tensor
    pool_tokens: tl.tensor
    pool_parents: tl.tensor
    width: tl.constexpr


@triton.jit
def least_keys(
    keys: tl.tensor, others: tl.tensor, bound: tl.tensor, count: tl.tensor, lanes: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The `count` least above `bound`, in order, and the last of them. `others` may be None."""
    found, turn = tl.full([lanes], PAST_ALL_KEYS, tl.int64), 0
    while turn < count:
        least = tl.min(tl.where(keys > bound, keys, PAST_ALL_KEYS))
        if others is not None:
            least = tl.minimum(least, tl.min(tl.where(others > bound, others, PAST_ALL_KEYS)))
        found, bound = tl.where(tl.arange(0, lanes) == turn, least, found), least
        turn += 1
    return found, bound


@triton.jit
def best_keys(
    rows: Logits,
    row: tl.tensor,
    maxima: tl.tensor,
    count: tl.tensor,
    lanes: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """Of the row's `count` best tokens. It reads `tile` groups at a time, which is seldom twice."""
    group, no_bound = lanes_for(rows.groups), tl.full([], -1, tl.int64)
    heads = tl.where(group < rows.groups, key_of(maxima, group), PAST_ALL_KEYS)
    best, last_head, done = tl.full([lanes], PAST_ALL_KEYS, tl.int64), no_bound, 0
    while done < tl.minimum(count, rows.groups):
        chosen, last_head = least_keys(heads, None, last_head, tl.minimum(count - done, tile), tile)
        token = (chosen & ALL_TIES).to(tl.int32)[:, None] * rows.group + tl.arange(0, rows.group)
        exists = (chosen < PAST_ALL_KEYS)[:, None] & (token < rows.size)
        keys = tl.where(exists, key_of(logits_at(rows, row, token, exists), token), PAST_ALL_KEYS)
        if tile < lanes and tile < rows.groups:
            best, _ = least_keys(keys, best, no_bound, count, lanes)
        else:
            best, _ = least_keys(keys, None, no_bound, count, lanes)
        done += tile
    return best


@triton.jit
def group_values(buffer: tl.tensor, rows: Logits, row: tl.tensor, rest: tl.constexpr) -> tl.tensor:
    group = lanes_for(rows.groups)
    return tl.load(by_group(buffer, rows, row) + group, group < rows.groups, rest)


@triton.jit
def target_id(key: tl.tensor, d2t: tl.tensor) -> tl.tensor:
    token = (key & ALL_TIES).to(tl.int32)
    if d2t is not None:
        token += load_int(d2t + token)
    return token


@triton.jit
def assign_slots(
    trees: Trees,
    draft_tokens: tl.tensor,
    draft_lens: tl.tensor,
    new_draft_tokens: tl.tensor,
    new_draft_lens: tl.tensor,
    row_counts: tl.tensor,
    slot_rows: tl.tensor,
    layer: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """For each static tree, while the survey runs. A new slot holds 0 until its row fills it."""
    request, slot = tl.program_id(0), lanes_for(trees.nodes - 1)
    slots: tl.constexpr = trees.nodes - 1
    start, exists = request * slots, slot < slots
    parent = load_columns(trees, request, layer, 1)
    child = load_columns(trees, request, layer + 1, 1)
    if layer == 0:
        before, tokens = 0, slot * 0
    else:
        before = clamped(load_int(draft_lens + request), 0, slots)
        tokens = tl.where(slot < before, load_int(draft_tokens + start + slot, exists, 0), 0)
    is_parent, parent_rank, parents = rank_by_depth(parent, child != -1, trees.nodes)
    is_child, child_rank, children = rank_by_depth(child, is_parent & (child > 0), trees.nodes)
    after, place = tl.minimum(before + tl.sum(children), slots), before + child_rank

    await_inputs(dependent_launch)
    tl.store(new_draft_tokens + start + slot, tl.where(slot < after, tokens, -1), exists)
    tl.store(new_draft_lens + request, after)
    tl.store(row_counts + request, tl.sum(parents))
    tl.store(slot_rows + start + place, parent_rank, is_child & (place < slots))
    tl.store(slot_rows + start + slot, -1, exists & ((slot < before) | (slot >= after)))


@triton.jit
def fill_slots(
    trees: Trees,
    rows: Logits,
    d2t: tl.tensor,
    num_last_token_indices: tl.tensor,
    row_counts: tl.tensor,
    slot_rows: tl.tensor,
    new_draft_tokens: tl.tensor,
    tile: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    row, slot = tl.program_id(0), lanes_for(trees.nodes - 1)
    maxima = group_values(rows.maxima, rows, row, -float("inf"))
    is_read = row < tl.load(num_last_token_indices)
    await_inputs(dependent_launch)
    counts = load_batch(row_counts, trees)
    request = tl.sum((tl.cumsum(counts, 0) <= row).to(tl.int32))
    if is_read & (request < trees.batch):
        place = request * (trees.nodes - 1) + slot
        filler = tl.load(slot_rows + place, slot < trees.nodes - 1, -1)
        is_own = (filler == row - sum_before(counts, request)).to(tl.int32)
        keys = best_keys(rows, row, maxima, tl.sum(is_own), slot.shape[0], tile)
        tokens = tl.gather(target_id(keys, d2t), tl.cumsum(is_own, 0) - is_own, 0)
        tl.store(new_draft_tokens + place, tokens, is_own > 0)


@triton.jit
def offer_tokens(
    rows: Logits,
    pool: Pool,
    d2t: tl.tensor,
    scores: tl.tensor,
    expand_indices: tl.tensor,
    widths: tl.constexpr,
    filled: tl.constexpr,
    top_k: tl.constexpr,
    tile: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """Append a row's best tokens to the pool. `widths` are those of the two tensors before it."""
    row, rank = tl.program_id(0), lanes_for(top_k)
    if filled == 0:
        request, first, base, parent = row, 0, 0.0, 0
    else:
        request, own = row // top_k, row % top_k
        first = filled + own * top_k
        base = tl.load(scores + request * widths[0] + own).to(tl.float32)
        parent = load_int(expand_indices + request * widths[1] + own)
    await_inputs(dependent_launch)
    maxima = group_values(rows.maxima, rows, row, -float("inf"))
    top = tl.maximum(tl.max(maxima), -LARGEST)
    total = tl.sum(group_values(rows.sums, rows, row, 0.0) * tl.exp(maxima - top))
    keys = best_keys(rows, row, maxima, tl.full([], top_k, tl.int32), rank.shape[0], tile)
    logit = descending_bits((keys >> RANK_BITS).to(tl.int32)).to(tl.float32, bitcast=True)
    # No rounding may let a child outscore its parent.
    score = base + (logit - top - tl.maximum(tl.log(total), 0.0))
    entry = request * pool.width + first + rank
    tl.store(pool.pool_scores + entry, score, rank < top_k)
    tl.store(pool.pool_tokens + entry, target_id(keys, d2t), rank < top_k)
    tl.store(pool.pool_parents + entry, parent, rank < top_k)
