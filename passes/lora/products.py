"""Matrix products of tokens, and the casts, reshapes and scales that lie between them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.nodes import CAST, count, input_of, is_reshape, is_tensor, shape_of, value_of
from moefuse.torch_internals import operator_name


class Product(NamedTuple):
    """node = alpha * rows @ matrix + beta * addend."""

    node: Node
    rows: Node
    matrix: Node  # [inputs, outputs], perhaps after a dimension of 1
    addend: Node | None = None

    @property
    def inputs(self) -> sympy.Expr:
        return shape_of(self.matrix)[-2]

    @property
    def outputs(self) -> sympy.Expr:
        return shape_of(self.matrix)[-1]

    @property
    def dtype(self) -> torch.dtype:
        return value_of(self.matrix).dtype


def product_of(node: Node) -> Product | None:
    name = operator_name(node)
    if name == "aten::addmm":
        found = Product(node, input_of(node, 1), input_of(node, 2), input_of(node))
    elif name == "aten::mm":
        found = Product(node, input_of(node), input_of(node, 1))
    elif name == "aten::bmm" and (matrix := _lone_matrix(input_of(node, 1))):
        found = Product(node, input_of(node), matrix)
    else:
        return None
    return found if found.dtype in COMPUTE_DTYPES else None


def _lone_matrix(batch: Node) -> Node | None:
    """What a batch repeats."""
    node, shape = batch, shape_of(batch)[-2:]
    while count(shape_of(node)) != count(shape):
        is_view = is_reshape(node) or operator_name(node) == "aten::expand"
        if not is_view or shape_of(node := input_of(node))[-2:] != shape:
            return None
    return node


class Constants:
    """Names the nodes that coefficients are made of, so that sympy can do their algebra."""

    def __init__(self) -> None:
        self.nodes: dict[sympy.Symbol, Node] = {}

    def __call__(self, argument: Any) -> sympy.Expr:
        if not isinstance(argument, Node):
            return sympy.Rational(float(argument)) if math.isfinite(argument) else sympy.nan
        self.nodes[symbol := sympy.Symbol(argument.name)] = argument
        return symbol


def is_number(argument: object) -> bool:
    if is_tensor(argument):
        assert isinstance(argument, Node)
        return count(shape_of(argument)) == 1
    return isinstance(argument, Node | int | float)


def keeps_values(node: Node) -> bool:
    """And their row-major order, if not their last bits."""
    if operator_name(node) == CAST:
        return all(value_of(each).dtype in COMPUTE_DTYPES for each in (node, input_of(node)))
    return is_reshape(node)


def scalings(node: Node) -> Iterator[tuple[Node, Any, int]]:
    """Each way to read the node as a tensor times some other argument to a power."""
    name = operator_name(node)
    if name == "aten::neg":
        ways: list[tuple[Any, Any, int]] = [(node.args[0], -1, 1)]
    elif name == "aten::div" and node.kwargs.get("rounding_mode") is None:
        ways = [(node.args[0], node.args[1], -1)]
    elif name == "aten::mul":
        ways = [(node.args[0], node.args[1], 1), (node.args[1], node.args[0], 1)]
    else:
        return
    for tensor, other, power in ways:
        if is_tensor(tensor) and isinstance(tensor, Node):
            is_float = all(value_of(each).dtype in COMPUTE_DTYPES for each in (node, tensor))
            if is_float and count(shape_of(tensor)) == count(shape_of(node)):
                yield tensor, other, power


class Source(NamedTuple):
    """A node is `factor` times `origin`, by way of the nodes of `path`."""

    origin: Node
    factor: sympy.Expr
    path: tuple[Node, ...]

    @property
    def roundings(self) -> set[torch.dtype]:
        return {value_of(node).dtype for node in (self.origin, *self.path)} - {torch.float32}


def sources(node: Node, constants: Constants) -> Iterator[Source]:
    """What lies beneath the node's casts and reshapes, and then beneath each scale in turn."""
    factor, path = sympy.S.One, tuple[Node, ...]()
    while True:
        while keeps_values(node):
            node, path = input_of(node), (*path, node)
        yield Source(node, factor, path)
        if (way := next((each for each in scalings(node) if is_number(each[1])), None)) is None:
            return
        node, path, factor = way[0], (*path, node), factor * constants(way[1]) ** way[2]


class Pair(NamedTuple):
    """Two products in a row, with nothing but `link` between them."""

    shrink: Product
    link: Source
    expand: Product


def pair_ending_in(expand: Product, constants: Constants) -> Pair | None:
    *_, link = sources(expand.rows, constants)
    shrink = product_of(link.origin)
    is_pair = shrink and shrink.addend is None and shrink.outputs == expand.inputs
    return Pair(shrink, link, expand) if shrink and is_pair else None
