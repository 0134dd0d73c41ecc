"""Where the elements of a view lie in its source."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from moefuse.passes.nodes import argument_of, input_of, permutation_of
from moefuse.passes.positions import (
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
from moefuse.passes.terms import Position, Size
from moefuse.torch_internals import operator_name, size_expression

LOOKUPS = ("aten::index", "aten::gather", "aten::embedding")
_SPLITS = ("aten::split", "aten::split_with_sizes", "aten::unbind")
_VIEWS = {
    *("aten::view", "aten::reshape", "aten::_unsafe_view", "aten::squeeze", "aten::unsqueeze"),
    *("aten::alias", "aten::clone", "aten::detach", "aten::permute", "aten::expand"),
    *("aten::repeat", "aten::slice", "aten::select"),
}


def viewed(node: Node) -> Node | None:
    """The tensor that the node rearranges, repeats or cuts, whatever the values are."""
    if node.target is operator.getitem and operator_name(input_of(node)) in _SPLITS:
        return input_of(input_of(node))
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
    dim, start, step = _cut(view, before)
    length, inner = sizes[dim] if len(sizes) == len(before) else 1, product(*before[dim + 1 :])
    outer, along, within = coordinates(position, (product(*before[:dim]), length, inner))
    along = join(along, step, fixed(start))
    return join(join(outer, before[dim], along), inner, within)


def _cut(view: Node, before: Sequence[Size]) -> tuple[int, Size, int]:
    """The dimension, start and step of a slice, a select, or one piece of a split."""
    if view.target is operator.getitem:
        split, piece = input_of(view), view.args[1]
        assert isinstance(piece, int)
        if operator_name(split) == "aten::unbind":
            return argument_of(split, 1, "dim", 0) % len(before), piece % len(split.meta["val"]), 1
        dim = argument_of(split, 2, "dim", 0) % len(before)
        return dim, sum(size_in(each.shape[dim]) or 0 for each in split.meta["val"][:piece]), 1
    if operator_name(view) not in ("aten::slice", "aten::select"):
        raise Uneven  # a view as another dtype
    dim = argument_of(view, 1, "dim", 0) % len(before)
    start, step = size_in(argument_of(view, 2, "start") or 0), argument_of(view, 4, "step", 1)
    size, step = before[dim], size_in(step)
    if not isinstance(start, int) or not isinstance(step, int):
        raise Uneven
    if start < 0 and not isinstance(size, int):
        raise Uneven
    return dim, max(size + start, 0) if start < 0 else start, step
