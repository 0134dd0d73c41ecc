"""The last launch of a verification: the next token, and what each request emits."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs
from moefuse.codegen.kernels.lottery import Lottery, draw_token
from moefuse.codegen.kernels.verification import (
    Chains,
    Judgement,
    judge,
    residual_at,
    target_row_of,
    turn_of,
)
from moefuse.codegen.kernels.vocabulary import summary_of


class Verdicts(NamedTuple):
    """The results, each of which may be None."""

    verdicts: tl.tensor
    accepted: tl.tensor
    best: tl.tensor
    next_token: tl.tensor
    output_token_ids: tl.tensor
    output_lens: tl.tensor


class StopTokens(NamedTuple):
    ids: tl.tensor  # or None
    count: tl.constexpr
    lanes: tl.constexpr


@triton.jit
def emit_packed(
    chains: Chains, out: tl.tensor, request: tl.tensor, judged: Judgement, drawn: tl.tensor
) -> None:
    place = tl.arange(0, chains.lanes)
    following = tl.where(judged.accepted < judged.count, drawn, tl.load(chains.bonus + request))
    following = tl.where((judged.ids < 0) & (place < judged.count), -1, following)
    tokens = tl.where(place < judged.accepted, judged.ids, following)
    slots = out + judged.first + request + place
    tl.store(slots, tl.where(place <= judged.accepted, tokens, -1), place <= judged.count)
    done = tl.full([], chains.lanes, tl.int32)
    while done <= judged.count:  # drafts past the stated most are never accepted
        tl.store(slots + done, -1, place + done <= judged.count)
        done += chains.lanes


@triton.jit
def emit_padded(
    chains: Chains,
    results: Verdicts,
    stops: StopTokens,
    request: tl.tensor,
    judged: Judgement,
    following: tl.tensor,
) -> None:
    place, last = tl.arange(0, chains.lanes), judged.accepted
    tokens = tl.where(place < last, judged.ids, following)
    if stops.ids is not None:
        index = tl.arange(0, stops.lanes)
        stop = tl.load(stops.ids + index, index < stops.count, -1)
        is_stop = tl.max((tokens[:, None] == stop[None, :]).to(tl.int32), 1) > 0
        last = tl.min(tl.where(is_stop, tl.minimum(place, last), last))
    if results.next_token is not None:
        tl.store(results.next_token + request, following)
    if results.output_token_ids is not None:
        cells = results.output_token_ids + request * (chains.drafts + 1) + place
        tl.store(cells, tl.where(place <= last, tokens, -1), place <= chains.drafts)
    if results.output_lens is not None:
        tl.store(results.output_lens + request, last + 1)


@triton.jit
def conclude(
    chains: Chains,
    lottery: Lottery,
    results: Verdicts,
    stops: StopTokens,
    lanes: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """After a launch that weighs, all that the judging reads is two kernels old."""
    request, place = tl.program_id(0), tl.arange(0, chains.lanes)
    await_inputs(dependent_launch and lottery.weights is None)
    judged = judge(chains, request)
    turn = turn_of(chains, request, judged)
    await_inputs(dependent_launch and lottery.weights is not None)

    if results.verdicts is not None:
        cells = results.verdicts + judged.first + place
        tl.store(cells, judged.verdicts, place < chains.drafts)
    if results.accepted is not None:
        tl.store(results.accepted + request, judged.accepted)
    if results.best is not None:
        row = target_row_of(chains, request, judged.first, place)
        tl.store(results.best + row, summary_of(chains.target, row).last)
    if lottery.weights is not None:
        following = draw_token(
            lottery, chains.target, residual_at, chains, turn, request, turn.noise_row, lanes
        )
        if chains.counts is None:
            emit_padded(chains, results, stops, request, judged, following)
        else:
            emit_packed(chains, results.output_token_ids, request, judged, following)
    elif chains.target.greedy:
        following = summary_of(chains.target, turn.target_row).last
        emit_padded(chains, results, stops, request, judged, following)
