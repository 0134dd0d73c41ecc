"""The inputs of a draft model, with one program for each request.

Results are dense across requests. So each program also pads an equal share of every result, where
that lies past the last request's part.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs
from moefuse.codegen.kernels.trees import (
    Trees,
    bit_in_word,
    clamped,
    lanes_for,
    load_batch,
    load_columns,
    load_int,
    rank_by_depth,
    sum_before,
)

PROMPT_BLOCK = tl.constexpr(512)


class DraftInputs(NamedTuple):
    new_sequence_lengths: tl.tensor
    new_context_lengths: tl.tensor
    generation_lengths: tl.tensor
    position_offsets: tl.tensor
    packed_mask: tl.tensor
    output_ids: tl.tensor
    position_ids: tl.tensor
    hidden_states_indices: tl.tensor
    last_token_indices: tl.tensor
    num_last_token_indices: tl.tensor
    level_starts: tl.tensor


@triton.jit
def pad_share(out: tl.tensor, share: tl.constexpr, used: tl.tensor, value: tl.constexpr) -> None:
    lane = lanes_for(share)
    index = tl.program_id(0) * share + lane
    tl.store(out + index, value, (lane < share) & (index >= used))


@triton.jit
def level_entries(trees: Trees) -> tuple[tl.tensor, ...]:
    """This program's indices into the level starts, and which of them exist."""
    index = lanes_for(trees.columns) * trees.batch + tl.program_id(0)
    return index, index <= (trees.columns - 1) * trees.batch


@triton.jit
def prepare_first_layer(
    out: DraftInputs,
    trees: Trees,
    sequence_lengths: tl.tensor,
    context_lengths: tl.tensor,
    input_ids: tl.tensor,
    chunked_context_next_tokens: tl.tensor,
    accepted_tokens: tl.tensor,
    accepted_lens: tl.tensor,
    accepted_path_ids: tl.tensor,
    prev_draft_lens: tl.tensor,
    input_length: tl.tensor,
    capacity: tl.tensor,
    non_leaves: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    request, depth = tl.program_id(0), lanes_for(trees.columns)
    await_inputs(dependent_launch, eager=True)
    # Only the path waits for another load.
    row = clamped(load_int(accepted_path_ids + request), 0, trees.nodes - 1)
    drafts, chunks = load_batch(prev_draft_lens, trees), load_batch(context_lengths, trees)
    accepted = clamped(load_batch(accepted_lens, trees), 1, trees.columns)
    own_drafts, own_chunk = load_int(prev_draft_lens + request), load_int(context_lengths + request)
    length = load_int(sequence_lengths + request)
    next_chunk = load_int(chunked_context_next_tokens + request)
    sampled = load_int(accepted_tokens + request * trees.columns)
    tokens = load_int(accepted_tokens + request * trees.columns + depth, depth < trees.columns, 0)
    path = trees.paths + (request * trees.nodes + row) * trees.columns
    node = clamped(load_int(path + depth, depth < trees.columns, 0), 0, trees.nodes - 1)

    consumed = tokens_consumed(drafts, chunks, trees.nodes).to(tl.int64)  # lengths may be anything
    wanted = tl.where(drafts > 0, accepted, consumed)
    source = sum_before(consumed, request)
    start = tl.minimum(sum_before(wanted, request), capacity).to(tl.int32)
    end = tl.minimum(sum_before(wanted, request + 1), capacity).to(tl.int32)
    used = tl.minimum(tl.sum(wanted), capacity).to(tl.int32)
    produced, past = end - start, length - tokens_consumed(own_drafts, own_chunk, trees.nodes)

    if own_drafts > 0:
        hidden = clamped(source + node, 0, input_length - 1)
        store_tokens(out, start + depth, tokens, past + depth, hidden, depth < produced)
    else:
        following = tl.where(next_chunk >= 0, next_chunk, sampled)
        done = 0
        while done < produced:
            place = done + tl.arange(0, PROMPT_BLOCK)
            inner, index = place < produced - 1, source + place
            prompt = load_int(input_ids + index + 1, inner & (index + 1 < input_length), 0)
            prompt = tl.where(inner, prompt, following)
            index = clamped(index, 0, input_length - 1)
            store_tokens(out, start + place, prompt, past + place, index, place < produced)
            done += PROMPT_BLOCK
    unused = used + request * PROMPT_BLOCK
    while unused < capacity:
        slot = unused + tl.arange(0, PROMPT_BLOCK)
        store_tokens(out, slot, 0, 0, 0, slot < capacity)
        unused += trees.batch * PROMPT_BLOCK

    tl.store(out.new_sequence_lengths + request, past + produced)
    tl.store(out.new_context_lengths + request, produced)
    tl.store(out.generation_lengths + request, 0)
    tl.store(out.last_token_indices + request, tl.maximum(end, 1))
    tl.store(out.num_last_token_indices, trees.batch, request == 0)
    entry, exists = level_entries(trees)
    tl.store(out.level_starts + entry, tl.where(entry <= trees.batch, entry, 0), exists)
    pad_share(out.last_token_indices, non_leaves, trees.batch, 1)
    pad_share(out.position_offsets, trees.nodes, 0, 0)
    pad_share(out.packed_mask, trees.nodes * ((trees.nodes + 31) // 32), 0, 0)


@triton.jit
def tokens_consumed(drafts: tl.tensor, chunk: tl.tensor, nodes: tl.constexpr) -> tl.tensor:
    return tl.where(drafts > 0, tl.minimum(drafts, nodes - 1) + 1, tl.maximum(chunk, 0))


@triton.jit
def store_tokens(
    out: DraftInputs,
    slot: tl.tensor,
    token: tl.tensor,
    position: tl.tensor,
    hidden: tl.tensor,
    mask: tl.tensor,
) -> None:
    tl.store(out.output_ids + slot, token, mask)
    tl.store(out.position_ids + slot, position, mask)
    tl.store(out.hidden_states_indices + slot, hidden, mask)


@triton.jit
def select_nodes(
    trees: Trees, layer: tl.constexpr, non_leaves: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Depths 1 to `layer` of the paths, which entries the draft model reads, and at what places.

    Then how many nodes it reads, and how many of those are the frontier, which comes last.
    """
    node = load_columns(trees, tl.program_id(0), 1, layer)
    goes_on = load_columns(trees, tl.program_id(0), layer + 1, 1) != -1
    chosen, rank, sizes = rank_by_depth(node, goes_on & (node > 0), trees.nodes)
    sizes = tl.minimum(sizes, non_leaves)
    firsts = tl.cumsum(sizes, 1) - sizes
    sizes = clamped(trees.nodes - firsts, 0, sizes)  # a malformed tree may repeat its nodes
    frontier = tl.sum(tl.where(lanes_for(layer)[None, :] == layer - 1, sizes, 0))
    return node, chosen & (rank < sizes), firsts + rank, tl.sum(sizes), frontier


@triton.jit
def count_selections(
    trees: Trees,
    selection_sizes: tl.tensor,
    frontier_sizes: tl.tensor,
    layer: tl.constexpr,
    non_leaves: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    await_inputs(dependent_launch)
    _, _, _, size, frontier = select_nodes(trees, layer, non_leaves)
    tl.store(selection_sizes + tl.program_id(0), size)
    tl.store(frontier_sizes + tl.program_id(0), frontier)


@triton.jit
def prepare_later_layer(
    out: DraftInputs,
    trees: Trees,
    sequence_lengths: tl.tensor,
    context_lengths: tl.tensor,
    next_draft_tokens: tl.tensor,
    hidden_size_batch_level_starts: tl.tensor,
    selection_sizes: tl.tensor,
    frontier_sizes: tl.tensor,
    entries: tl.tensor,
    layer: tl.constexpr,
    non_leaves: tl.constexpr,
    dynamic: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """It works out its own tree while `count_selections` runs. One request needs no such count."""
    request, level = tl.program_id(0), lanes_for(layer)[None, :]
    if trees.batch_lanes == 1:
        await_inputs(dependent_launch, eager=True)
    length, context = load_int(sequence_lengths + request), load_int(context_lengths + request)
    starts, newest = hidden_size_batch_level_starts, layer * trees.batch
    entry, exists = level_entries(trees)
    new_starts = load_int(starts + tl.minimum(tl.minimum(entry, newest), entries - 1))
    new_starts += tl.maximum(entry - newest, 0) * non_leaves
    hidden = load_int(starts + tl.minimum(level * trees.batch + request, entries - 1))
    parent = load_columns(trees, request, 0, layer)
    node, chosen, place, size, frontier = select_nodes(trees, layer, non_leaves)
    token = load_int(next_draft_tokens + request * (trees.nodes - 1) + node - 1, chosen, 0)
    _, parent_rank, _ = rank_by_depth(parent, parent >= 0 if dynamic else node != -1, trees.nodes)
    hidden += tl.minimum(parent_rank, non_leaves - 1)

    if trees.batch_lanes == 1:
        start, used, last_start, last_used = 0, size, 0, frontier
    else:
        await_inputs(dependent_launch)
        sizes, frontiers = load_batch(selection_sizes, trees), load_batch(frontier_sizes, trees)
        start, used = sum_before(sizes, request), tl.sum(sizes)
        last_start, last_used = sum_before(frontiers, request), tl.sum(frontiers)

    slot, words = start + place, (trees.nodes + 31) // 32
    tl.store(out.output_ids + slot, token, chosen)
    tl.store(out.hidden_states_indices + slot, hidden, chosen)
    tl.store(out.position_offsets + request * trees.nodes + place, level, chosen)
    for word in tl.static_range((trees.nodes + 31) // 32):
        ancestors = tl.cumsum(tl.where(chosen, bit_in_word(place, word), 0), 1)
        tl.store(out.packed_mask + slot * words + word, ancestors, chosen)
    last = last_start + place - (size - frontier)
    tl.store(out.last_token_indices + last, slot + 1, chosen & (level == layer - 1))

    tl.store(out.new_sequence_lengths + request, length + size)
    tl.store(out.new_context_lengths + request, context)
    tl.store(out.generation_lengths + request, size)
    tl.store(out.position_ids + request, length)
    tl.store(out.num_last_token_indices, last_used, request == 0)
    new_starts = tl.where(entry <= newest + trees.batch, new_starts, 0)
    tl.store(out.level_starts + entry, new_starts, exists)
    pad_share(out.output_ids, layer * non_leaves, used, 0)
    pad_share(out.hidden_states_indices, layer * non_leaves, used, 0)
    pad_share(out.last_token_indices, non_leaves, last_used, 1)
    pad_share(out.position_offsets, trees.nodes, request * trees.nodes + size, 0)
    pad_share(out.packed_mask, trees.nodes * ((trees.nodes + 31) // 32), used * words, 0)
