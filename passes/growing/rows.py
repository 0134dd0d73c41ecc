"""Read a graph backwards, to find what it computes in the row of one arbitrary token.

Routers, shared experts and what follows the sum over slots are all of this kind. A node that no
rule enters becomes a `Source`: a tensor that the fused code takes as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from moefuse.ir.router import result_width
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.arithmetic import Along, constant_in, elementwise, is_elementwise, number
from moefuse.passes.nodes import (
    CAST,
    Shape,
    count,
    input_of,
    is_reshape,
    is_tensor,
    shape_of,
    swaps_last_two,
    value_of,
)
from moefuse.passes.slices import part_taken, sliced
from moefuse.passes.terms import Apply, Term
from moefuse.torch_internals import operator_name


class Rows(NamedTuple):
    """A tensor seen as [tokens, width], or as [1, width]. Reshapes do not change it."""

    width: int
    per_token: bool = True


@dataclass(frozen=True, eq=False)
class Source(Term):
    node: Node
    rows: Rows


class Linear(NamedTuple):
    """`x @ weight.T + bias`."""

    x: Node
    weight: Node
    transposed: bool  # the node holds [inputs, outputs]
    bias: Node | None
    depth: int


def linear_in(node: Node, width: int) -> Linear | None:
    name = operator_name(node)
    if name not in ("aten::mm", "aten::addmm") or any(v != 1 for v in node.kwargs.values()):
        return None
    *bias, x, weight = (input_of(node, position) for position in range(len(node.args)))
    depth, outputs = shape_of(weight)
    if outputs != width or not depth.is_number or depth == 0:
        return None
    if value_of(node).dtype not in COMPUTE_DTYPES:
        return None
    if bias and not count(shape_of(bias[0])) == count(shape_of(bias[0])[-1:]) == width:
        return None
    swapped = swaps_last_two(weight)
    matrix = input_of(weight) if swapped else weight
    return Linear(x, matrix, not swapped, bias[0] if bias else None, int(depth))


def beneath_reshapes(node: Node) -> Node:
    while is_reshape(node):
        node = input_of(node)
    return node


def beneath_widening(node: Node) -> Node:
    """The 16-bit tensor that a cast to fp32 reads. Kernels widen as they load."""
    if operator_name(node) == CAST and value_of(node).dtype is torch.float32:
        return input_of(node) if value_of(input_of(node)).dtype in COMPUTE_DTYPES else node
    return node


def along_last(node: Node, dim: Any) -> int | None:
    """The size of the node's dimension `dim`, if it is fixed and no other lies inside it."""
    shape = shape_of(node)
    if not shape or type(dim) is not int:
        return None
    size, inner = shape[dim], shape[dim % len(shape) + 1 :]
    return int(size) if size.is_number and size > 0 and count(inner) == 1 else None


def _broadcast(shape: Shape, own: Shape, rows: Rows) -> tuple[Rows, int] | None:
    """The rows of a tensor that is broadcast to `shape`, and how often each element repeats."""
    if count(own) == count(shape):
        return rows, 1
    if count(own) == 1:
        has_one_token = count(shape) == rows.width
        return Rows(1, rows.per_token and has_one_token), rows.width
    own = (1,) * (len(shape) - len(own)) + own
    kept = [dim for dim, size in enumerate(own) if size != 1]
    first, end = kept[0], kept[-1] + 1
    repeats = count(shape[end:])
    if own[first:end] != shape[first:end] or not repeats.is_number or repeats == 0:
        return None
    if count(shape[:first]) == 1:
        fits = rows.width % repeats == 0
        return (rows._replace(width=rows.width // int(repeats)), int(repeats)) if fits else None
    fits = count(own).is_number and count(own) > 0 and rows.width % (repeats * count(own)) == 0
    return (Rows(int(count(own)), False), int(repeats)) if fits else None


class RowReader:
    """Enters reshapes, broadcasts, slices of a row and elementwise arithmetic."""

    def __init__(self, may_enter: Callable[[Node], bool] = lambda node: True) -> None:
        self.may_enter = may_enter
        self.entered: dict[Node, tuple[Term, Rows]] = {}
        self._terms: dict[tuple[Node, Rows], Term] = {}
        self._widths: dict[Term, int] = {}

    def read(self, node: Node, rows: Rows) -> Term:
        if (node, rows) not in self._terms:
            term = self.enter(node, rows) if self.may_enter(node) else None
            if term is not None:
                self.entered[node] = term, rows
            self._terms[node, rows] = term or Source(node, rows)
        return self._terms[node, rows]

    def enter(self, node: Node, rows: Rows) -> Term | None:
        if constant := constant_in(node):
            return constant
        if is_reshape(node):
            return self.read(input_of(node), rows)
        if (part := self._part_of_row(node, rows)) is not None:
            return part
        expands = operator_name(node) == "aten::expand"
        if not expands and not self.computes(node):
            return None
        given = node.args[:1] if expands else node.all_input_nodes
        spread = {
            each: _broadcast(shape_of(node), shape_of(each), rows)
            for each in given
            if isinstance(each, Node) and is_tensor(each)
        }
        if not all(spread.values()):
            return None

        def argument(each: Any) -> Term:
            if not is_tensor(each) or not (found := spread[each]):
                return number(each)
            own, repeats = found
            term = self.read(each, own)
            if own.width == rows.width or self.width(term) == 1:
                return term
            return Along("pick", (term,), (rows.width, 0, 1, repeats, own.width))

        return argument(node.args[0]) if expands else self.compute(node, argument)

    def computes(self, node: Node) -> bool:
        if not is_elementwise(node) or value_of(node).dtype not in (*COMPUTE_DTYPES, torch.bool):
            return False
        given = [value_of(each) for each in node.all_input_nodes if is_tensor(each)]
        return all(each.dtype is not torch.float64 or not each.dim() for each in given)

    def compute(self, node: Node, argument: Callable[[Any], Term]) -> Term:
        return elementwise(node, argument)

    def width(self, term: Term) -> int:
        """That of the node which it was read from, or 1 if the whole row holds one number."""
        if term not in self._widths:
            if isinstance(term, Apply):
                sizes = term.sizes if isinstance(term, Along) else ()
                widths = [self.width(each) for each in term.operands]
                self._widths[term] = result_width(term.operator, widths, sizes)
            else:
                self._widths[term] = term.rows.width if isinstance(term, Source) else 1
        return self._widths[term]

    def read_whole(self, node: Node, rows: Rows) -> Term:
        """As `read`, with a single number spelled out to the full width."""
        return self.widened(self.read(node, rows), rows.width)

    def widened(self, term: Term, width: int) -> Term:
        return term if self.width(term) == width else Along("pick", (term,), (width, 0, 1, 1, 1))

    def _part_of_row(self, node: Node, rows: Rows) -> Term | None:
        if not (cut := sliced(node)) or not (length := along_last(*cut)):
            return None
        source, part = cut[0], part_taken(node, cut[1])
        taken = range(length)[part if isinstance(part, slice) else slice(part, part + 1 or None)]
        if len(taken) != rows.width:
            return None
        whole = self.read_whole(source, rows._replace(width=length))
        return Along("pick", (whole,), (len(taken), taken.start, taken.step, 1, len(taken)))
