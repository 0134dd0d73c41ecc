"""Growing draft trees by one depth: the best tokens of each row, and static trees."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.ir.decoding.distribution import Distribution
from moefuse.ir.decoding.step import Arguments, Input, Shapes, Sizes, Step
from moefuse.ir.decoding.trees import (
    DRAFT_TOKENS,
    LOGITS,
    PATHS,
    PER_REQUEST,
    check_rows,
    check_trees,
    rank_by_depth,
    scattered,
    sums_before,
)

SURVEYED = Distribution()  # the draft model's logits, as they are


def draft_model_inputs(maps_tokens: bool) -> dict[str, Input]:
    return dict(paths=PATHS, logits=LOGITS) | ({"d2t": Input(("V",))} if maps_tokens else {})


def draft_results(size: Sizes) -> Shapes:
    return {
        "new_draft_tokens": (torch.int32, (size["B"], size["D"] - 1)),
        "new_draft_lens": (torch.int32, (size["B"],)),
    }


def best_indices(values: Tensor, count: int) -> Tensor:
    """Their indices, best first. Among equals the lowest is first."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def best_tokens(given: Arguments, rows: int, count: int) -> tuple[Tensor, Tensor]:
    """And their log-probabilities."""
    logits = SURVEYED.filtered({"logits": given["logits"][:rows]}, "logits")
    tokens = best_indices(logits, count)
    scores = logits.log_softmax(-1).gather(1, tokens).nan_to_num(-math.inf, None, -math.inf)
    return tokens + given["d2t"][tokens] if "d2t" in given else tokens, scores


@dataclass(frozen=True, kw_only=True)
class StaticGrowth(Step):
    """A node with c children gives them its c best tokens."""

    kind = "sampling"
    varying = ("B", "R")

    layer: int
    maps_tokens: bool = False  # to the target's vocabulary

    @property
    def inputs(self) -> dict[str, Input]:
        inputs = draft_model_inputs(self.maps_tokens) | {"num_last_token_indices": Input((1,))}
        if self.layer:
            inputs |= dict(draft_tokens=DRAFT_TOKENS, draft_lens=PER_REQUEST)
        return inputs

    def results(self, size: Sizes) -> Shapes:
        return draft_results(size)

    def buffers(self, size: Sizes) -> Shapes:
        """For each tree, its rows of logits; for each slot, which of those fills it, or -1."""
        return SURVEYED.buffers("logits", size["R"], size["V"]) | {
            "row_counts": (torch.int32, (size["B"],)),
            "slot_rows": (torch.int32, (size["B"], size["D"] - 1)),
        }

    def check(self, size: Sizes) -> None:
        check_trees(size)
        check_rows(size, torch.sym_min(1, size["B"]))

    def define(self, given: Arguments, size: Sizes) -> dict[str, Tensor]:
        batch, slots = size["B"], size["D"] - 1
        paths = functional.pad(given["paths"].long(), (0, self.layer + 1), value=-1)
        parents, children = paths[..., self.layer, None], paths[..., self.layer + 1, None]
        is_parent, parent_rank, row_counts = rank_by_depth(parents, children != -1)
        is_child, child_rank, added = rank_by_depth(children, is_parent & (children > 0))
        slot, request = (torch.arange(n, device=paths.device) for n in (slots, batch))
        before = given["draft_lens"].clamp(0, slots) if self.layer else request * 0
        after = (before + added.flatten()).clamp(max=slots)

        place, row = before[:, None, None] + child_rank, sums_before(row_counts) + parent_rank
        rows = min(size["R"], max(0, int(given["num_last_token_indices"])))
        is_child &= (place < slots) & (row < rows)
        place += request[:, None, None] * slots
        row = scattered(row, place, is_child, batch * slots, rows).view(batch, slots)
        elders = ((row[:, :, None] == row[:, None]) & (slot[:, None] > slot)).sum(2)
        best, _ = best_tokens(given, rows, slots)
        tokens = functional.pad(best, (0, slots, 0, 1))[row, elders]
        if self.layer:
            tokens = given["draft_tokens"].where(slot < before[:, None], tokens)
        return {
            "new_draft_tokens": tokens.where(slot < after[:, None], -1),
            "new_draft_lens": after,
        }

    def __str__(self) -> str:
        return f"logits -> the tokens at depth {self.layer + 1} of static trees"
