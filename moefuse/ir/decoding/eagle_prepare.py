"""The inputs of an EAGLE draft model: at its first layer, and at the later ones."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.ir.decoding.step import Arguments, Input, Shapes, Sizes, Step, at_least
from moefuse.ir.decoding.trees import (
    DRAFT_TOKENS,
    PATHS,
    PER_REQUEST,
    check_trees,
    rank_by_depth,
    scattered,
    sums_before,
)

WORD_BITS = 32


def _results(size: Sizes, non_leaves: int, tokens: Any, positions: Any) -> Shapes:
    """Those with the name of an input begin with `new_`."""
    batch, nodes = size["B"], size["D"]
    shapes = {
        "new_sequence_lengths": (batch,),
        "new_context_lengths": (batch,),
        "generation_lengths": (batch,),
        "position_offsets": (batch, nodes),
        "packed_mask": (batch, nodes, (nodes + WORD_BITS - 1) // WORD_BITS),
        "output_ids": (tokens,),
        "position_ids": (positions,),
        "hidden_states_indices": (tokens,),
        "last_token_indices": (batch * non_leaves,),
        "num_last_token_indices": (1,),
        "level_starts": (batch * (size["P"] - 1) + 1,),
    }
    return {name: (torch.int32, shape) for name, shape in shapes.items()}


def _padded(made: dict[str, Tensor], results: Shapes) -> dict[str, Tensor]:
    """Each result is what was made of it, if anything, and then padding."""

    def whole(name: str, shape: tuple[int, ...]) -> Tensor:
        start = made.get(name, made["output_ids"][:0]).flatten()
        rest = int(name == "last_token_indices")
        return functional.pad(start, (0, math.prod(shape) - len(start)), value=rest).view(shape)

    return {name: whole(name, shape) for name, (_, shape) in results.items()}


@dataclass(frozen=True, kw_only=True)
class FirstDraftInputs(Step):
    """The draft model reads each prompt chunk, shifted by one, and each accepted path."""

    kind = "sampling"
    varying = ("B", "N", "Ng", "G")

    num_layers: int
    non_leaves: int  # the most at one depth

    @property
    def inputs(self) -> dict[str, Input]:
        return {
            "sequence_lengths": PER_REQUEST,
            "context_lengths": PER_REQUEST,
            "input_ids": Input(("N",)),
            "chunked_context_next_tokens": PER_REQUEST,
            "accepted_tokens": Input(("B", "P")),
            "accepted_lens": PER_REQUEST,
            "accepted_path_ids": PER_REQUEST,
            "prev_draft_lens": PER_REQUEST,
            "prev_draft_paths": PATHS,
            "input_gen_tokens": Input(("Ng",)),
            "input_spec_decoding_generation_lengths": Input(("G",)),
        }

    def capacity(self, size: Sizes) -> Any:
        return at_least(1, size["N"] - size["Ng"] + size["G"] * (self.num_layers + 1))

    def results(self, size: Sizes) -> Shapes:
        return _results(size, self.non_leaves, self.capacity(size), self.capacity(size))

    def check(self, size: Sizes) -> None:
        check_trees(size)
        if size["Ng"] > size["N"]:
            raise ValueError(
                f"input_gen_tokens must be part of the {size['N']} input_ids, got {size['Ng']}"
            )

    def define(self, given: Arguments, size: Sizes) -> dict[str, Tensor]:
        batch, capacity, drafts = size["B"], self.capacity(size), given["prev_draft_lens"].long()
        is_context, chunk = drafts <= 0, given["context_lengths"].long().clamp(min=0)
        consumed = chunk.where(is_context, drafts.clamp(max=size["D"] - 1) + 1)
        wanted = chunk.where(is_context, given["accepted_lens"].clamp(1, size["P"]))
        end = wanted.cumsum(0).clamp(max=capacity)
        produced = end.diff(prepend=end.new_zeros(1))
        past = given["sequence_lengths"] - consumed

        request = torch.repeat_interleave(produced)
        place = torch.arange(len(request), device=end.device) - (end - produced)[request]
        depth, row = place.clamp(max=size["P"] - 1), given["accepted_path_ids"][request]
        node = given["prev_draft_paths"][request, row.clamp(0, size["D"] - 1), depth]
        node = place.where(is_context[request], node.clamp(0, size["D"] - 1))
        source = sums_before(consumed)[request] + node

        accepted, next_chunk = given["accepted_tokens"], given["chunked_context_next_tokens"]
        prompt = functional.pad(given["input_ids"], (0, 1))[(source + 1).clamp(max=size["N"])]
        following = next_chunk.where(next_chunk >= 0, accepted[:, 0])[request]
        prompt = prompt.where(place < produced[request] - 1, following)
        made = {
            "new_sequence_lengths": past + produced,
            "new_context_lengths": produced,
            "output_ids": prompt.where(is_context[request], accepted[request, depth]),
            "position_ids": past[request] + place,
            "hidden_states_indices": source.clamp(max=size["N"] - 1).clamp(min=0),
            "last_token_indices": end.clamp(min=1),
            "num_last_token_indices": end.new_full((1,), batch),
            "level_starts": torch.arange(batch + 1, device=end.device),
        }
        return _padded(made, self.results(size))

    def __str__(self) -> str:
        return "prompts and accepted paths -> the draft model's inputs at layer 0"


@dataclass(frozen=True, kw_only=True)
class LaterDraftInputs(Step):
    """The draft model reads the non-leaves at depth `layer`, and their ancestors below the root."""

    kind = "sampling"
    varying = ("B", "S")

    layer: int
    non_leaves: int  # the most at one depth; any more are left out
    dynamic: bool = False  # so each node has a hidden state, even one that was left a leaf

    @property
    def inputs(self) -> dict[str, Input]:
        return {
            "sequence_lengths": PER_REQUEST,
            "context_lengths": PER_REQUEST,
            "next_draft_tokens": DRAFT_TOKENS,
            "next_draft_paths": PATHS,
            "hidden_size_batch_level_starts": Input(("S",)),
        }

    def results(self, size: Sizes) -> Shapes:
        return _results(size, self.non_leaves, self.layer * self.non_leaves * size["B"], size["B"])

    def buffers(self, size: Sizes) -> Shapes:
        return dict.fromkeys(("selection_sizes", "frontier_sizes"), (torch.int32, (size["B"],)))

    def check(self, size: Sizes) -> None:
        check_trees(size, self.layer)
        if size["S"] != (wanted := size["B"] * (size["P"] - 1) + 1):
            raise ValueError(
                f"hidden_size_batch_level_starts must have shape [{wanted}], got [{size['S']}]"
            )

    def define(self, given: Arguments, size: Sizes) -> dict[str, Tensor]:
        batch, room, layer, most = size["B"], size["D"], self.layer, self.non_leaves
        paths, starts = given["next_draft_paths"].long(), given["hidden_size_batch_level_starts"]
        parents, nodes = paths[..., :layer], paths[..., 1 : layer + 1]
        _, parent_rank, _ = rank_by_depth(parents, (nodes != -1) | self.dynamic)
        chosen, rank, sizes = rank_by_depth(
            nodes, (paths[..., layer + 1, None] != -1) & (nodes > 0)
        )
        sizes = sizes.clamp(max=most).cumsum(2).clamp(max=room)
        sizes = sizes.diff(dim=2, prepend=torch.zeros_like(sizes[..., :1]))
        chosen &= rank < sizes
        place, lengths, frontier = sums_before(sizes, 2) + rank, sizes.sum(2), sizes[..., -1:]
        slot = sums_before(lengths)[..., None] + place

        request = torch.arange(batch, device=paths.device)[:, None, None]
        level = torch.arange(layer, device=paths.device).expand_as(nodes)
        word = torch.arange(math.ceil(room / WORD_BITS), device=paths.device)
        is_in_word = chosen[..., None] & ((place // WORD_BITS)[..., None] == word)
        masks = (is_in_word * (1 << place % WORD_BITS)[..., None]).cumsum(2)
        tokens = given["next_draft_tokens"][request, (nodes - 1).where(chosen, 0)]
        hidden = starts[level * batch + request] + parent_rank.clamp(max=most - 1)
        new_level = starts[layer * batch] + most * torch.arange(batch + 1, device=paths.device)
        last = sums_before(frontier) + rank, chosen & (level == layer - 1), batch * most
        made = {
            "new_sequence_lengths": given["sequence_lengths"] + lengths[:, 0],
            "new_context_lengths": given["context_lengths"],
            "generation_lengths": lengths,
            "position_offsets": scattered(level, request * room + place, chosen, batch * room),
            "packed_mask": scattered(masks, slot, chosen, batch * room),
            "output_ids": scattered(tokens, slot, chosen, batch * layer * most),
            "position_ids": given["sequence_lengths"],
            "hidden_states_indices": scattered(hidden, slot, chosen, batch * layer * most),
            "last_token_indices": scattered(slot + 1, *last, rest=1),
            "num_last_token_indices": frontier.sum(),
            "level_starts": torch.cat([starts[: layer * batch], new_level]),
        }
        return _padded(made, self.results(size))

    def __str__(self) -> str:
        return f"draft trees -> the draft model's inputs at layer {self.layer}"
