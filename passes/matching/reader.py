"""Read a graph backwards, to find what one element of a tensor holds for an arbitrary slot.

A term comes out only if every node on the way has a rule here. So a term is a proof about every
input, where a numeric probe would miss the clamps and branches that it never reached.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moefuse.ir.formula import COMPARISONS
from moefuse.passes.arithmetic import constant_in, elementwise, is_elementwise, number
from moefuse.passes.matching.frame import Frame
from moefuse.passes.matching.gemms import (
    leading_indices,
)
from moefuse.passes.matching.plumbing import EXACT_FOR_IDS, INDEX_DTYPES, is_arange, is_sort
from moefuse.passes.matching.positions import (
    Sizes,
    Uneven,
    bare,
    coordinates,
    divide,
    elements_of,
    flattened,
    is_less,
    join,
    product,
    sizes_of,
    whole,
)
from moefuse.passes.matching.sums import RowWrite, row_write
from moefuse.passes.matching.views import LOOKUPS, broadcast, position_in_source, size_in, viewed
from moefuse.passes.nodes import (
    CAST,
    Refusal,
    argument_of,
    input_of,
    is_reshape,
    is_tensor,
    label,
    value_of,
)
from moefuse.passes.terms import (
    EXPERT,
    ONE,
    UNDEFINED,
    ZERO,
    Constant,
    Element,
    Order,
    Position,
    Rank,
    Size,
    Symbol,
    Term,
    order,
    rank,
)
from moefuse.torch_internals import operator_name

ANY_ROW = Symbol("any row")
# Ahead of the GEMMs, a layer can do no more than mask, weigh and cast its rows.
_WEIGHING = ("aten::where", "aten::mul", "aten::div", CAST)


class IdCase(NamedTuple):
    """What is assumed of the slot's expert id."""

    low: float
    high: float
    term: Term = EXPERT


class Reader:
    """Has the rules for moving data, for integers and for arithmetic.

    A node of `inside` that has no rule is refused. Any other becomes an `Element`.
    """

    def __init__(self, ids: Node, inside: set[Node], frame: Frame, case: IdCase) -> None:
        self.ids, self.inside, self.frame, self.case = ids, inside, frame, case
        self.read = functools.cache(self._read)

    def _read(self, node: Node, position: Position) -> Term:
        if constant := constant_in(node):
            return stored_in(node, constant)
        if node is self.ids and (expert := self._id_at(position)):
            return expert
        if is_reshape(node):
            return self.read(input_of(node), position)
        try:
            return self._by_rule(node, position) or Element(node, position)
        except Uneven:
            if node in self.inside:
                raise mixing(node) from None
            return Element(node, position)

    def _id_at(self, position: Position) -> Term | None:
        return self.case.term if position is self.frame.slot else None

    def _by_rule(self, node: Node, position: Position) -> Term | None:
        if term := self._index_arithmetic(node, position):
            return term
        dtype, is_inside = value_of(node).dtype, node in self.inside
        if not is_inside and dtype.is_floating_point and self._is_operand(node, position):
            return None
        if term := self._moved(node, position):
            return term
        weighs = dtype.is_floating_point and operator_name(node) in _WEIGHING
        if is_inside or (is_elementwise(node) and (weighs or dtype is torch.bool)):
            return self._elementwise(node, position)
        return None

    def _is_operand(self, node: Node, position: Position) -> bool:
        # With a single slot, sorted rows look just like the tokens' own.
        if self.frame.slots == 1 and operator_name(node) in LOOKUPS:
            if elements_of(node) == elements_of(input_of(node)):
                return False
        return self.frame.is_operand(Element(node, position))

    def _elementwise(self, node: Node, position: Position) -> Term:
        if operator_name(node) == CAST and self.read(input_of(node), position) in (ZERO, ONE):
            return self.read(input_of(node), position)  # a settled mask fits every dtype
        return elementwise(
            node, lambda argument: self._argument(argument, position, sizes_of(node))
        )

    def _argument(self, argument: Any, position: Position, sizes: Sizes) -> Term:
        """Read an argument that broadcasts to these sizes."""
        if not is_tensor(argument):
            return number(argument)
        return self.read(argument, broadcast(position, sizes, argument))

    # Moving data

    def _moved(self, node: Node, position: Position) -> Term | None:
        if source := viewed(node):
            return self.read(source, position_in_source(node, source, position))
        match operator_name(node):
            case "aten::index" if indices := leading_indices(node):
                return self._indexed(node, indices, position)
            case "aten::embedding":
                return self._indexed(node, [input_of(node, 1)], position)
            case "aten::gather" if value_of(node).dim():
                point: list[Term] = [*coordinates(position, sizes_of(node))]
                point[argument_of(node, 1, "dim")] = self.read(input_of(node, 2), position)
                return self._looked_up(input_of(node), point)
        if (write := row_write(node)) and not write.accumulates:
            return self._unsorted(write, position)
        if node.target is operator.getitem and is_sort(sort := input_of(node)):
            return self._sorted(sort, position, wants_indices=bool(node.args[1]))
        return None

    def _indexed(self, node: Node, indices: list[Node], position: Position) -> Term:
        table, sizes = input_of(node), sizes_of(node)
        kept = sizes_of(table)[len(indices) :]
        entries = sizes[: len(sizes) - len(kept)]
        entry, *within = coordinates(position, (product(*entries), *kept))
        chosen = [self._argument(each, entry, entries) for each in indices]
        return self._looked_up(table, [*chosen, *within])

    def _looked_up(self, table: Node, point: list[Term]) -> Term:
        experts = self.frame.experts
        for index, size in zip(point, value_of(table).shape, strict=True):
            if index is EXPERT and not guard_or_false(size == experts):
                raise Refusal(f"expert ids index a tensor that has not {experts} rows", table)
        if EXPERT in point and self.case.low >= experts:
            return UNDEFINED
        sizes = sizes_of(table)
        return self.read(table, flattened([*map(whole, point, sizes)], sizes))

    def _sorted(self, sort: Node, position: Position, wants_indices: bool) -> Term:
        keys = input_of(sort)
        length = elements_of(keys)
        origin = whole(order(sort, bare(position, length)), length)
        if not wants_indices:
            return self.read(keys, origin)
        # Sorting a permutation inverts it.
        held = self.read(keys, whole(ANY_ROW, length))
        return _preimage(held, length, position) or origin

    def _unsorted(self, write: RowWrite, position: Position) -> Term | None:
        """`base[targets] = source`, where that writes each row once."""
        length, *row = sizes = sizes_of(write.base)
        if sizes_of(write.source) != sizes or sizes_of(write.targets)[:1] != (length,):
            return None
        target, column = divide(position, product(*row))
        held = self._target_of(write, whole(ANY_ROW, length), column)
        origin = _preimage(held, length, target)
        return origin and self.read(write.source, join(origin, product(*row), column))

    def _target_of(self, write: RowWrite, row: Position, column: Position) -> Term:
        """The row of the base to which this element of the source goes."""
        if elements_of(write.targets) == elements_of(write.source):
            row = join(row, product(*sizes_of(write.base)[1:]), column)
        return self.read(write.targets, row)

    # Integers

    def _index_arithmetic(self, node: Node, position: Position) -> Term | None:
        """Positions, and the clamps and masks that the assumption on the id settles."""
        if is_arange(node):
            return position
        name, source = operator_name(node).partition("::")[2], node.args[0] if node.args else None
        if not is_tensor(source) or value_of(input_of(node)).dtype not in INDEX_DTYPES:
            return None
        if operator_name(node) == CAST and value_of(node).dtype in EXACT_FOR_IDS:
            return self.read(input_of(node), position)
        if len(node.args) != 2 or is_tensor(node.args[1]):
            return None
        if name == "div" and node.kwargs.get("rounding_mode") is not None:
            dividend, divisor = self.read(input_of(node), position), size_in(node.args[1])
            if isinstance(dividend, Position) and divisor is not None and is_less(0, divisor):
                return divide(dividend, divisor)[0]
        if name in ("clamp_min", "clamp_max", *COMPARISONS):
            return self._settled(name, self.read(input_of(node), position), node.args[1])
        return None

    def _settled(self, name: str, value: Term, limit: Any) -> Term | None:
        if isinstance(value, Constant):
            low = high = value.value
        elif value is EXPERT:
            low, high = self.case.low, self.case.high
        else:
            return None
        bound = number(limit)
        if name in COMPARISONS:
            compare = getattr(operator, name)
            probes = (low, high, min(max(bound.value, low), high))
            answers = {compare(probe, bound.value) for probe in probes}
            return Constant(float(answers.pop())) if len(answers) == 1 else None
        if low < bound.value < high:
            return None
        if name == "clamp_max":
            return value if high <= bound.value else bound
        return value if low >= bound.value else bound


def stored_in(node: Node, constant: Constant) -> Constant:
    """What becomes of a Python number in the node's dtype, rounding aside."""
    if value_of(node).is_floating_point():
        return constant
    return Constant(float((bool if value_of(node).dtype is torch.bool else int)(constant.value)))


def mixing(node: Node) -> Refusal:
    return Refusal(
        f"{label(node)} mixes the rows of different slots, or splits them unevenly", node
    )


def _preimage(held: Term, length: Size, value: Position) -> Position | None:
    """Where a vector holds `value`, if what it holds at any row makes it a permutation."""
    if held is whole(ANY_ROW, length):
        return value
    match bare(held, length) if isinstance(held, Position) else None:
        case Order(sort, row) | Rank(sort, row) as moved if row is ANY_ROW:
            if elements_of(input_of(sort)) == length:
                invert = rank if isinstance(moved, Order) else order
                return whole(invert(sort, bare(value, length)), length)
    return None
