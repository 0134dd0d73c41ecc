"""Where top-k and top-p cut a row, by a search on keys that ascend from the best token.

The interpreter runs this. A GPU runs `cut.cuh`, because Triton has no histogram of weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import INTERPRETED
from moefuse.codegen.kernels.vocabulary import (
    Logits,
    Summary,
    apply_cut,
    by_group,
    logits_at,
    setting_of,
    tile_of_row,
)

RANK_BITS = tl.constexpr(22)  # the low end of a key, which orders equal logits
ALL_TIES = tl.constexpr(2**22 - 1)
KEY_BITS = tl.constexpr(54)
DIGIT_BITS = tl.constexpr(6 if INTERPRETED else 2)  # the interpreter pays for steps, not for size
DIGITS = tl.constexpr(2**DIGIT_BITS.value)


class Limits(NamedTuple):
    floor: tl.tensor  # the least logit of each row, or None
    top_k: tl.tensor
    top_p: tl.tensor
    exact_k: tl.constexpr
    inclusive_p: tl.constexpr
    min_tokens: tl.constexpr


@triton.jit
def token_by_rank(rows: Logits, rank: tl.tensor) -> tl.tensor:
    """Among equal logits. It is its own inverse."""
    if rows.high_ids_first:
        return rows.size - 1 - rank
    else:
        return rank


@triton.jit
def descending_bits(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an unsigned number that falls as the float rises."""
    return tl.where(bits < 0, bits, bits ^ 0x7FFFFFFF)


@triton.jit
def key_of(logit: tl.tensor, rank: tl.tensor) -> tl.tensor:
    bits = tl.where(logit == 0, 0, logit.to(tl.int32, bitcast=True))
    return (descending_bits(bits).to(tl.int64) & 0xFFFFFFFF) << RANK_BITS | rank


@triton.jit
def weight_up_to(rows: Logits, row: tl.tensor, top: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """For each key, the mass of the tokens up to it. With no `top`, how many those are."""
    weight = tl.zeros(keys.shape, tl.float64)
    for start in range(0, rows.size, 8 * rows.group):
        token = start + tl.arange(0, 8 * rows.group)
        logit = logits_at(rows, row, token, token < rows.size)
        if top is None:
            own = (logit > -float("inf")).to(tl.float32)
        else:
            own = tl.exp(logit - top)
        is_within = key_of(logit, token_by_rank(rows, token))[None, :] <= keys[:, None]
        weight += tl.sum(tl.where(is_within, own[None, :], 0.0), 1)
    return weight


@triton.jit
def key_that_reaches(
    rows: Logits, row: tl.tensor, top: tl.tensor, goal: tl.tensor, passes: tl.constexpr
) -> tl.tensor:
    """The first at which the running weight reaches the goal, or `passes` it."""
    key, digit = tl.full([], 0, tl.int64), tl.arange(0, DIGITS).to(tl.int64)
    for done in range(DIGIT_BITS, KEY_BITS + 1, DIGIT_BITS):
        shift = KEY_BITS - done
        weight = weight_up_to(rows, row, top, key + ((digit + 1) << shift) - 1)
        if passes:
            is_short = weight <= goal
        else:
            is_short = (weight < goal) | (weight == 0)
        key += tl.minimum(tl.sum(is_short.to(tl.int64)), DIGITS - 1) << shift
    return key


@triton.jit
def find_cut(
    rows: Logits, limits: Limits, row: tl.tensor, top: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The logit and the id of the last token that stays."""
    floor = tl.full([], -float("inf"), tl.float32)
    if limits.floor is not None:
        given = tl.load(limits.floor + row)
        floor = tl.where(given == given, tl.minimum(given, top), floor)
    key = key_of(floor, ALL_TIES)
    if limits.top_k is not None:
        k = setting_of(limits.top_k, rows, row)
        if (k > 0) & (k < rows.size):
            kth = key_that_reaches(rows, row, None, k, False)
            key = tl.minimum(key, kth if limits.exact_k else kth | ALL_TIES)
    if limits.top_p is not None:
        p = setting_of(limits.top_p, rows, row).to(tl.float32)
        if p < 1:
            goal = p * tl.max(weight_up_to(rows, row, top, tl.full([2], key, tl.int64)))
            nucleus = key_that_reaches(rows, row, top, tl.maximum(goal, 0.0), limits.inclusive_p)
            if limits.min_tokens > 1:
                least = key_that_reaches(rows, row, None, limits.min_tokens, False)
                nucleus = tl.maximum(nucleus, least)
            key = tl.minimum(key, nucleus)
    cut = descending_bits((key >> RANK_BITS).to(tl.int32)).to(tl.float32, bitcast=True)
    return cut, token_by_rank(rows, (key & ALL_TIES).to(tl.int32))


@triton.jit
def weigh_kept(rows: Logits, row: tl.tensor, summary: Summary) -> tl.tensor:
    """Write the masses of the groups, and give their total."""
    total = tl.full([], 0, tl.float32)
    for tile in range((rows.groups + 7) // 8):
        _, group, token = tile_of_row(rows, tl.cast(tile, tl.int32), 8)
        logit = apply_cut(rows, summary, logits_at(rows, row, token, token < rows.size), token)
        masses = tl.sum(tl.exp(logit - summary.top), 1)
        tl.store(by_group(rows.masses, rows, row) + group, masses, group < rows.groups)
        total += tl.sum(masses)
    return total
