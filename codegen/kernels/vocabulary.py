"""Rows over a vocabulary: their logits, and their probabilities once a summary is known."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import narrow

LARGEST = tl.constexpr(3.4028234663852886e38)


class Logits(NamedTuple):
    """A setting is None, a number, or points to one for each request."""

    data: tl.tensor
    request_stride: tl.tensor
    row_stride: tl.tensor
    temperature: tl.tensor
    maxima: tl.tensor  # [rows, groups]
    sums: tl.tensor  # [rows, groups] of exp(logit - the group's maximum)
    masses: tl.tensor  # [rows, groups] of exp(logit - the row's maximum), less the tokens cut
    summaries: tl.tensor  # None if the data are probabilities already
    per_request: tl.constexpr
    size: tl.constexpr
    group: tl.constexpr
    groups: tl.constexpr
    rounding: tl.constexpr
    greedy: tl.constexpr
    is_cut: tl.constexpr
    high_ids_first: tl.constexpr


class Summary(NamedTuple):
    top: tl.tensor
    total: tl.tensor  # of the masses
    cut: tl.tensor  # the logit of the last token that is kept
    last: tl.tensor  # that token; beyond all ids if its ties stay, or if the row is empty


@triton.jit
def setting_of(setting: tl.tensor, rows: Logits, row: tl.tensor) -> tl.tensor:
    if setting.dtype.is_ptr():
        return tl.load(setting + row // rows.per_request)
    else:
        return setting


@triton.jit
def entries_at(rows: Logits, row: tl.tensor, token: tl.tensor, exists: tl.tensor) -> tl.tensor:
    wide = row.to(tl.int64)
    start = wide // rows.per_request * rows.request_stride
    if rows.per_request > 1:
        start += wide % rows.per_request * rows.row_stride
    return tl.load(rows.data + start + token, exists, float("nan")).to(tl.float32)


@triton.jit
def logits_at(rows: Logits, row: tl.tensor, token: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Over the temperature. NaN and what does not exist give minus infinity."""
    logit = entries_at(rows, row, token, exists)
    if rows.temperature is not None:
        temperature = setting_of(rows.temperature, rows, row).to(tl.float32)
        logit *= tl.div_rn(1.0, tl.where(temperature == 0, 1.0, temperature))
    if rows.rounding is not None:
        logit = narrow(logit, rows.rounding).to(tl.float32)
    return tl.where(logit == logit, tl.minimum(logit, LARGEST), -float("inf"))


@triton.jit
def tile_of_row(rows: Logits, program: tl.tensor, tile: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Programs take `tile` groups each, row by row. Gives the row, its groups and their tokens."""
    tiles: tl.constexpr = (rows.groups + tile - 1) // tile
    group = program % tiles * tile + tl.arange(0, tile)
    return program // tiles, group, group[:, None] * rows.group + tl.arange(0, rows.group)[None, :]


@triton.jit
def by_group(buffer: tl.tensor, rows: Logits, row: tl.tensor) -> tl.tensor:
    return buffer + row.to(tl.int64) * rows.groups


@triton.jit
def summary_of(rows: Logits, row: tl.tensor) -> Summary:
    fields = rows.summaries + 4 * row
    last = tl.load(fields + 3).to(tl.int32)
    return Summary(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), last)


@triton.jit
def apply_cut(rows: Logits, summary: Summary, logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    if rows.is_cut or rows.greedy or rows.temperature is not None:
        if rows.high_ids_first:
            is_ahead = token >= summary.last
        else:
            is_ahead = token <= summary.last
        is_kept = (logit > summary.cut) | ((logit == summary.cut) & is_ahead)
        logit = tl.where(is_kept, logit, -float("inf"))
    return logit


@triton.jit
def tokens_to_read(rows: Logits, row: tl.tensor, group: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Of a tile. Most groups lie wholly past a cut."""
    exists = token < rows.size
    if rows.is_cut:
        maxima = tl.load(by_group(rows.maxima, rows, row) + group, group < rows.groups, 0.0)
        exists &= (maxima >= summary_of(rows, row).cut)[:, None]
    return exists


@triton.jit
def probabilities_at(
    rows: Logits, row: tl.tensor, token: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    if rows.summaries is None:
        given = entries_at(rows, row, token, exists)
        return tl.where(given > 0, tl.minimum(given, LARGEST), 0.0)
    else:
        summary = summary_of(rows, row)
        logit = apply_cut(rows, summary, logits_at(rows, row, token, exists), token)
        return tl.exp(logit - summary.top) * (1 / summary.total)
