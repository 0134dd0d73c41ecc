"""The factors of one weight for every slot, at addresses that never change."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moefuse.ops.lowrank import LowRank


class Branch(NamedTuple):
    """Factors for a whole weight, or for some rows of one expert's."""

    a: Tensor  # [..., rank, inputs]
    b: Tensor  # [..., rows, rank]
    scale: float
    expert: int | None = None
    first_row: int = 0


def _ranks_by_row(branches: Sequence[Branch]) -> dict[int, int]:
    """Branches on different rows, as of gate and up, lie side by side along the rank."""
    ranks: dict[int, int] = {}
    for each in branches:
        ranks[each.first_row] = max(ranks.get(each.first_row, 0), each.a.shape[-2])
    return dict(sorted(ranks.items()))


def rank_of(branches: Sequence[Branch]) -> int:
    return sum(_ranks_by_row(branches).values())


def _fits(factor: Tensor, dtype: torch.dtype) -> bool:
    """Whether all its values are finite in `dtype`."""
    factor = factor.float() if factor.itemsize == 1 else factor  # float8 has no reductions
    in_memory_order = sorted(range(factor.dim()), key=factor.stride, reverse=True)
    least, greatest = factor.permute(in_memory_order).aminmax()
    limit = torch.finfo(dtype).max
    return -limit <= least.item() and greatest.item() <= limit


class Stack:
    def __init__(self, weight: Tensor, shape: Sequence[int], slots: int, rank: int) -> None:
        """`shape` is [..., outputs, inputs], however `weight` is stored."""
        *experts, outputs, inputs = shape
        self.rank = rank
        zeros = functools.partial(torch.zeros, dtype=weight.dtype, device=weight.device)
        self.a = zeros(slots, *experts, rank, inputs)
        self.b = zeros(slots, *experts, rank, outputs).mT
        self.scale = zeros(slots, dtype=torch.float32)
        self.ranks = zeros(slots, dtype=torch.int32)
        self.factors = LowRank(self.a, self.b, self.scale, self.ranks)

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.b.nbytes + self.scale.nbytes + self.ranks.nbytes

    def can_hold(self, branches: Sequence[Branch]) -> bool:
        dtype, largest_scale = self.a.dtype, torch.finfo(self.scale.dtype).max
        return all(
            abs(each.scale) <= largest_scale and _fits(each.a, dtype) and _fits(each.b, dtype)
            for each in branches
        )

    def clear(self, slot: int) -> None:
        for tensor in (self.ranks, self.scale, self.a, self.b):
            tensor[slot].zero_()

    def write(self, slot: int, branches: Sequence[Branch]) -> None:
        """Into a clear slot. A slot has one scale, so a branch with a smaller one shrinks its b."""
        scale = max((each.scale for each in branches), key=abs)
        ranks = _ranks_by_row(branches)
        for a, b, own_scale, expert, row in branches:
            where = (slot,) if expert is None else (slot, expert)
            first = sum(rank for above, rank in ranks.items() if above < row)
            columns, rows = slice(first, first + a.shape[-2]), slice(row, row + b.shape[-2])
            a, b = a.to(self.a.device), b.to(self.b.device)  # so that a GPU does the transposing
            if own_scale != scale:
                b = b.float() * (own_scale / scale)
            self.a[where][..., columns, :] = a
            self.b[where][..., rows, columns] = b
        self.scale[slot], self.ranks[slot] = scale, rank_of(branches)
