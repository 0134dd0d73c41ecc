"""Read a layer from its sum, through its expert GEMMs, to find what one slot adds."""

import functools

from torch.fx import Node

from moefuse.passes.matching.frame import Frame
from moefuse.passes.matching.gemms import (
    GROUPED_FALLBACK,
    Dispatch,
    ExpertGemm,
    factors_of,
)
from moefuse.passes.matching.plumbing import count_behind, is_sort
from moefuse.passes.matching.positions import (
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
from moefuse.passes.matching.reader import IdCase, Reader, mixing
from moefuse.passes.matching.regions import Ending, Region
from moefuse.passes.matching.sums import RowWrite, accumulation, reduced_dim
from moefuse.passes.nodes import (
    Refusal,
    first_accepted,
    input_of,
    is_tensor,
    label,
    reach,
    value_of,
)
from moefuse.passes.terms import (
    COLUMN,
    EXPERT,
    INPUT,
    OUTPUT,
    SLOT,
    UNDEFINED,
    ZERO,
    Constant,
    Element,
    Position,
    Product,
    Rank,
    Term,
    apply,
    rank,
)
from moefuse.torch_internals import operator_name


class LayerReader(Reader):
    def __init__(self, region: Region, ending: Ending, frame: Frame, case: IdCase) -> None:
        super().__init__(region.ids, region.inside(ending.result), frame, case)
        self.down, self.ending = region.down, ending
        self.gemms = {gemm.node: gemm for gemm in (*region.ups, region.down)}
        self.stacks = {gemm.stack: gemm for gemm in self.gemms.values()}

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
            raise mixing(result) from None

    def _read(self, node: Node, position: Position) -> Term:
        if not (gemm := self.stacks.get(node)):
            return super()._read(node, position)
        if not (gemm.table and gemm.selector):
            return Element(node, position)
        # That it is made of the chosen expert's tensors alone is proved when its format is read.
        experts, matrix = gemm.sizes[0], product(*gemm.sizes[1:])
        slot, within = divide(position, matrix)
        expert = self.read(gemm.selector, slot)
        if expert is EXPERT and self.case.low >= experts:
            return UNDEFINED
        return Element(node, join(whole(expert, experts), matrix, within))

    def _by_rule(self, node: Node, position: Position) -> Term | None:
        if gemm := self.gemms.get(node):
            return self._product(gemm, position, whole(self._summed_by(gemm), gemm.depth))
        return super()._by_rule(node, position)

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
        return COLUMN if gemm is self.down else INPUT

    def _part_of_product(self, gemm: ExpertGemm, position: Position, which: Position) -> Term:
        """One expert's share of a product that sums over experts and columns, in either order."""
        if gemm.bias or not (experts := gemm.experts_summed):
            raise mixing(gemm.node)
        column = whole(COLUMN, self.frame.width)
        orders = [join(which, self.frame.width, column), join(column, experts, which)]
        return first_accepted(functools.partial(self._product, gemm, position), orders)

    def _product(self, gemm: ExpertGemm, position: Position, summed: Position) -> Term:
        node, factors = gemm.node, factors_of(gemm.node)
        if gemm.casts_its_stack:
            raise Refusal("the weights are cast on each call: store them in that dtype", node)
        if gemm.sizes[0] != self.frame.experts:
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
            sizes = gemm.sizes
            expert, *point = coordinates(weight.position, sizes)
            is_down = gemm is self.down
            length = self.frame.width if is_down else gemm.depth
            for dim in (1, 0):
                if sizes[1 + dim] == length and point[dim] is whole(self._summed_by(gemm), length):
                    if columns := span(point[1 - dim], OUTPUT if is_down else COLUMN):
                        return Product(gemm.stack, dim == 0, expert, columns, vector)
                    raise Refusal(
                        "gate and up must each be evenly spaced columns of a projection", gemm.node
                    )
        raise Refusal(f"{label(gemm.node)} is not one product of a matrix for each slot", gemm.node)

    def _group_of(self, gemm: ExpertGemm, row: Position) -> Term:
        """The position of the expert whose group holds `row`, or the value of a row in none."""
        assert gemm.selector
        experts = self.frame.experts
        count = count_behind(gemm.selector, experts)
        expert = self._counted_id(gemm.node, count.ids, row)
        low, high = (expert.value,) * 2 if isinstance(expert, Constant) else self.case[:2]
        if high < 0:
            return UNDEFINED  # a negative id sorts first, uncounted, and shifts every group
        if low > count.highest:
            return ZERO if operator_name(gemm.node) == GROUPED_FALLBACK else UNDEFINED
        return whole(Constant(experts - 1.0) if low >= experts else expert, experts)

    def _counted_id(self, gemm: Node, counted: Node, row: Position) -> Term:
        """The slot's id as it was counted, if `row` is its rank among all the counted ids."""
        slot, slots = self.frame.slot, self.frame.slots
        match bare(row, slots):
            case Rank(sort, position) if position is SLOT:
                keys = input_of(sort)
            case _ if slots == 1:
                keys = counted
            case _:
                raise Refusal(
                    "the results of a grouped GEMM do not return to their own slots", gemm
                )
        if elements_of(keys) == elements_of(counted) == slots:
            for place in (slot, row):  # sorted or not, the same ids give the same counts
                expert = self.read(counted, place)
                if expert is EXPERT or isinstance(expert, Constant):
                    if self.read(keys, slot) in (expert, self.case.term):
                        return expert
        raise Refusal("a grouped GEMM's rows are not sorted by the ids that it counts", gemm)


def _integer_inputs(node: Node) -> list[Node]:
    inputs = node.all_input_nodes
    return [
        each for each in inputs if not is_tensor(each) or not value_of(each).is_floating_point()
    ]


def _factor_positions(
    node: Node, position: Position, summed: Position
) -> tuple[Position, Position]:
    """The elements of a matrix product's factors that meet in one term of its sum."""
    *batch, row, column = coordinates(position, sizes_of(node))
    left, right = map(sizes_of, factors_of(node))
    return flattened([*batch, row, summed], left), flattened([*batch, summed, column], right)
