"""Read a router as a term: its projection, its scoring and its selections."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from moefuse.ir.formula import COMPARISONS
from moefuse.ir.router import MAX_ROW
from moefuse.ir.spec import COMPUTE_DTYPES, MAX_TOP_K
from moefuse.passes.arithmetic import (
    ROUNDINGS,
    Along,
    arithmetic,
    elementwise,
    is_elementwise,
    number,
)
from moefuse.passes.growing.rows import (
    Linear,
    RowReader,
    Rows,
    along_last,
    linear_in,
)
from moefuse.passes.matching.plumbing import INDEX_DTYPES
from moefuse.passes.nodes import CAST, argument_of, input_of, is_tensor, shape_of, value_of
from moefuse.passes.terms import Constant, Symbol, Term, apply
from moefuse.torch_internals import operator_name

LOGITS = Symbol("the router's projection")
# Ids are held in fp32, where these keep them exact.
ID_ARITHMETIC = {f"aten::{name}" for name in ("where", "clamp_min", "clamp_max", "add", "sub")}
MAX_ID_CONSTANT = 2**16


def rounded(term: Term, dtype: torch.dtype) -> Term:
    if dtype not in ROUNDINGS:
        return term
    return apply(ROUNDINGS[dtype], term)


class RouterReader(RowReader):
    """Also enters one projection, reductions, selections and gathers, and keeps every rounding."""

    def __init__(self) -> None:
        super().__init__()
        self.projection: Linear | None = None

    def enter(self, node: Node, rows: Rows) -> Term | None:
        if not 0 < rows.width <= MAX_ROW:
            return None
        dtype, name = value_of(node).dtype, operator_name(node)
        term: Term | None
        if node.target is operator.getitem and operator_name(input_of(node)) in _SELECTIONS:
            return self._selected(input_of(node), rows, wants_positions=bool(node.args[1]))
        if name in _RULES and dtype in (*COMPUTE_DTYPES, *INDEX_DTYPES, torch.bool):
            return _RULES[name](self, node, rows)
        term = super().enter(node, rows)
        return rounded(term, dtype) if isinstance(term, Constant) else term

    def computes(self, node: Node) -> bool:
        if value_of(node).dtype not in INDEX_DTYPES:
            return super().computes(node)
        if operator_name(node) == CAST:
            return value_of(input_of(node)).dtype in (*INDEX_DTYPES, torch.bool)
        constants = [each for each in (*node.args, *node.kwargs.values()) if not is_tensor(each)]
        small = all(type(each) is int and abs(each) <= MAX_ID_CONSTANT for each in constants)
        return small and is_elementwise(node) and operator_name(node) in ID_ARITHMETIC

    def compute(self, node: Node, argument: Callable[[Any], Term]) -> Term:
        dtype = value_of(node).dtype
        if operator_name(node) == CAST:
            return argument(node.args[0]) if dtype in INDEX_DTYPES else elementwise(node, argument)
        if operator_name(node).removeprefix("aten::") in COMPARISONS:
            # Both sides take the common dtype first, even a Python number.
            given = [value_of(each) if isinstance(each, Node) else each for each in node.args]
            common = torch.result_type(given[0], given[1])  # type: ignore[arg-type]
            return arithmetic(node, lambda each: rounded(argument(each), common))
        return rounded(arithmetic(node, argument), dtype)

    def width(self, term: Term) -> int:
        return self._experts if term is LOGITS else super().width(term)

    def _projected(self, node: Node, rows: Rows) -> Term | None:
        if self.projection or not rows.per_token or not (linear := linear_in(node, rows.width)):
            return None
        self.projection, self._experts = linear, rows.width
        logits: Term = LOGITS
        if linear.bias:
            logits = apply("add", logits, self.read(linear.bias, Rows(rows.width, False)))
        return rounded(logits, value_of(node).dtype)

    def _segments(self, node: Node, dim: Any, rows: Rows, kept: int) -> tuple[Term, int] | None:
        """The row of `node`, in which each `length` elements give `kept` of the reader's."""
        length = along_last(node, dim)
        if length is None or rows.width % kept or rows.width // kept * length > MAX_ROW:
            return None
        return self.read_whole(node, rows._replace(width=rows.width // kept * length)), length

    def _reduced(self, node: Node, rows: Rows) -> Term | None:
        dims, source, dtype = argument_of(node, 1, "dim"), input_of(node), value_of(node).dtype
        if not isinstance(dims, list | tuple) or len(dims) != 1 or dtype not in COMPUTE_DTYPES:
            return None
        if not (found := self._segments(source, dims[0], rows, 1)):
            return None
        row, length = found
        kind = "sum" if operator_name(node) == "aten::sum" else "max"
        row = row if value_of(source).dtype == dtype else rounded(row, dtype)
        return rounded(Along(kind, (row,), (length,)), dtype)

    def _selected(self, node: Node, rows: Rows, wants_positions: bool = True) -> Term | None:
        """`topk`, or `max` or `argmax` along a dimension."""
        kept, dim, largest = 1, argument_of(node, 1, "dim"), True
        if operator_name(node) == "aten::topk":
            kept, dim = int(number(node.args[1]).value), argument_of(node, 2, "dim", -1)
            largest = argument_of(node, 3, "largest", True)
        if not largest or not 0 < kept <= MAX_TOP_K:
            return None
        if not (found := self._segments(input_of(node), dim, rows, kept)):
            return None
        row, length = found
        positions: Term = Along("largest", (row,), (length, kept))
        if length == rows.width == 1:
            positions = Constant(0.0)  # so a model with a single group of experts never scores it
        values = Along("take", (row, positions), (length, kept))
        # The source's own selection must go altogether: it may break ties in another way.
        for user in node.users:
            if user.target is operator.getitem:
                self.entered[user] = positions if user.args[1] else values, rows
        self.entered[node] = positions, rows
        return positions if wants_positions else values

    def _gathered(self, node: Node, rows: Rows) -> Term | None:
        source, dim, positions = input_of(node), argument_of(node, 1, "dim"), input_of(node, 2)
        kept = along_last(positions, dim)
        if kept is None or shape_of(source)[:dim] != shape_of(positions)[:dim]:
            return None
        if not (found := self._segments(source, dim, rows, kept)):
            return None
        return Along("take", (found[0], self.read_whole(positions, rows)), (found[1], kept))

    def _looked_up(self, node: Node, rows: Rows) -> Term | None:
        """`table[ids]`, such as a scale for each expert."""
        table, indices = input_of(node), argument_of(node, 1, "indices")
        length = along_last(table, 0)
        if length is None or length > MAX_ROW or len(indices) != 1:
            return None
        if value_of(indices[0]).dtype not in INDEX_DTYPES:
            return None
        ids = self.read_whole(indices[0], rows)
        wrapped = apply("where", apply("lt", ids, 0), apply("add", ids, length), ids)
        row = self.read_whole(table, Rows(length, False))
        return Along("take", (row, wrapped), (length, rows.width))

    def _scattered(self, node: Node, rows: Rows) -> Term | None:
        if len(node.args) != 4 or node.kwargs:
            return None
        source, dim, positions = input_of(node), argument_of(node, 1, "dim"), input_of(node, 2)
        values = node.args[3]
        kept = along_last(positions, dim)
        if kept is None or kept > MAX_TOP_K or along_last(source, dim) != rows.width:
            return None
        if shape_of(source)[:dim] != shape_of(positions)[:dim]:
            return None
        few = rows._replace(width=kept)
        if not isinstance(values, Node) or not is_tensor(values):
            constant: Term = number(values)
            written = apply("ne", constant, 0) if value_of(node).dtype is torch.bool else constant
            written = self.widened(rounded(written, value_of(node).dtype), kept)
        elif shape_of(values) == shape_of(positions):
            written = self.read_whole(values, few)
        else:
            return None
        given = (self.read_whole(source, rows), self.read_whole(positions, few), written)
        return Along("put", given, ())

    def _joined(self, node: Node, rows: Rows) -> Term | None:
        parts, dim = argument_of(node, 0, "tensors"), argument_of(node, 1, "dim", 0)
        widths = [along_last(part, dim) or 0 for part in parts]
        same_dtype = all(value_of(part).dtype == value_of(node).dtype for part in parts)
        if not same_dtype or not all(widths) or sum(widths) != rows.width:
            return None
        row, *others = (
            self.read_whole(part, rows._replace(width=width))
            for part, width in zip(parts, widths, strict=True)
        )
        for other in others:
            row = Along("join", (row, other), ())
        return row


_SELECTIONS = ("aten::topk", "aten::max")
_RULES: dict[str, Callable[[RouterReader, Node, Rows], Term | None]] = {
    "aten::mm": RouterReader._projected,
    "aten::addmm": RouterReader._projected,
    "aten::sum": RouterReader._reduced,
    "aten::amax": RouterReader._reduced,
    "aten::argmax": RouterReader._selected,
    "aten::gather": RouterReader._gathered,
    "aten::index": RouterReader._looked_up,
    "aten::scatter": RouterReader._scattered,
    "aten::cat": RouterReader._joined,
}
