"""Read a region backwards, to find what it computes for one arbitrary slot.

A term comes out only if every node on the way has a rule here. So a term is a proof about every
input, where a numeric probe would miss the clamps and branches that it never reached.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from moefuse.ir.formula import COMPARISONS
from moefuse.passes.arithmetic import constant_in, elementwise, is_elementwise, number
from moefuse.passes.frame import Frame
from moefuse.passes.gemms import (
    GROUPED_FALLBACK,
    Dispatch,
    ExpertGemm,
    factors_of,
    leading_indices,
)
from moefuse.passes.nodes import (
    CAST,
    Refusal,
    first_accepted,
    input_of,
    is_reshape,
    is_tensor,
    label,
    reach,
    value_of,
)
from moefuse.passes.plumbing import EXACT_FOR_IDS, INDEX_DTYPES, count_behind, is_arange, is_sort
from moefuse.passes.positions import (
    Uneven,
    bare,
    coordinates,
    divide,
    elements_of,
    flattened,
    join,
    product,
    sizes_of,
    span,
    whole,
)
from moefuse.passes.regions import Ending, Region
from moefuse.passes.sums import RowWrite, accumulation, reduced_dim, row_write
from moefuse.passes.terms import (
    COLUMN,
    EXPERT,
    INPUT,
    ONE,
    OUTPUT,
    SLOT,
    UNDEFINED,
    ZERO,
    Constant,
    Element,
    Order,
    Position,
    Product,
    Rank,
    Size,
    Symbol,
    Term,
    apply,
    order,
    rank,
)
from moefuse.passes.views import broadcast, position_in_source, size_in, viewed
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
    def __init__(self, region: Region, ending: Ending, frame: Frame, case: IdCase) -> None:
        self.region, self.ending, self.frame, self.case = region, ending, frame, case
        self.inside = region.inside(ending.result)
        self.gemms = {gemm.node: gemm for gemm in (*region.ups, region.down)}
        self.stacks = {gemm.stack for gemm in self.gemms.values()}
        self.read = functools.cache(self._read)

    def summand(self, which: Position) -> Term:
        """One of the values that the layer adds up for the slot's token."""
        result, frame = self.ending.result, self.frame
        column = whole(OUTPUT, frame.out_features)
        position = join(frame.token, frame.out_features, column)
        try:
            if not self.ending.sums:
                return self.read(result, position)
            if write := accumulation(result):
                return self._scattered(write, column)
            if gemm := self.gemms.get(result):
                return self._part_of_product(gemm, position, which)
            return self._addend(result, position, which)
        except Uneven:
            raise _mixing(result) from None

    def _read(self, node: Node, position: Position) -> Term:
        if constant := constant_in(node):
            return constant
        if node is self.region.ids and (expert := self._id_at(position)):
            return expert
        if node in self.stacks:
            return Element(node, position)
        if is_reshape(node):
            return self.read(input_of(node), position)
        try:
            return self._by_rule(node, position) or Element(node, position)
        except Uneven:
            if node in self.inside:
                raise _mixing(node) from None
            return Element(node, position)

    def _id_at(self, position: Position) -> Term | None:
        return self.case.term if position is self.frame.slot else None

    def _by_rule(self, node: Node, position: Position) -> Term | None:
        if gemm := self.gemms.get(node):
            return self._product(gemm, position, whole(self._summed_by(gemm), gemm.depth))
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
        return self.frame.is_operand(Element(node, position))

    def _elementwise(self, node: Node, position: Position) -> Term:
        if operator_name(node) == CAST and self.read(input_of(node), position) in (ZERO, ONE):
            return self.read(input_of(node), position)  # a settled mask fits every dtype
        return elementwise(
            node, lambda argument: self._argument(argument, position, sizes_of(node))
        )

    def _argument(self, argument: Any, position: Position, sizes: tuple[Size, ...]) -> Term:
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
                point[_dim_of(node)] = self.read(input_of(node, 2), position)
                return self._looked_up(input_of(node), point)
        if (write := row_write(node)) and not write.accumulates:
            return self._unsorted(write, position)
        if node.target is operator.getitem and is_sort(sort := input_of(node)):
            return self._sorted(sort, position, wants_indices=bool(node.args[1]))
        return None

    def _indexed(self, node: Node, indices: list[Node], position: Position) -> Term:
        table, sizes = input_of(node), sizes_of(node)
        kept = sizes_of(table)[len(indices) :]
        entry, *within = coordinates(position, (0, *kept))
        chosen = [self._argument(each, entry, sizes[: len(sizes) - len(kept)]) for each in indices]
        return self._looked_up(table, [*chosen, *within])

    def _looked_up(self, table: Node, point: list[Term]) -> Term:
        sizes = sizes_of(table)
        for index, size in zip(point, sizes, strict=True):
            if index is EXPERT and not self._is_one_for_each_expert(table, size):
                experts = self.frame.experts
                raise Refusal(f"expert ids index a tensor that has not {experts} rows", table)
            if index is EXPERT and self.case.low >= self.frame.experts:
                return UNDEFINED
        return self.read(table, flattened([*map(whole, point, sizes)], sizes))

    def _is_one_for_each_expert(self, table: Node, size: Size) -> bool:
        symbolic = (each for each in value_of(table).shape if size_in(each) == size)
        return int(next(symbolic)) == self.frame.experts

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
            is_size = divisor is not None and (divisor > 0) == True  # noqa: E712
            return (
                divide(dividend, divisor)[0] if isinstance(dividend, Position) and is_size else None
            )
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

    # Sums

    def _addend(self, node: Node, position: Position, which: Position) -> Term:
        """One of the values in an element of a reduction or of a matrix product."""
        dim = reduced_dim(node)
        if dim is None:
            places = _factor_positions(node, position, which)
            return apply("mul", *map(self.read, factors_of(node), places))
        length, *later = sizes_of(input_of(node))[dim:]
        outer, inner = divide(position, product(*later))
        addend = self.read(input_of(node), join(join(outer, length, which), product(*later), inner))
        if operator_name(node) == "aten::mean":
            return apply("div", addend, int(value_of(input_of(node)).shape[dim]))
        return addend

    def _scattered(self, write: RowWrite, column: Position) -> Term:
        """The slot's row of the source, if each row is a slot's and goes to its token."""
        frame, width = self.frame, self.frame.out_features
        astray = Refusal(
            "the experts' outputs are not each added to their own token's row: "
            "scatter them by `order // top_k`",
            self.ending.result,
        )
        if elements_of(write.source) != product(frame.slots, width) or write.base in self.inside:
            raise astray
        if elements_of(write.targets) not in (frame.slots, elements_of(write.source)):
            raise astray

        def added(row: Position) -> Term:
            if self._target_of(write, row, column) is not frame.token:
                raise astray
            return self.read(write.source, join(row, width, column))

        integers = reach([write.targets], _integer_inputs, is_sort)
        sorts = [
            n for n in sorted(integers) if is_sort(n) and elements_of(input_of(n)) == frame.slots
        ]
        rows = [whole(rank(sort, SLOT), frame.slots) for sort in sorts]
        return first_accepted(added, [*rows, frame.slot])

    # Expert GEMMs

    def _summed_by(self, gemm: ExpertGemm) -> Term:
        return COLUMN if gemm is self.region.down else INPUT

    def _part_of_product(self, gemm: ExpertGemm, position: Position, which: Position) -> Term:
        """One expert's share of a product that sums over experts and columns, in either order."""
        if gemm.bias or not (experts := gemm.experts_summed):
            raise _mixing(gemm.node)
        column = whole(COLUMN, self.frame.width)
        orders = [join(which, self.frame.width, column), join(column, experts, which)]
        return first_accepted(functools.partial(self._product, gemm, position), orders)

    def _product(self, gemm: ExpertGemm, position: Position, summed: Position) -> Term:
        node, factors = gemm.node, factors_of(gemm.node)
        if value_of(gemm.stack).dtype != value_of(node).dtype:
            raise Refusal("the weights are cast on each call: store them in that dtype", node)
        if sizes_of(gemm.stack)[0] != self.frame.experts:
            raise Refusal("the projections differ in their numbers of experts", node)
        if gemm.dispatch is Dispatch.GROUPED:
            row, column = coordinates(position, sizes_of(node))
            group = self._group_of(gemm, row)
            if not isinstance(group, Position):
                return group
            places = (
                join(row, gemm.depth, summed),
                flattened([group, summed, column], sizes_of(factors[1])),
            )
        else:
            places = _factor_positions(node, position, summed)
        weight = self.read(factors[gemm.side], places[gemm.side])
        vector = self.read(gemm.rows, places[1 - gemm.side])
        if UNDEFINED in (weight, vector):
            return UNDEFINED
        term = self._projection(gemm, weight, vector)
        if gemm.bias:
            return apply("add", term, self._argument(gemm.bias, position, sizes_of(node)))
        return term

    def _projection(self, gemm: ExpertGemm, weight: Term, vector: Term) -> Product:
        """The sum of `weight * vector`, if the weight runs along one row of one expert's matrix."""
        if isinstance(weight, Element) and weight.node is gemm.stack:
            sizes = sizes_of(gemm.stack)
            expert, *point = coordinates(weight.position, sizes)
            is_down = gemm is self.region.down
            length = self.frame.width if is_down else gemm.depth
            for dim in (1, 0):
                if sizes[1 + dim] == length and point[dim] is whole(self._summed_by(gemm), length):
                    if columns := span(point[1 - dim], OUTPUT if is_down else COLUMN):
                        return Product(gemm.stack, dim == 0, expert, columns, vector)
                    raise Refusal(_UNEVEN_COLUMNS, gemm.node)
        raise Refusal(f"{label(gemm.node)} is not one product of a matrix for each slot", gemm.node)

    def _group_of(self, gemm: ExpertGemm, row: Position) -> Term:
        """The group that holds `row`. A row that is in none has its value instead."""
        frame, node, place = self.frame, gemm.node, bare(row, self.frame.slots)
        assert gemm.selector
        count = count_behind(gemm.selector, frame.experts)
        # Sorted or not, the same ids give the same count.
        counted = (self.read(count.ids, each) for each in (frame.slot, row))
        group = next(
            (each for each in counted if each is EXPERT or isinstance(each, Constant)), None
        )
        if isinstance(place, Rank) and place.position is SLOT:
            keys = input_of(place.sort)
            in_order = self.read(keys, frame.slot) in (group, self.case.term)
            is_sorted = in_order and elements_of(keys) == frame.slots
        elif not (is_sorted := frame.slots == 1 and row is frame.slot):
            raise Refusal("the results of a grouped GEMM do not return to their own slots", node)
        if not group or not is_sorted or elements_of(count.ids) != frame.slots:
            raise Refusal("a grouped GEMM's rows are not sorted by the ids that it counts", node)
        low, high = (group.value,) * 2 if isinstance(group, Constant) else self.case[:2]
        if high < 0:
            return UNDEFINED  # a negative id sorts first, uncounted, and shifts every group
        if low > count.highest:
            return ZERO if operator_name(node) == GROUPED_FALLBACK else UNDEFINED
        return whole(
            Constant(frame.experts - 1.0) if low >= frame.experts else group, frame.experts
        )


_UNEVEN_COLUMNS = "gate and up must each be evenly spaced columns of a projection"


def _mixing(node: Node) -> Refusal:
    return Refusal(
        f"{label(node)} mixes the rows of different slots, or splits them unevenly", node
    )


def _dim_of(node: Node) -> int:
    dim = node.args[1]
    assert isinstance(dim, int)
    return dim


def _integer_inputs(node: Node) -> list[Node]:
    inputs = node.all_input_nodes
    return [
        each for each in inputs if not is_tensor(each) or not value_of(each).is_floating_point()
    ]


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


def _factor_positions(
    node: Node, position: Position, summed: Position
) -> tuple[Position, Position]:
    """The elements of a matrix product's factors that meet in one term of its sum."""
    *batch, row, column = coordinates(position, sizes_of(node))
    left, right = map(sizes_of, factors_of(node))
    return flattened([*batch, row, summed], left), flattened([*batch, summed, column], right)
