"""From a row's survey to its summary and the masses of its groups. One program takes a row."""

import triton
import triton.language as tl

from moefuse.codegen.kernels.cut import Limits, find_cut, token_by_rank, weigh_kept
from moefuse.codegen.kernels.vocabulary import (
    LARGEST,
    Logits,
    Summary,
    by_group,
    logits_at,
    setting_of,
)


@triton.jit
def first_of(matches: tl.tensor, index: tl.tensor, rows: Logits) -> tl.tensor:
    if rows.high_ids_first:
        return tl.max(tl.where(matches, index, 0))
    else:
        return tl.min(tl.where(matches, index, rows.size))


@triton.jit
def settle_row(rows: Logits, limits: Limits, row: tl.tensor, lanes: tl.constexpr) -> None:
    group = tl.arange(0, lanes)
    exists, masses = group < rows.groups, by_group(rows.masses, rows, row) + group
    maxima = tl.load(by_group(rows.maxima, rows, row) + group, exists, -float("inf"))
    best = tl.max(maxima)
    top = tl.maximum(best, -LARGEST)
    if rows.temperature is None:
        is_greedy: tl.constexpr = rows.greedy
    else:
        is_greedy = setting_of(rows.temperature, rows, row).to(tl.float32) == 0

    if is_greedy:
        leader = first_of((maxima == best) & exists, group, rows)
        token = leader * rows.group + tl.arange(0, rows.group)
        logit = logits_at(rows, row, token, token < rows.size)
        cut, last = best, first_of((logit == best) & (token < rows.size), token, rows)
        total = tl.full([], 1, tl.float32)
        tl.store(masses, tl.where(group == leader, tl.exp(best - top), 0.0), exists)
    elif rows.is_cut:
        cut, last = find_cut(rows, limits, row, top)
        total = weigh_kept(rows, row, Summary(top, top, cut, last))
    else:
        mass = tl.load(by_group(rows.sums, rows, row) + group, exists, 0.0) * tl.exp(maxima - top)
        cut, last = tl.full([], -float("inf"), tl.float32), token_by_rank(rows, row * 0)
        total = tl.sum(mass)
        tl.store(masses, mass, exists)
    tl.store(rows.summaries + 4 * row, top)
    tl.store(rows.summaries + 4 * row + 1, tl.maximum(total, 1.0))  # a row may have no mass
    tl.store(rows.summaries + 4 * row + 2, cut)
    tl.store(rows.summaries + 4 * row + 3, last.to(tl.float32))
