"""Where the elements of a view lie in its source."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from moefuse.passes.matching.positions import (
    Uneven,
    coordinates,
    divide,
    fixed,
    flattened,
    join,
    product,
    simplified,
    sizes_of,
)
from moefuse.passes.nodes import input_of, permutation_of
from moefuse.passes.slices import part_taken, sliced
from moefuse.passes.terms import Position, Size
from moefuse.torch_internals import operator_name, size_expression

LOOKUPS = ("aten::index", "aten::gather", "aten::embedding")
_VIEWS = {
    *("aten::view", "aten::reshape", "aten::_unsafe_view", "aten::squeeze", "aten::unsqueeze"),
    *("aten::alias", "aten::clone", "aten::detach"),
    *("aten::permute", "aten::expand", "aten::repeat"),
}


class View(NamedTuple):
    """An operand as part of a node: reshaped, then transposed, then cut in its second dimension."""

    node: Node
    shape: tuple[int, ...] | None = None
    transposed: bool = False
    part: range | None = None


def viewed(node: Node) -> Node | None:
    """The tensor that the node rearranges, repeats or cuts, whatever the values are."""
    if cut := sliced(node):
        return cut[0]
    return input_of(node) if operator_name(node) in _VIEWS else None


def size_in(argument: Any) -> Size | None:
    """An argument that is a whole number, or a node that holds one."""
    value: Any = argument.meta.get("val") if isinstance(argument, Node) else argument
    return simplified(size_expression(value)) if type(value) in (int, torch.SymInt) else None


def broadcasts(own: Sequence[Size], sizes: Sequence[Size]) -> bool:
    pairs = zip(reversed(own), reversed(sizes), strict=False)
    return len(own) <= len(sizes) and all(size in (1, other) for size, other in pairs)


def broadcast(position: Position, sizes: Sequence[Size], source: Node) -> Position:
    """The position in `source`, which is expanded or tiled to these sizes."""
    own = (1,) * (len(sizes) - len(sizes_of(source))) + sizes_of(source)
    if own == tuple(sizes):
        return position
    point = zip(coordinates(position, sizes), own, strict=True)
    return flattened([divide(coordinate, size)[1] for coordinate, size in point], own)


def position_in_source(view: Node, source: Node, position: Position) -> Position:
    """For a view that is more than a reshape."""
    sizes, before = sizes_of(view), sizes_of(source)
    match operator_name(view):
        case "aten::expand" | "aten::repeat":
            return broadcast(position, sizes, source)
        case "aten::permute":
            point = dict(zip(permutation_of(view), coordinates(position, sizes), strict=True))
            return flattened([point[dim] for dim in range(len(before))], before)
    if not (cut := sliced(view)):
        raise Uneven  # a view as another dtype
    dim = cut[1]
    rows, size, inner = product(*before[:dim]), before[dim], product(*before[dim + 1 :])
    if isinstance(part := part_taken(view, dim), slice):
        start, step, length = part.start or 0, part.step or 1, sizes[dim]
    else:
        start, step, length = part, 1, 1
    if start < 0:
        if not isinstance(size, int):
            raise Uneven
        start = max(size + start, 0)
    outer, along, within = coordinates(position, (rows, length, inner))
    return flattened([outer, join(along, step, fixed(start)), within], (rows, size, inner))
