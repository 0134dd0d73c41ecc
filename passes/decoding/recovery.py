"""The token that follows the accepted drafts, where the graph chooses it without a branch.

The weights are read once for each number of drafts that may be accepted. They must be the positive
part of p - q at the first draft that fails, and p itself after the last draft.
"""

from typing import Any

import torch
from torch.fx import Node

from moefuse.ir.decoding.step import FLOATS, INTEGERS
from moefuse.passes.decoding import idioms
from moefuse.passes.decoding.acceptance import AcceptanceReader, Test, is_same_tensor
from moefuse.passes.decoding.distributions import Form, Rows
from moefuse.passes.decoding.idioms import beneath_views, name_of, scalar
from moefuse.passes.nodes import argument_of, count, input_of, is_tensor, shape_of, value_of
from moefuse.torch_internals import size_expression

# ("p", row), ("q", row), ("difference", row), ("residual", row), ZERO, or None for anything else.
Part = tuple[str, int] | None
ZERO = ("zero", 0)


def picked(node: Node, trailing: int) -> tuple[Node, Node] | None:
    """The tensor of which the node takes one row for each request, and those rows' numbers.

    `trailing` dimensions lie inside the rows.
    """
    if name_of(node) not in ("aten::gather", "aten::index"):
        return None
    shape = shape_of(whole := input_of(node))
    if (dim := len(shape) - 1 - trailing) < 0:
        return None
    if name_of(node) == "aten::gather":
        place, taken = idioms.unexpanded(node.args[2]), (*shape[:dim], 1, *shape[dim + 1 :])
        is_so = node.args[1] in (dim, dim - len(shape)) and shape_of(node) == taken
        is_so = is_so and shape_of(place) == (*shape[:dim], 1, *[1] * trailing)
        return (whole, place) if is_so else None
    indices: Any = node.args[1]
    if len(indices) != dim + 1 or dim > 1 or idioms.dtype_of(place := indices[-1]) not in INTEGERS:
        return None
    if count(shape_of(place)) != count(shape[:dim]):
        return None
    is_alone = count(shape[:dim]) == 1 and not any(indices[:-1])
    counts_requests = idioms.counts_up(indices[0], -len(shape_of(place)) or -1)
    is_so = is_alone or (counts_requests and shape_of(indices[0]) == shape_of(place))
    return (whole, place) if is_so else None


class Outcome:
    """Reads tensors for a request of which `accepted` drafts pass, as `counter` counts them."""

    def __init__(self, reader: AcceptanceReader, test: Test, counter: Node, accepted: int) -> None:
        self.reader, self.test, self.counter, self.accepted = reader, test, counter, accepted

    def weights(self, node: Node) -> Part:
        """Up to a factor."""
        node = self._plain(node)
        if unscaled := idioms.normalised(node):
            return self.weights(unscaled)
        if name_of(node) == "aten::where" and (side := self._side(node)):
            return self.weights(side)
        return self.part(node, None)

    def part(self, node: Any, row: int | None) -> Part:
        """One row of [requests, rows, vocabulary]; or with None, that of [requests, vocabulary]."""
        if scalar(node) == 0:
            return ZERO
        if row is not None and (leaf := self._leaf(node, self.reader.filters.weights(node), row)):
            return leaf
        name = name_of(node)
        if name and (inner := self._plain(node, -1 if row is None else -2)) is not node:
            return self.part(inner, row)
        if name in ("aten::relu", "aten::clamp_min", "aten::maximum"):
            return self._positive(node, row)
        if sides := idioms.difference(node):
            p, q = (self._operand(side, node, row) for side in sides)
            is_difference = p and q and (p[0], q[0]) == ("p", "q") and p[1] == q[1]
            return p if q == ZERO else ("difference", p[1]) if p and is_difference else None
        return self._chosen(node) if row is None else self._laid_out(node, row)

    def _plain(self, node: Node, dim: int = -1) -> Node:
        while idioms.is_cast(node, FLOATS) or (
            idioms.is_view(node) and shape_of(input_of(node))[dim:] == shape_of(node)[dim:]
        ):
            node = input_of(node)
        return node

    def _leaf(self, whole: Node, rows: Rows, row: int) -> Part:
        for name, lookup in (("p", self.test.target), ("q", self.test.draft)):
            if (
                lookup
                and lookup.rows == rows
                and shape_of(whole)[-2:-1] == (size_expression(lookup.length),)
            ):
                return name, row
        return None

    def _operand(self, argument: Any, node: Node, row: int | None) -> Part:
        is_whole = is_tensor(argument) and shape_of(argument) == shape_of(node)
        return self.part(argument, row) if is_whole or scalar(argument) == 0 else None

    def _positive(self, node: Node, row: int | None) -> Part:
        parts = {self._operand(each, node, row) for each in (*node.args, 0)[:2]}
        if len(parts) != 2 or ZERO not in parts or not (part := (parts - {ZERO}).pop()):
            return None
        return ("residual", part[1]) if part[0] == "difference" else part

    def _chosen(self, node: Node) -> Part:
        if name_of(node) == "aten::where" and (side := self._side(node)):
            return self.part(side, None)
        if name_of(node) == "aten::mul":
            for factor, flag in (node.args, reversed(node.args)):
                if (is_kept := self._truth(flag, node)) is not None:
                    return self._operand(factor, node, None) if is_kept else ZERO
        filters = self.reader.filters
        rows = filters.weights(node)
        whole, place = picked(node if rows.form is Form.GIVEN else rows.source, 1) or (None, None)
        if not whole or (row := self.number(place)) is None or not 0 <= row < _length(whole):
            return None
        if rows.form is Form.GIVEN:
            return self.part(whole, row)
        # The row of logits was picked first, and its softmax taken anew.
        return self._leaf(whole, rows.but(source=filters.source(whole)), row)

    def _laid_out(self, node: Any, row: int) -> Part:
        match name_of(node):
            case "aten::slice" if (taken := idioms.span(node, -2)) and taken[0].is_number:
                return self.part(node.args[0], row + int(taken[0]))
            case "aten::cat" if argument_of(node, 1, "dim", 0) in (-2, len(shape_of(node)) - 2):
                for piece in node.args[0]:
                    if row < (length := _length(piece)):
                        return self.part(piece, row)
                    row -= length
            case "aten::constant_pad_nd" if argument_of(node, 2, "value", 0) == 0:
                if len(pads := node.args[1]) == 4 and not any(pads[:3]):
                    return self.part(node.args[0], row) if row < _length(node.args[0]) else ZERO
            case "aten::scatter" if not self.test.draft and self._zeroes_drafts(node):
                return ("residual", row) if self.part(node.args[0], row) == ("p", row) else None
        return None

    def _zeroes_drafts(self, node: Node) -> bool:
        """All that q takes from p, if the draft was sure of its tokens."""
        index, drafted = input_of(node, 2), size_expression(self.test.target.count)
        is_so = idioms.is_last(node, node.args[1]) and scalar(node.args[3]) == 0 and not node.kwargs
        is_so = is_so and shape_of(index) == (*shape_of(node)[:-1], 1) and _length(node) == drafted
        return is_so and is_same_tensor(index, self.test.target.drafts)

    def _side(self, where: Node) -> Node | None:
        if (truth := self._truth(where.args[0], where)) is None:
            return None
        side = input_of(where, 1 if truth else 2)
        return side if shape_of(side) == shape_of(where) or scalar(side) == 0 else None

    def _truth(self, flag: Any, rows: Node) -> bool | None:
        if not idioms.is_column(flag := idioms.unexpanded(flag), rows):
            return None
        flag = beneath_views(flag, (torch.bool, *FLOATS))
        order = idioms.ordering(flag)
        if not order and name_of(flag) not in ("aten::eq", "aten::ne"):
            return None
        first, second = map(self.number, order[:2] if order else flag.args)
        if first is None or second is None:
            return None
        if order:
            return first < second if order.strict else first <= second
        return (first == second) == (name_of(flag) == "aten::eq")

    def number(self, argument: Any) -> int | None:
        if (value := scalar(argument)) is not None:
            return int(value) if type(value) is int or getattr(value, "is_Integer", False) else None
        if (node := beneath_views(argument, INTEGERS)) is self.counter:
            return self.accepted
        bound = {"aten::clamp_max": min, "aten::clamp_min": max}.get(name_of(node))
        numbers: Any = list(map(self.number, node.args)) if bound else [None]
        return None if bound is None or None in numbers else bound(numbers)


def _length(node: Node) -> int:
    return idioms.fixed(value_of(node).shape[-2], node) if len(shape_of(node)) > 1 else 0


def recovers(reader: AcceptanceReader, test: Test, counter: Node, weights: Node) -> bool:
    drafted = idioms.fixed(test.target.count, counter)
    return all(
        Outcome(reader, test, counter, accepted).weights(weights)
        == ("residual" if accepted < drafted else "p", accepted)
        for accepted in range(drafted + 1)
    )
