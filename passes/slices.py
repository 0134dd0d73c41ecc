"""Slices, selects and the pieces of a split, as one kind of node."""

import operator
from typing import Any

from torch.fx import Node

from moefuse.passes.arithmetic import number
from moefuse.passes.nodes import input_of, value_of
from moefuse.torch_internals import operator_name

_DIM_POSITIONS = {"aten::split": 2, "aten::split_with_sizes": 2, "aten::unbind": 1}


def _whole(argument: Any) -> Any:
    return argument if argument is None or type(argument) is int else int(number(argument).value)


def sliced(node: Node) -> tuple[Node, int] | None:
    """The tensor that the node is a part of, and the dimension in which it is cut."""
    if node.target is operator.getitem:
        node = input_of(node)
        position = _DIM_POSITIONS.get(operator_name(node))
    else:
        position = 1 if operator_name(node) in ("aten::slice", "aten::select") else None
    if position is None:
        return None
    return input_of(node), _whole((*node.args, 0)[position]) % value_of(input_of(node)).dim()


def part_taken(node: Node, dim: int) -> slice | int:
    if operator_name(node) == "aten::slice":
        return slice(*(*map(_whole, node.args[2:]), None, None, None)[:3])
    position = _whole(node.args[-1])
    if operator_name(node) == "aten::select" or operator_name(input_of(node)) == "aten::unbind":
        return position
    lengths = [int(each.shape[dim]) for each in input_of(node).meta["val"]]
    return slice(sum(lengths[:position]), sum(lengths[: position + 1]))
