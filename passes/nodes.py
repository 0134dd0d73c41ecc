"""Questions about the nodes of an ATen graph."""

import math
import operator
import re
from collections.abc import Callable, Iterable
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
# These read a node's metadata and not its values.
METADATA_READERS = ("aten::sym_size", "aten::sym_numel", "aten::_assert_tensor_metadata")


class Refusal(Exception):
    """Why a region stays as it is, and what to change."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        line = source_line(node) if node else ""
        super().__init__(f"{reason} ({line})" if line else reason)


def first_accepted[Choice, Result](
    attempt: Callable[[Choice], Result], choices: Iterable[Choice]
) -> Result:
    """If every choice is refused, the reason is that of the first."""
    refusals = []
    for choice in choices:
        try:
            return attempt(choice)
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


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


def argument_of(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def inputs(node: Node) -> list[Node]:
    return node.all_input_nodes


def consumers_of(node: Node) -> list[Node]:
    """The users that read the node's values."""
    return [
        user
        for user in node.users
        if operator_name(user) not in METADATA_READERS
        and (user.users or user.target is not operator.getitem)
    ]


def reach(
    starts: Iterable[Node],
    neighbours: Callable[[Node], Iterable[Node]],
    stop: Callable[[Node], bool] = lambda _: False,
) -> set[Node]:
    """The nodes that paths from `starts` lead to. A path ends at a node that meets `stop`."""
    reached: set[Node] = set()
    pending = list(starts)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in reached:
                reached.add(node)
                if not stop(node):
                    pending.append(node)
    return reached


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


def source_line(node: Node, outside: PurePath | None = None) -> str:
    """The innermost line that made the node, as file:line, and if possible not in that folder."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [each for each in frames if outside not in PurePath(each[0]).parents] or frames
    return f"{PurePath(frames[-1][0]).name}:{frames[-1][1]}" if frames else ""


def module_path(node: Node) -> str:
    """The innermost module that made the node, named as in `named_modules`."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = paths[-1] if paths else ""
    # Dynamo spells a path as the expression that reaches it from a local variable.
    path = re.sub(r"\.(?:_modules|__dict__\['_modules'\])\['(.*?)'\]", r".\1", path)
    path = re.sub(
        r"\.forward(\.__self__)?\.(layer|module)\b", "", path
    )  # a prepared forward holds its module
    return re.sub(r"^[LG]\['(self|model|fn)'\]\.?|^[LG]\['(.*?)'\]", r"\2", path)
