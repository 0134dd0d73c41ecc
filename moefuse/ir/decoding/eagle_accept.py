"""Choosing the target's token at each node of a draft tree, and the longest path that has them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse.ir.decoding.distribution import Distribution, Given
from moefuse.ir.decoding.step import FLOATS, Arguments, Input, Shapes, Sizes, Step
from moefuse.ir.decoding.trees import (
    DRAFT_TOKENS,
    LOGITS,
    PATHS,
    PER_REQUEST,
    check_rows,
    check_trees,
    sums_before,
)

LEAST_TEMPERATURE = 1e-6
SETTINGS = ("temperature", "posterior_alpha", "posterior_threshold")  # of each request
TYPICAL = (*SETTINGS, "rand_data")


@dataclass(frozen=True, kw_only=True)
class TreeAcceptance(Step):
    kind = "verify"
    varying = ("B", "R")

    greedy: bool = True  # else typical acceptance
    dynamic: bool = False  # so the next tree starts empty

    @property
    def distribution(self) -> Distribution:
        """As kernels see a row. A top-p of its random number ends at the token that this picks."""
        typical = Distribution(temperature=Given.TENSOR, top_p=Given.TENSOR)
        return Distribution(greedy=True) if self.greedy else typical

    @property
    def inputs(self) -> dict[str, Input]:
        inputs = dict(paths=PATHS, logits=LOGITS, draft_tokens=DRAFT_TOKENS, draft_lens=PER_REQUEST)
        if not self.greedy:
            inputs |= dict.fromkeys(SETTINGS, Input(("B",), FLOATS))
            inputs["rand_data"] = Input(("B", "D"), FLOATS)
        return inputs

    def results(self, size: Sizes) -> Shapes:
        return {
            "accepted_tokens": (torch.int32, (size["B"], size["P"])),
            "accepted_lens": (torch.int32, (size["B"],)),
            "accepted_path_ids": (torch.int32, (size["B"],)),
            "next_draft_paths": (torch.int32, (size["B"], size["D"], size["P"])),
        }

    def buffers(self, size: Sizes) -> Shapes:
        made = self.distribution.buffers("logits", size["R"], size["V"])
        if not self.greedy:
            by_row = ["floors", *(f"row_{name}" for name in TYPICAL)]
            made |= dict.fromkeys(by_row, (torch.float32, (size["R"],)))
            made["moments"] = made["logits_maxima"]
        return made

    def check(self, size: Sizes) -> None:
        check_trees(size)
        check_rows(size, size["B"])

    def _typical(self, given: Arguments, request: Tensor, node: Tensor) -> Tensor:
        """The token of each row, which is that node of that request."""
        temperature, alpha, threshold = (given[name].float()[request] for name in SETTINGS)
        rows = {
            "logits": given["logits"][: len(request)],
            "temperature": temperature.where(temperature >= LEAST_TEMPERATURE, 0.0),
        }
        scaled = Distribution(temperature=Given.TENSOR).filtered(rows, "logits")
        ranked, order = scaled.sort(dim=-1, descending=True, stable=True)
        p = ranked.double().softmax(-1).nan_to_num(0.0)
        floor = torch.minimum(threshold, alpha * torch.xlogy(p, p).sum(-1).exp())
        p = p.masked_fill(p < floor.minimum(p[:, 0])[:, None], 0.0)
        goal = given["rand_data"][request, node] * p.sum(-1)
        ahead = (p.cumsum(-1) < goal[:, None]).sum(-1).minimum((p > 0).sum(-1) - 1)
        return order.gather(1, ahead.clamp(min=0)[:, None])[:, 0]

    def define(self, given: Arguments, size: Sizes) -> dict[str, Tensor]:
        paths, lengths = given["paths"].long(), given["draft_lens"].long().clamp(0, size["D"] - 1)
        first = sums_before(lengths + 1)
        if self.greedy:
            targets = Distribution().filtered(given, "logits").argmax(-1)
        else:
            owner = torch.repeat_interleave(lengths + 1)[: size["R"]]
            row = torch.arange(len(owner), device=paths.device)
            targets = self._typical(given, owner, row - first[owner])

        request = torch.arange(size["B"], device=paths.device)
        exists = (paths > 0) & (paths <= lengths[:, None, None])
        exists[..., 0] = False
        node = paths.where(exists, 0)
        target = targets[(first[:, None, None] + node).clamp(max=len(targets) - 1)]
        draft = given["draft_tokens"][request[:, None, None], (node - 1).clamp(min=0)]
        agrees = exists[..., 1:] & (draft[..., 1:] == target[..., :-1])
        reach = (1 + agrees.cumprod(2).sum(2)) * (paths[..., 0] != -1)
        best, longest = reach.argmax(1), reach.amax(1).clamp(min=1)
        is_accepted = torch.arange(size["P"], device=paths.device) < longest[:, None]
        return {
            "accepted_tokens": target[request, best].where(is_accepted, -1),
            "accepted_lens": longest,
            "accepted_path_ids": best,
            "next_draft_paths": torch.full_like(paths, -1) if self.dynamic else paths,
        }

    def __str__(self) -> str:
        return f"{'greedy' if self.greedy else 'typical'} targets -> the longest path of each tree"
