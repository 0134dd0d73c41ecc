"""Growing dynamic draft trees, whose shape follows the draft model's confidence."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.ir.decoding.eagle_decode import (
    SURVEYED,
    best_indices,
    best_tokens,
    draft_model_inputs,
    draft_results,
)
from moefuse.ir.decoding.step import FLOATS, Arguments, Input, Shapes, Sizes, Step
from moefuse.ir.decoding.trees import (
    DRAFT_TOKENS,
    check_rows,
    check_trees,
    marker,
)

MAX_TOP_K = 64
MAX_POOL = 8192
POOL = {"pool_scores": torch.float32, "pool_tokens": torch.int32, "pool_parents": torch.int32}


def pool_size(layers: int, top_k: int) -> int:
    """After so many layers."""
    return top_k + (layers - 1) * top_k**2 if layers else 0


@dataclass(frozen=True, kw_only=True)
class DynamicGrowth(Step):
    """Each row offers its K best tokens to a *pool*, whose entry e has the id e + 1.

    The K best of those offers become nodes. The last layer takes the best of the whole pool.
    """

    kind = "sampling"
    varying = ("B", "R")

    layer: int
    num_layers: int
    top_k: int
    maps_tokens: bool = False  # to the target's vocabulary

    @property
    def is_last(self) -> bool:
        return self.layer == self.num_layers - 1

    @property
    def rows(self) -> int:
        """Of each request."""
        return self.top_k if self.layer else 1

    @property
    def filled(self) -> int:
        """The entries of the pool that is given."""
        return pool_size(self.layer, self.top_k)

    @property
    def entries(self) -> int:
        return pool_size(self.layer + 1, self.top_k)

    @property
    def first_candidate(self) -> int:
        """The first entry that may become a node."""
        return 0 if self.is_last else self.filled

    @property
    def kept_nodes(self) -> int:
        """The drafts of the given tree that stay."""
        return 0 if self.is_last else self.layer * self.top_k

    def new_nodes(self, size: Sizes) -> int:
        return min(size["D"] - 1, self.entries) if self.is_last else self.top_k

    @property
    def inputs(self) -> dict[str, Input]:
        inputs = draft_model_inputs(self.maps_tokens)
        if self.layer:
            inputs |= dict(scores=Input(("B", "K"), FLOATS), expand_indices=Input(("B", "K'")))
            inputs |= dict.fromkeys(POOL, Input(("B", "E")))
            inputs["pool_scores"] = Input(("B", "E"), FLOATS)
        return inputs | ({"draft_tokens": DRAFT_TOKENS} if self.kept_nodes else {})

    def results(self, size: Sizes) -> Shapes:
        batch = size["B"]
        made = draft_results(size) | {"new_paths": (torch.int32, (batch, size["D"], size["P"]))}
        if not self.is_last:
            made["new_scores"] = (torch.float32, (batch, self.top_k))
            made["new_expand_indices"] = (torch.int32, (batch, self.top_k))
        return made | {f"new_{name}": (kind, (batch, self.entries)) for name, kind in POOL.items()}

    def buffers(self, size: Sizes) -> Shapes:
        parents = {"node_parents": (torch.int32, (size["B"], size["D"]))}
        return SURVEYED.buffers("logits", size["R"], size["V"]) | parents

    def check(self, size: Sizes) -> None:
        check_trees(size, self.num_layers - 1)
        check_rows(size, size["B"] * self.rows)
        grown, pool = self.top_k * (self.num_layers - 1), pool_size(self.num_layers, self.top_k)
        if self.top_k > size["V"]:
            raise ValueError(f"dynamic_top_k is {self.top_k}, but there are {size['V']} tokens")
        if grown >= size["D"]:
            raise ValueError(f"these layers grow {grown + 1} nodes, but paths holds {size['D']}")
        if pool > MAX_POOL:
            raise ValueError(f"the pool can have at most {MAX_POOL} entries, but needs {pool}")
        widths = {"scores": "K", "expand_indices": "K'", "the pool": "E"} if self.layer else {}
        for name, width in widths.items():
            if size[width] < (least := self.filled if width == "E" else self.top_k):
                raise ValueError(f"{name} must have {least} columns or more, got {size[width]}")

    def _pool(self, given: Arguments, batch: int) -> list[Tensor]:
        k, offers = self.top_k, self.rows * self.top_k
        tokens, scores = (
            each.reshape(batch, offers) for each in best_tokens(given, batch * self.rows, k)
        )
        if not self.layer:
            return [scores, tokens, torch.zeros_like(tokens)]
        scores = scores + given["scores"][:, :k].float().repeat_interleave(k, 1)
        new = scores, tokens, given["expand_indices"][:, :k].repeat_interleave(k, 1)
        return [
            torch.cat([given[name][:, : self.filled].to(each.dtype), each], 1)
            for name, each in zip(POOL, new, strict=True)
        ]

    def define(self, given: Arguments, size: Sizes) -> dict[str, Tensor]:
        batch, room, kept, added = size["B"], size["D"], self.kept_nodes, self.new_nodes(size)
        scores, tokens, parents = pool = self._pool(given, batch)
        first = self.first_candidate
        ranked = scores[:, first:].nan_to_num(-math.inf, math.inf, -math.inf)
        chosen = first + best_indices(ranked, added).sort().values
        drafts, nodes = tokens.gather(1, chosen), torch.arange(1, added + 1, device=chosen.device)
        if self.is_last:
            node_of = chosen.new_zeros(batch, self.entries + 1)
            node_of.scatter_(1, chosen + 1, nodes.expand_as(chosen))
            above = node_of.gather(1, parents.gather(1, chosen).long().clamp(0, self.entries))
        elif kept:
            above = kept - self.top_k + 1 + (chosen - first) // self.top_k
            above = torch.cat([_parents(given["paths"].long(), kept), above], 1)
            drafts = torch.cat([given["draft_tokens"][:, :kept], drafts], 1)
        else:
            above = torch.zeros_like(chosen)
        marked = room if self.is_last else kept + 1
        return {
            "new_draft_tokens": functional.pad(drafts, (0, room - 1 - kept - added), value=-1),
            "new_draft_lens": chosen.new_full((batch,), kept + added),
            "new_paths": _paths(functional.pad(above, (1, 0)), marked, room, size["P"]),
            "new_scores": scores.gather(1, chosen),
            "new_expand_indices": chosen + 1,
        } | {f"new_{name}": each for name, each in zip(POOL, pool, strict=True)}

    def __str__(self) -> str:
        return f"top-{self.top_k} of logits -> layer {self.layer} of dynamic trees"


def _parents(paths: Tensor, count: int) -> Tensor:
    """Of nodes 1 to `count`."""
    above, node = paths[..., :-1].flatten(1), paths[..., 1:].flatten(1)
    node = node.where((node > 0) & (node <= count), 0)
    return paths.new_zeros(len(paths), count + 1).scatter_(1, node, above)[:, 1:]


def _paths(parents: Tensor, marked: int, room: int, columns: int) -> Tensor:
    """The leaves' paths in lexicographic order, with a marker after the nodes from `marked` on."""
    node = torch.arange(parents.shape[1], device=parents.device).expand_as(parents)
    parents = parents.minimum(node - 1).clamp(min=0)
    line = [node]  # each node, and then its ancestors
    for _ in range(columns - 1):
        line.append(parents.gather(1, line[-1]))
    upwards = torch.stack(line, 2)
    steps = (upwards > 0).sum(2, keepdim=True) - torch.arange(columns, device=node.device)
    rows = upwards.gather(2, steps.clamp(0, columns - 1)).where(steps >= 0, -1)
    rows = rows.masked_fill((steps == -1) & (node >= marked)[..., None], marker(room))
    has_child = torch.zeros_like(node, dtype=torch.bool).scatter_(1, parents, True)
    rows = rows.masked_fill(has_child[..., None], room)  # so that they sort last
    for column in reversed(range(columns)):
        rows = rows.take_along_dim(rows[..., column, None].argsort(dim=1, stable=True), 1)
    return functional.pad(rows.where(rows != room, -1), (0, 0, 0, room - rows.shape[1]), value=-1)
