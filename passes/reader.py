"""Read a region backwards, to find what it computes for one arbitrary slot.

A term comes out only if every node on the way has a rule here. So a term is a proof about every
input, where a numeric probe would miss the clamps and branches that it never reached.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy
import torch
from torch.fx import Node

from moefuse.ir.formula import COMPARISONS
from moefuse.passes.arithmetic import constant_in, elementwise, is_elementwise, number
from moefuse.passes.nodes import (
    CAST,
    Refusal,
    Shape,
    count,
    input_of,
    is_reshape,
    is_tensor,
    label,
    shape_of,
    value_of,
)
from moefuse.passes.plumbing import EXACT_FOR_IDS, INDEX_DTYPES, counted_ids, is_sort, is_sorted
from moefuse.passes.regions import GROUPED_FALLBACK, ExpertGemm, Region, expert_gemm, row_indices
from moefuse.passes.terms import (
    EXPERT,
    SLOT,
    UNDEFINED,
    Constant,
    Element,
    Order,
    Product,
    Rank,
    Symbol,
    Term,
    order,
    quotient,
    rank,
)
from moefuse.torch_internals import operator_name

ANY_ROW = Symbol("any row")


class Lens(NamedTuple):
    """A part of a tensor, `tensor.reshape(-1, width)[row, columns]`. Reshapes do not move it."""

    row: Term
    width: int = 1
    columns: range = range(1)
    goal: Term | None = None  # reading ends once the row is this one

    def split(self, node: Node) -> int:
        """How many of the node's dimensions count rows."""
        shape = shape_of(node)
        for dims in range(len(shape) + 1):
            if count(shape[dims:]) == self.width:
                return dims
        raise Refusal(f"{label(node)} mixes the rows of different slots", node)


class IdCase(NamedTuple):
    """What is assumed of the slot's expert id."""

    low: float
    high: float
    term: Term = EXPERT


class Reader:
    def __init__(self, region: Region, ids: Node, top_k: int, case: IdCase) -> None:
        self.region, self.ids, self.case = region, ids, case
        self.token = quotient(SLOT, top_k)
        self.experts = region.down.sizes[0]
        self.read = functools.cache(self._read)

    def _read(self, node: Node, lens: Lens) -> Term:
        if constant := constant_in(node):
            return constant
        if not value_of(node).is_floating_point():
            lens = lens._replace(goal=None)
        if node is self.ids and lens == Lens(SLOT):
            return self.case.term
        if self._is_operand(node, lens):
            return Element(node, *lens[:3])
        if is_reshape(node):
            return self.read(input_of(node), lens)
        if node in self.region.inside and (gemm := expert_gemm(node)):
            return self._product(node, gemm, lens)
        term = self._moved(node, lens) or self._index_arithmetic(node, lens)
        if term is not None:
            return term
        if node in self.region.inside or self._may_be_mask(node):
            return elementwise(node, lambda argument: self._argument(node, argument, lens))
        return Element(node, *lens[:3])

    def _is_operand(self, node: Node, lens: Lens) -> bool:
        """Whether the node is one that the fused layer would take as it is."""
        if node in self.region.inside:
            return False
        value = value_of(node)
        if node is self.ids or value.dim() == 0 or lens.row is lens.goal:
            return True
        is_bias = lens.row is EXPERT or isinstance(lens.row, Constant)
        is_counted = any(operator_name(user) == "aten::histc" for user in node.users)
        is_routing_weight = lens == Lens(SLOT) and not is_counted
        return value.is_floating_point() and (is_bias or is_routing_weight)

    @staticmethod
    def _may_be_mask(node: Node) -> bool:
        dtype = value_of(node).dtype
        selects = operator_name(node) in ("aten::where", CAST) and dtype.is_floating_point
        return is_elementwise(node) and (selects or dtype is torch.bool)

    def _argument(self, node: Node, argument: Any, lens: Lens) -> Term:
        """Read an argument that broadcasts to the node's shape."""
        if not is_tensor(argument):
            return number(argument)
        split, shape, own = lens.split(node), shape_of(node), shape_of(argument)
        own = (1,) * (len(shape) - len(own)) + own
        if count(own[split:]) == 1:
            lens = lens._replace(width=1, columns=range(1))
        kept = next(dims for dims in range(split + 1) if count(own[dims:split]) == 1)
        if count(own[split:]) != lens.width or own[:kept] != shape[:kept]:
            raise Refusal(f"{label(node)} broadcasts across slots or columns in part", node)
        return self.read(argument, lens._replace(row=quotient(lens.row, count(shape[kept:split]))))

    def _moved(self, node: Node, lens: Lens) -> Term | None:
        """Read through a node that only moves data."""
        match operator_name(node):
            case "aten::expand":
                return self._argument(node, node.args[0], lens)
            case "aten::index" if ids := row_indices(node):
                if count(shape_of(input_of(node))[1:]) == lens.width:
                    return self._row_of(input_of(node), self.read(ids, Lens(lens.row)), lens)
            case "aten::index_put" if ids := row_indices(node):
                return self._unsorted(node, ids, lens)
            case "aten::slice" | "aten::select":
                return self._columns_of(node, lens)
        if node.target is operator.getitem:
            source = input_of(node)
            if operator_name(source) in ("aten::split", "aten::split_with_sizes", "aten::unbind"):
                return self._columns_of(node, lens)
            if is_sort(source) and lens.width == 1:
                return self._sorted(source, lens, wants_indices=bool(node.args[1]))
        return None

    def _row_of(self, table: Node, row: Term, lens: Lens) -> Term:
        if row is EXPERT and len(value_of(table)) != self.experts:
            raise Refusal(f"expert ids index a tensor that has not {self.experts} rows", table)
        return UNDEFINED if self._is_past_end(row) else self.read(table, lens._replace(row=row))

    def _is_past_end(self, expert: Term) -> bool:
        return expert is EXPERT and self.case.low >= self.experts

    def _sorted(self, sort: Node, lens: Lens, wants_indices: bool) -> Term:
        keys = input_of(sort)
        if not wants_indices:
            return self.read(keys, lens._replace(row=order(sort, lens.row)))
        # Sorting a permutation inverts it.
        return self._preimage(keys, lens.row) or order(sort, lens.row)

    def _preimage(self, permutation: Node, value: Term) -> Term | None:
        """The position that holds `value`, if the node is a permutation of all its positions."""
        match self.read(permutation, Lens(ANY_ROW)):
            case Order(sort, row) | Rank(sort, row) as held if row is ANY_ROW:
                if count(shape_of(permutation)) == count(shape_of(input_of(sort))):
                    return (rank if isinstance(held, Order) else order)(sort, value)
        return None

    def _unsorted(self, node: Node, ids: Node, lens: Lens) -> Term | None:
        """`result[ids] = values`, where that writes each row once."""
        values, shape = input_of(node, 2), shape_of(node)
        accumulates = any(node.args[3:]) or node.kwargs.get("accumulate")
        fills = shape_of(values) == shape and shape_of(ids) == shape[:1]
        if accumulates or not fills or count(shape[1:]) != lens.width:
            return None
        row = self._preimage(ids, lens.row)
        return row and self.read(values, lens._replace(row=row))

    def _columns_of(self, node: Node, lens: Lens) -> Term | None:
        source, dim, part = _slicing(node)
        split, shape = lens.split(node), shape_of(source)
        if dim < split or not count(shape[split:]).is_number:
            return None
        width = int(count(shape[split:]))
        positions = numpy.arange(width).reshape([int(size) for size in shape[split:]])
        taken = positions[(slice(None),) * (dim - split) + (part,)].flatten()[lens.columns].tolist()
        columns = range(taken[0], taken[-1] + 1, taken[1] - taken[0] if len(taken) > 1 else 1)
        if taken != list(columns):
            raise Refusal("gate and up must each be evenly spaced columns of a projection", node)
        return self.read(source, lens._replace(width=width, columns=columns))

    def _index_arithmetic(self, node: Node, lens: Lens) -> Term | None:
        """Positions, and the clamps and masks that the assumption on the id settles."""
        name = operator_name(node).partition("::")[2]
        if name == "iota" and (node.kwargs["start"], node.kwargs["step"], lens.width) == (0, 1, 1):
            return lens.row if value_of(node).dtype in EXACT_FOR_IDS else None
        source = node.args[0] if node.args else None
        if not is_tensor(source) or value_of(input_of(node)).dtype not in INDEX_DTYPES:
            return None
        if operator_name(node) == CAST and value_of(node).dtype in EXACT_FOR_IDS:
            return self.read(input_of(node), lens)
        if len(node.args) != 2 or is_tensor(node.args[1]):
            return None
        if name == "div" and node.kwargs.get("rounding_mode") is not None:
            position, divisor = self.read(input_of(node), lens), number(node.args[1]).value
            return quotient(position, int(divisor)) if divisor.is_integer() else None
        if name in ("clamp_min", "clamp_max", *COMPARISONS):
            return self._settled(name, self.read(input_of(node), lens), number(node.args[1]))
        return None

    def _settled(self, name: str, value: Term, bound: Constant) -> Term | None:
        if isinstance(value, Constant):
            low = high = value.value
        elif value is EXPERT:
            low, high = self.case.low, self.case.high
        else:
            return None
        if name in COMPARISONS:
            compare = getattr(operator, name)
            probes = (low, high, min(max(bound.value, low), high))
            answers = {compare(probe, bound.value) for probe in probes}
            return Constant(float(answers.pop())) if len(answers) == 1 else None
        lower, higher = (value, bound) if high <= bound.value else (bound, value)
        if low < bound.value < high:
            return None
        return lower if name == "clamp_max" else higher

    def _product(self, node: Node, gemm: ExpertGemm, lens: Lens) -> Term:
        experts, outputs, inputs = gemm.sizes
        if value_of(gemm.stack).dtype != value_of(node).dtype:
            raise Refusal("the weights are cast on each call: store them in that dtype", node)
        one_vector_each = gemm.grouped or count(shape_of(node)[1:]) == outputs
        if lens.width != outputs or experts != self.experts or not one_vector_each:
            raise Refusal(f"{label(node)} is not one product of a matrix for each slot", node)
        if gemm.grouped:
            expert = self._group_of(node, gemm, lens.row)
            if expert is EXPERT and self.case.high < 0:
                return UNDEFINED  # a negative id sorts first, uncounted, and shifts every group
        else:
            expert = self.read(gemm.selector, Lens(lens.row))
        if self._is_past_end(expert):
            zeroes_the_rest = operator_name(node) == GROUPED_FALLBACK
            return Constant(0.0) if zeroes_the_rest else UNDEFINED
        goal = None if gemm.rows in self.region.inside else self.token
        vector = self.read(gemm.rows, Lens(lens.row, inputs, range(inputs), goal))
        return Product(gemm.stack, gemm.transposed, expert, lens.columns, vector)

    def _group_of(self, node: Node, gemm: ExpertGemm, row: Term) -> Term:
        """The group that holds `row`: that of the slot's id, if rows are sorted and ids counted."""
        if not isinstance(row, Rank) or row.position is not SLOT:
            raise Refusal("the results of a grouped GEMM do not return to their own slots", node)
        counted = counted_ids(gemm.selector, self.experts)
        group = self.read(counted, Lens(row if is_sorted(counted, self.experts) else SLOT))
        key = self.read(input_of(row.sort), Lens(SLOT))
        slots: Shape = (count(shape_of(self.ids)),)
        covers_all = shape_of(input_of(row.sort)) == slots == (count(shape_of(counted)),)
        if not covers_all or key not in (group, self.case.term):
            raise Refusal("a grouped GEMM's rows are not sorted by the ids that it counts", node)
        return group


def _slicing(node: Node) -> tuple[Node, int, slice | int]:
    """The source, dimension and part of a slice, a select, or one piece of a split."""

    def whole(argument: Any) -> Any:
        return (
            argument if argument is None or type(argument) is int else int(number(argument).value)
        )

    part: slice | int
    if (
        node.target is operator.getitem
        and operator_name(unbind := input_of(node)) == "aten::unbind"
    ):
        source, dim, part = input_of(unbind), whole((*unbind.args, 0)[1]), whole(node.args[1])
    elif node.target is operator.getitem:
        split, piece = input_of(node), whole(node.args[1])
        source, dim = input_of(split), whole((*split.args, 0)[2])
        lengths = [int(each.shape[dim]) for each in split.meta["val"]]
        part = slice(sum(lengths[:piece]), sum(lengths[:piece]) + lengths[piece])
    elif operator_name(node) == "aten::select":
        source, dim, part = input_of(node), whole(node.args[1]), whole(node.args[2])
    else:
        source, (dim, *bounds) = input_of(node), (*map(whole, node.args[1:]), None, None, None)
        part = slice(*bounds[:3])
    return source, dim % value_of(source).dim(), part
