"""Questions about the nodes of an ATen graph."""

import math
import re
from pathlib import PurePath
from typing import Any

import sympy
import torch
from torch.fx import Node

from moefuse.torch_internals import operator_name, size_expression

Shape = tuple[sympy.Expr, ...]

CAST = "prims::convert_element_type"
# These keep the row-major order of the elements if they keep their number.
_RESHAPES = {
    *("aten::view", "aten::reshape", "aten::_unsafe_view", "aten::squeeze", "aten::unsqueeze"),
    *("aten::alias", "aten::clone", "aten::detach", "aten::expand", "aten::slice"),
}


class Refusal(Exception):
    """Why a region stays as it is, and what to change."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        line = source_line(node) if node else ""
        super().__init__(f"{reason} ({line})" if line else reason)


def value_of(node: Node) -> torch.Tensor:
    return node.meta["val"]


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def shape_of(node: Node) -> Shape:
    return tuple(map(size_expression, value_of(node).shape))


def count(shape: Shape) -> sympy.Expr:
    return sympy.expand(math.prod(shape))


def input_of(node: Node, position: int = 0) -> Node:
    argument = node.args[position]
    assert isinstance(argument, Node)
    return argument


def is_reshape(node: Node) -> bool:
    name = operator_name(node)
    if name == "aten::permute":
        shape = shape_of(input_of(node))
        order = [dim for dim in permutation_of(node) if shape[dim] != 1]
        return order == sorted(order)
    return (
        name in _RESHAPES
        and count(shape_of(node)) == count(shape_of(input_of(node)))
        and value_of(node).dtype == value_of(input_of(node)).dtype
    )


def permutation_of(permute: Node) -> list[int]:
    dims: Any = permute.args[1]
    return [dim % len(dims) for dim in dims]


def swaps_last_two(node: Node) -> bool:
    if operator_name(node) != "aten::permute":
        return False
    rank = value_of(node).dim()
    return permutation_of(node) == [*range(rank - 2), rank - 1, rank - 2]


def label(node: Node) -> str:
    return f"`{operator_name(node) or node.name}`"


def source_line(node: Node) -> str:
    """The innermost line of the user's code that made the node, as file:line."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return f"{PurePath(frames[-1][0]).name}:{frames[-1][1]}" if frames else ""


def module_path(node: Node) -> str:
    """The innermost module that made the node, named as in `named_modules`."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = paths[-1] if paths else ""
    # Dynamo spells a path as the expression that reaches it from a local variable.
    path = re.sub(r"\._modules\['(.*?)'\]", r".\1", path)
    return re.sub(r"^[LG]\['(self|model|fn)'\]\.?|^[LG]\['(.*?)'\]", r"\2", path)
