"""Verifying chains of drafts. Each program judges its request's chain for itself."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.lottery import Lottery, enter_groups, scores_of
from moefuse.codegen.kernels.vocabulary import (
    Logits,
    probabilities_at,
    tile_of_row,
    tokens_to_read,
)


class Chains(NamedTuple):
    target: Logits
    draft: Logits
    ids: tl.tensor
    ids_stride: tl.tensor
    uniform: tl.tensor
    uniform_stride: tl.tensor
    counts: tl.tensor  # None unless the chains are packed, as are the next three
    ends: tl.tensor
    total: tl.tensor
    bonus: tl.tensor
    drafts: tl.constexpr  # the most of one request
    lanes: tl.constexpr  # a power of two above that
    has_draft: tl.constexpr
    inclusive: tl.constexpr
    doubts_draft: tl.constexpr
    least_share: tl.constexpr


class Turn(NamedTuple):
    """The place after a request's last accepted draft."""

    target_row: tl.tensor
    draft_row: tl.tensor
    refused: tl.tensor  # the draft there, or -1
    noise_row: tl.tensor  # -1 after the last draft of a packed chain, where there is no row


class Judgement(NamedTuple):
    first: tl.tensor  # of its drafts, among all
    count: tl.tensor
    ids: tl.tensor
    verdicts: tl.tensor
    accepted: tl.tensor


@triton.jit
def target_row_of(
    chains: Chains, request: tl.tensor, first: tl.tensor, place: tl.tensor
) -> tl.tensor:
    if chains.counts is None:
        rows: tl.constexpr = chains.target.per_request
        return request * rows + tl.minimum(place, rows - 1)
    else:
        return first + place


@triton.jit
def judge(chains: Chains, request: tl.tensor) -> Judgement:
    place = tl.arange(0, chains.lanes)
    if chains.counts is None:
        first, count = request * chains.drafts, tl.full([], chains.drafts, tl.int32)
        start = request.to(tl.int64)
    else:
        end = tl.minimum(tl.maximum(tl.load(chains.ends + request), 0), chains.total).to(tl.int32)
        count = tl.minimum(tl.maximum(tl.load(chains.counts + request), 0), end).to(tl.int32)
        first = end - count
        start = first
    ids = tl.load(chains.ids + start * chains.ids_stride + place, place < count, -1)
    exists = (ids >= 0) & (ids < chains.target.size) & (place < chains.drafts)
    p = probabilities_at(chains.target, target_row_of(chains, request, first, place), ids, exists)
    if chains.target.greedy:
        verdicts = p > 0
    else:
        if chains.has_draft:
            row = first + tl.minimum(place, chains.drafts - 1)
            q = probabilities_at(chains.draft, row, ids, exists)
            p = tl.div_rn(p, q)
            if chains.doubts_draft:
                exists &= q > 0
        cells = chains.uniform + start * chains.uniform_stride + place
        u = tl.load(cells, place < count, 1.0).to(tl.float32)
        verdicts = exists & (u <= p if chains.inclusive else u < p)
    return Judgement(first, count, ids, verdicts, tl.min(tl.where(verdicts, chains.lanes, place)))


@triton.jit
def turn_of(chains: Chains, request: tl.tensor, judged: Judgement) -> Turn:
    place = tl.arange(0, chains.lanes)
    is_draft = (place == judged.accepted) & (place < chains.drafts)
    refused = tl.max(tl.where(is_draft & (judged.ids < chains.target.size), judged.ids, -1))
    row = target_row_of(chains, request, judged.first, judged.accepted)
    draft_row = judged.first + tl.minimum(judged.accepted, chains.drafts - 1)
    if chains.counts is None:
        noise_row = request
    else:
        noise_row = tl.where(judged.accepted < judged.count, row, -1)
    return Turn(row, draft_row, refused.to(tl.int32), noise_row)


@triton.jit
def residual_at(chains: Chains, turn: Turn, token: tl.tensor, exists: tl.tensor) -> tl.tensor:
    p = probabilities_at(chains.target, turn.target_row, token, exists)
    if chains.has_draft:
        exists &= tl.full(token.shape, turn.refused, tl.int32) >= 0
        q = probabilities_at(chains.draft, turn.draft_row, token, exists)
    else:
        q = (token == turn.refused).to(tl.float32)
    return tl.maximum(p - q, p * chains.least_share)


@triton.jit
def weigh_residuals(chains: Chains, lottery: Lottery, tile: tl.constexpr) -> None:
    request, group, token = tile_of_row(chains.target, tl.program_id(0), tile)
    turn = turn_of(chains, request, judge(chains, request))
    exists = tokens_to_read(chains.target, turn.target_row, group, token)
    exists &= tl.full(token.shape, turn.noise_row, tl.int32) >= 0
    weights = residual_at(chains, turn, token, exists)
    scores = scores_of(lottery, weights, turn.noise_row, token, exists)
    enter_groups(lottery, chains.target, request, group, scores)
