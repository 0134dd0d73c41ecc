"""A stored tensor as [experts, blocks down, blocks along], by views alone."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from moefuse.ir.formats import WHOLE
from moefuse.passes.builder import Builder, aten
from moefuse.passes.matching.positions import is_less
from moefuse.passes.nodes import Refusal, label, value_of
from moefuse.passes.terms import Position, Quotient, Term
from moefuse.torch_internals import example_like, storage_identity


class Axis(NamedTuple):
    """So many entries, which lie `stride` apart, each for `block` experts, rows or columns."""

    block: int = WHOLE
    entries: int = 1
    stride: int = 0


class Grid(NamedTuple):
    """Offsets and strides count the elements of `node.view(dtype)`, in row-major order."""

    node: Node
    dtype: torch.dtype
    offset: int
    experts: Axis
    rows: Axis
    depth: Axis

    def steps(self) -> Iterator[tuple[Any, ...]]:
        """The operators that make it of the node, each with its other arguments."""
        value, axes = value_of(self.node), (self.experts, self.rows, self.depth)
        if self.dtype.itemsize < value.itemsize and value.stride()[-1:] != (1,):
            raise irregular(self.node)
        if self.dtype != value.dtype:
            yield aten.view.dtype, self.dtype
        outermost_first = sorted(range(3), key=lambda dim: -axes[dim].stride)
        span, offset = int(value.numel()) * value.itemsize // self.dtype.itemsize, self.offset
        sizes: list[int] = []
        cuts = []
        # Axes of one entry take nothing, and a last one takes what lies within the others.
        for _, entries, stride in [*(axes[dim] for dim in outermost_first), Axis(stride=1)]:
            size, left = divmod(span, stride or span)
            span //= size or 1
            start, offset = divmod(offset, span)
            if left or start + entries > size:
                raise irregular(self.node)
            cuts += [(len(sizes), start, start + entries)] * (entries < size)
            sizes.append(size)
        yield aten.reshape.default, sizes
        yield from ((aten.slice.Tensor, *cut) for cut in cuts)
        yield aten.squeeze.dim, 3
        yield aten.permute.default, [*map(outermost_first.index, range(3))]

    def build(self, build: Builder) -> Node:
        node = self.node
        for operator, *arguments in self.steps():
            node = build.call(operator, node, *arguments)
        return node

    def in_place(self) -> Tensor | None:
        """What it gives on the meta device, unless that takes a copy."""
        value = value_of(self.node)
        shape, strides = ([*map(example_like, each)] for each in (value.shape, value.stride()))
        stored = tensor = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        for operator, *arguments in self.steps():
            tensor = operator(tensor, *arguments)
        return tensor if storage_identity(tensor) == storage_identity(stored) else None


def irregular(node: Node) -> Refusal:
    advice = "store it so that each of experts, rows and columns has one stride"
    return Refusal(f"a tensor of theirs is not read in evenly spaced blocks: {advice}", node)


def axes_of(node: Node, position: Position, extents: dict[Term, int]) -> list[Axis]:
    """How the position moves with each of these variables."""
    axes = dict.fromkeys(extents, Axis())
    for (value, extent), stride in position.strides:
        variable, block = (
            (value.dividend, value.divisor) if isinstance(value, Quotient) else (value, 1)
        )
        if variable not in axes:
            advice = "compute it for all experts, then look it up by the codes' ids"
            raise Refusal(f"{label(node)} gives each slot a tensor of its own: {advice}", node)
        if (
            axes[variable] != Axis()
            or not isinstance(stride, int)
            or is_less(block * extent, extents[variable])
        ):
            raise irregular(node)
        if (entries := math.ceil(extents[variable] / int(block))) > 1:
            axes[variable] = Axis(int(block), entries, stride)
    return [*axes.values()]
