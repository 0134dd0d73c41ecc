"""Where a weight comes from, through the operators that assemble, pad and cut a stack."""

from typing import Any

from torch.fx import Node

from moefuse.passes.matching.constants import acts_on_each_element
from moefuse.passes.matching.positions import (
    Uneven,
    coordinates,
    divide,
    fixed,
    flattened,
    product,
    sizes_of,
)
from moefuse.passes.matching.views import position_in_source, viewed
from moefuse.passes.nodes import argument_of, input_of, is_reshape, value_of
from moefuse.passes.terms import Digit, Position, Size, Term
from moefuse.torch_internals import operator_name

type Place = tuple[Node, Position]


class Mover:
    """`extents` holds the number of values that each variable of a position truly takes."""

    def __init__(self, extents: dict[Term, int]) -> None:
        self.extents = extents

    def origin(self, node: Node, position: Position) -> Place | None:
        if is_reshape(node):
            return input_of(node), position
        name = operator_name(node)
        if name == "aten::cat":
            return _piece(node, position)
        if name in ("aten::slice_scatter", "aten::select_scatter"):
            return _overwritten(node, position)
        if _keeps_first_corner(node) and (place := self._same_corner(node, position)):
            return place
        if (source := viewed(node)) and not acts_on_each_element(node):
            return source, position_in_source(node, source, position)
        return None

    def refitted(self, coordinate: Position, size: Size) -> Position | None:
        """The same coordinate among `size`, so that blocks divide it though the last is partial."""
        match [*coordinate.strides]:
            case [(Digit(value, extent), stride)] if coordinate.offset < stride:
                least = self.extents.get(value)
                if least and isinstance(size, int) and min(extent, size // stride) >= least:
                    digit = Digit(value, size // stride)
                    return Position(frozenset({(digit, stride)}), coordinate.offset)
        return None

    def _same_corner(self, node: Node, position: Position) -> Place | None:
        sizes, before = sizes_of(node), sizes_of(input_of(node))
        point = []
        for coordinate, size, own in zip(coordinates(position, sizes), sizes, before, strict=True):
            if not (fitted := coordinate if size == own else self.refitted(coordinate, own)):
                return None
            point.append(fitted)
        return input_of(node), flattened(point, before)


def _keeps_first_corner(node: Node) -> bool:
    match operator_name(node):
        case "aten::slice":
            return not argument_of(node, 2, "start") and argument_of(node, 4, "step", 1) == 1
        case "aten::constant_pad_nd":
            return not any(argument_of(node, 1, "pad")[::2])
    return False


def around(node: Node, dim: Any) -> tuple[Size, Size, Size]:
    """The node's sizes ahead of a dimension, in it and within it."""
    sizes, dim = sizes_of(node), dim % value_of(node).dim()
    return product(*sizes[:dim]), sizes[dim], product(*sizes[dim + 1 :])


def _settled(coordinate: Position) -> int:
    if coordinate.strides:
        raise Uneven
    return int(coordinate.offset)


def _piece(cat: Node, position: Position) -> Place | None:
    dim, pieces = argument_of(cat, 1, "dim", 0), argument_of(cat, 0, "tensors")
    outer, along, inner = coordinates(position, around(cat, dim))
    place = _settled(along)
    for piece in pieces:
        if place < (sizes := around(piece, dim))[1]:
            return piece, flattened([outer, fixed(place), inner], sizes)
        place -= sizes[1]
    return None


def _overwritten(scatter: Node, position: Position) -> Place | None:
    """As in `base[..., 1::2] = source` and `base[..., 1] = source`."""
    base, source, dim = input_of(scatter), input_of(scatter, 1), argument_of(scatter, 2, "dim", 0)
    rows, size, within = sizes = around(scatter, dim)
    if operator_name(scatter) == "aten::select_scatter":
        start, step, length = argument_of(scatter, 3, "index"), size, 1
    else:
        start, step = argument_of(scatter, 3, "start") or 0, argument_of(scatter, 5, "step", 1)
        length = around(source, dim)[1]
    if type(start) is not int or type(step) is not int or length * step != size:
        return None
    outer, along, inner = coordinates(position, sizes)
    run, phase = divide(along, step)
    if _settled(phase) != max(start, -size) % step:
        return base, position
    return source, flattened([outer, run, inner], (rows, length, within))
