"""The last launches of sampling."""

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import narrow
from moefuse.codegen.kernels.lottery import Lottery, draw_token, enter_groups, scores_of
from moefuse.codegen.kernels.vocabulary import (
    Logits,
    apply_cut,
    logits_at,
    probabilities_at,
    summary_of,
    tile_of_row,
    tokens_to_read,
)


@triton.jit
def write_rows(
    rows: Logits, filtered: tl.tensor, probabilities: tl.tensor, tile: tl.constexpr
) -> None:
    row, group, token = tile_of_row(rows, tl.program_id(0), tile)
    exists, cell = tokens_to_read(rows, row, group, token), row.to(tl.int64) * rows.size + token
    if filtered is not None:
        logit = apply_cut(rows, summary_of(rows, row), logits_at(rows, row, token, exists), token)
        tl.store(filtered + cell, narrow(logit, filtered.dtype.element_ty), token < rows.size)
    if probabilities is not None:
        share = narrow(probabilities_at(rows, row, token, exists), probabilities.dtype.element_ty)
        tl.store(probabilities + cell, share, token < rows.size)


@triton.jit
def weigh_rows(rows: Logits, lottery: Lottery, tile: tl.constexpr) -> None:
    row, group, token = tile_of_row(rows, tl.program_id(0), tile)
    exists = tokens_to_read(rows, row, group, token)
    scores = scores_of(lottery, probabilities_at(rows, row, token, exists), row, token, exists)
    enter_groups(lottery, rows, row, group, scores)


@triton.jit
def pick_token(rows: Logits, lottery: Lottery, ids: tl.tensor, lanes: tl.constexpr) -> None:
    row = tl.program_id(0)
    if rows.greedy:
        token = summary_of(rows, row).last
    else:
        token = draw_token(lottery, rows, probabilities_at, rows, row, row, row, lanes)
    tl.store(ids + row, token)
