"""Accepting a path of each draft tree. The summary of a row of logits holds its target token."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs
from moefuse.codegen.kernels.eagle_tokens import group_values
from moefuse.codegen.kernels.trees import (
    Trees,
    clamped,
    lanes_for,
    load_batch,
    load_columns,
    load_int,
    store_paths,
    sum_before,
)
from moefuse.codegen.kernels.vocabulary import LARGEST, Logits, summary_of

LAST_BELOW_ONE = tl.constexpr(1 - 2**-24)


class Typical(NamedTuple):
    """The settings of typical acceptance: by request and node as they are given, or by row."""

    temperature: tl.tensor
    posterior_alpha: tl.tensor
    posterior_threshold: tl.tensor
    rand_data: tl.tensor


@triton.jit
def rows_of_request(trees: Trees, draft_lens: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first row of this program's request, its number of drafts, and the rows of all."""
    request = tl.program_id(0)
    drafts = clamped(load_batch(draft_lens, trees), 0, trees.nodes - 1)
    own = clamped(load_int(draft_lens + request), 0, trees.nodes - 1)
    return sum_before(drafts, request) + request, own, tl.sum(drafts) + trees.batch


@triton.jit
def store_settings(
    by_row: Typical,
    row: tl.tensor,
    mask: tl.tensor,
    temperature: tl.tensor,
    alpha: tl.tensor,
    threshold: tl.tensor,
    draw: tl.tensor,
) -> None:
    tl.store(by_row.temperature + row, temperature, mask)
    tl.store(by_row.posterior_alpha + row, alpha, mask)
    tl.store(by_row.posterior_threshold + row, threshold, mask)
    tl.store(by_row.rand_data + row, draw, mask)


@triton.jit
def spread_settings(
    trees: Trees,
    given: Typical,
    by_row: Typical,
    draft_lens: tl.tensor,
    row_count: tl.tensor,
    least_temperature: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """Rows of no request become greedy, which is quickest."""
    request, node = tl.program_id(0), lanes_for(trees.nodes)
    await_inputs(dependent_launch)
    temperature = tl.load(given.temperature + request).to(tl.float32)
    alpha = tl.load(given.posterior_alpha + request).to(tl.float32)
    threshold = tl.load(given.posterior_threshold + request).to(tl.float32)
    draws = given.rand_data + request * trees.nodes
    draw = tl.load(draws + node, node < trees.nodes, 0.0).to(tl.float32)
    first, drafts, used = rows_of_request(trees, draft_lens)

    temperature = tl.where(temperature >= least_temperature, temperature, 0.0)
    draw = tl.where(draw > 0, tl.minimum(draw, LAST_BELOW_ONE), 0.0)
    exists = (node <= drafts) & (first + node < row_count)
    store_settings(by_row, first + node, exists, temperature, alpha, threshold, draw)
    unused = used + request * node.shape[0]
    while unused < row_count:
        store_settings(by_row, unused + node, unused + node < row_count, 0.0, 0.0, 0.0, 0.0)
        unused += trees.batch * node.shape[0]


@triton.jit
def find_floor(
    rows: Logits,
    by_row: Typical,
    moments: tl.tensor,
    floors: tl.tensor,
    dependent_launch: tl.constexpr,
) -> None:
    """The logit whose probability is min(threshold, alpha * exp(-entropy))."""
    row = tl.program_id(0)
    await_inputs(dependent_launch)
    alpha = tl.load(by_row.posterior_alpha + row)
    threshold = tl.load(by_row.posterior_threshold + row)
    maxima = group_values(rows.maxima, rows, row, -float("inf"))
    sums, moment = group_values(rows.sums, rows, row, 0.0), group_values(moments, rows, row, 0.0)
    top = tl.maximum(tl.max(maxima), -LARGEST)
    weight = tl.exp(maxima - top)
    total = tl.maximum(tl.sum(sums * weight), 1.0)
    # The entropy is log(total) - mean, where that is the mean of the logits less the top one.
    mean = tl.sum(tl.where(weight > 0, (moment + (maxima - top) * sums) * weight, 0.0)) / total
    tl.store(floors + row, top + tl.log(tl.minimum(threshold * total, alpha * tl.exp(mean))))


@triton.jit
def target_token(rows: Logits, row: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """A row with no mass may have no last token."""
    token = summary_of(rows, tl.minimum(row, row_count - 1)).last
    return tl.where((token >= 0) & (token < rows.size), token, 0)


@triton.jit
def accept_path(
    trees: Trees,
    rows: Logits,
    draft_tokens: tl.tensor,
    draft_lens: tl.tensor,
    accepted_tokens: tl.tensor,
    accepted_lens: tl.tensor,
    accepted_path_ids: tl.tensor,
    next_draft_paths: tl.tensor,
    row_count: tl.tensor,
    dynamic: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    request, path, depth = tl.program_id(0), lanes_for(trees.nodes), lanes_for(trees.columns)
    given = load_columns(trees, request, 0, trees.columns)
    child = load_columns(trees, request, 1, trees.columns)
    first, drafts, _ = rows_of_request(trees, draft_lens)
    has_child = (child > 0) & (child <= drafts)
    draft = load_int(draft_tokens + request * (trees.nodes - 1) + child - 1, has_child, 0)
    node = tl.where(depth[None, :] > 0, clamped(given, 0, drafts), 0)
    is_unused = (depth[None, :] == 0) & (given == -1)

    await_inputs(dependent_launch)
    target = target_token(rows, first + node, row_count)
    stops = tl.where(has_child & (draft == target), trees.columns, depth[None, :] + 1)
    reach = tl.min(tl.where(is_unused, 0, stops), 1)
    winner = tl.max(reach * path.shape[0] + (path.shape[0] - 1 - path))
    best, length = ~winner & (path.shape[0] - 1), winner // path.shape[0]
    length = tl.maximum(length, 1)

    tokens = tl.max(tl.where((path == best)[:, None] & (depth < length)[None, :], target, -1), 0)
    tl.store(accepted_tokens + request * trees.columns + depth, tokens, depth < trees.columns)
    tl.store(accepted_lens + request, length)
    tl.store(accepted_path_ids + request, best)
    store_paths(next_draft_paths, trees, -1 if dynamic else given)
