"""Drawing a token by weight: first its group, then its place in that group.

`weights_at(source, turn, token, exists)` gives the weights, which are never written.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.vocabulary import Logits, by_group

LEAST_NOISE = tl.constexpr(1.1754943508222875e-38)


class Lottery(NamedTuple):
    weights: tl.tensor  # [requests, groups]: the sum for each group, or with noise its best score
    draws: tl.tensor  # [requests, 2], or None
    noise: tl.tensor  # or None
    stride: tl.tensor  # of whichever there is


@triton.jit
def scores_of(
    lottery: Lottery, weights: tl.tensor, noise_row: tl.tensor, token: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    if lottery.noise is not None:
        cells = lottery.noise + noise_row.to(tl.int64) * lottery.stride + token
        noise = tl.load(cells, exists, 1.0).to(tl.float32)
        weights /= tl.where(noise > LEAST_NOISE, noise, LEAST_NOISE)
    return weights


@triton.jit
def enter_groups(
    lottery: Lottery, rows: Logits, request: tl.tensor, group: tl.tensor, scores: tl.tensor
) -> None:
    if lottery.noise is None:
        weights = tl.sum(scores, 1)
    else:
        weights = tl.max(scores, 1)
    tl.store(by_group(lottery.weights, rows, request) + group, weights, group < rows.groups)


@triton.jit
def winner_of(
    lottery: Lottery, request: tl.tensor, scores: tl.tensor, stage: tl.constexpr
) -> tl.tensor:
    """Whatever the sums round to, it has a weight, unless none has."""
    if lottery.noise is None:
        draw = tl.load(lottery.draws + request.to(tl.int64) * lottery.stride + stage)
        is_passed = (tl.cumsum(scores) - scores <= draw * tl.sum(scores)) & (scores > 0)
        place = tl.arange(0, scores.shape[0])
        backwards = tl.where(scores > 0, -place, -scores.shape[0])  # else the first with a weight
        return tl.abs(tl.max(tl.where(is_passed, place, backwards))) % scores.shape[0]
    else:
        return tl.argmax(scores, 0)


@triton.jit
def draw_token(
    lottery: Lottery,
    rows: Logits,
    weights_at: tl.constexpr,
    source: tl.tuple,
    turn: tl.tensor,
    request: tl.tensor,
    noise_row: tl.tensor,
    lanes: tl.constexpr,
) -> tl.tensor:
    """A negative `noise_row` says that the request has no row at all."""
    group = tl.arange(0, lanes)
    weights = tl.load(by_group(lottery.weights, rows, request) + group, group < rows.groups, 0.0)
    first = winner_of(lottery, request, weights, 0) * rows.group
    token = first + tl.arange(0, rows.group)
    exists = token < tl.where(noise_row >= 0, rows.size, 0)
    scores = scores_of(lottery, weights_at(source, turn, token, exists), noise_row, token, exists)
    return first + winner_of(lottery, request, scores, 1)
