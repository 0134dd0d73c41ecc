"""The matrix products that apply a stack of experts' weights."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from torch.fx import Node

from moefuse.passes.matching.packing import is_given, path_to_codes
from moefuse.passes.matching.positions import Sizes, elements_of, product, ratio, sizes_of
from moefuse.passes.matching.views import viewed
from moefuse.passes.nodes import CAST, argument_of, input_of, swaps_last_two, value_of
from moefuse.passes.terms import Size
from moefuse.torch_internals import operator_name

GROUPED_FALLBACK = "transformers::grouped_mm_fallback"
GROUPED_GEMMS = ("aten::_grouped_mm", GROUPED_FALLBACK)
PLAIN_PRODUCTS = ("aten::mm", "aten::bmm")
_BIASED_PRODUCTS = ("aten::addmm", "aten::baddbmm")


class Dispatch(Enum):
    """How a row meets its expert."""

    GROUPED = auto()  # rows are sorted by expert
    GATHERED = auto()  # each slot has a copy of its expert's weights
    DENSE = auto()  # every expert runs on every token


class ExpertGemm(NamedTuple):
    node: Node
    side: int  # of the factor that holds the weights
    stack: Node  # [experts, outputs, inputs], or [experts, inputs, outputs]
    dispatch: Dispatch
    selector: Node | None = None  # each slot's expert, or the row at which each group ends
    table: Node | None = None  # the experts' codes, where `stack` is made of those that slots chose

    @property
    def sizes(self) -> Sizes:
        """The number of experts, and the sizes of a matrix."""
        return sizes_of(self.table or self.stack)[0], *sizes_of(self.stack)[-2:]

    @property
    def casts_its_stack(self) -> bool:
        return value_of(self.stack).dtype != value_of(self.node).dtype

    @property
    def rows(self) -> Node:
        return factors_of(self.node)[1 - self.side]

    @property
    def bias(self) -> Node | None:
        return input_of(self.node) if operator_name(self.node) in _BIASED_PRODUCTS else None

    @property
    def depth(self) -> Size:
        """The length of the sum in each element."""
        return sizes_of(factors_of(self.node)[0])[-1]

    @property
    def outputs(self) -> Size:
        """Those of one expert, unless the experts of an up projection lie side by side."""
        return sizes_of(self.node)[self.side - 2]

    @property
    def experts_summed(self) -> Size | None:
        """An einsum can make a down projection sum over experts as well as over columns."""
        _, first, second = self.sizes
        return ratio(self.depth * self.outputs, first * second)


def is_product(node: Node) -> bool:
    return operator_name(node) in (*PLAIN_PRODUCTS, *_BIASED_PRODUCTS, *GROUPED_GEMMS)


def factors_of(node: Node) -> tuple[Node, Node]:
    first = int(operator_name(node) in _BIASED_PRODUCTS)
    return input_of(node, first), input_of(node, first + 1)


def leading_indices(node: Node) -> list[Node]:
    """The indices of an `index` or `index_put`, if they are positions in its first dimensions."""
    indices: Any = node.args[1]
    are_positions = all(each and value_of(each).dtype.itemsize >= 4 for each in indices)
    return list(indices) if are_positions else []


def _is_unscaled_product(node: Node) -> bool:
    is_ungrouped = operator_name(node) in (*PLAIN_PRODUCTS, *_BIASED_PRODUCTS)
    return is_ungrouped and all(scale == 1 for scale in node.kwargs.values())


def _origins(node: Node | None) -> Iterator[Node]:
    """The node, then what it is a view or a cast of, and so on."""
    while node:
        yield node
        node = input_of(node) if operator_name(node) == CAST else viewed(node)


def sparse_gemm(node: Node) -> ExpertGemm | None:
    if operator_name(node) in GROUPED_GEMMS:
        (rows, matrices), ends = factors_of(node), argument_of(node, 2, "offs")
        if isinstance(ends, Node) and (value_of(rows).dim(), value_of(matrices).dim()) == (2, 3):
            stack = input_of(matrices) if swaps_last_two(matrices) else matrices
            return ExpertGemm(node, 1, stack, Dispatch.GROUPED, ends)
    elif _is_unscaled_product(node):
        found = (gemm for find in (_of_chosen_weights, _of_chosen_codes) for gemm in find(node))
        return min(found, key=lambda gemm: gemm.casts_its_stack, default=None)
    return None


def _ids_of(lookup: Node) -> Node | None:
    if operator_name(lookup) == "aten::index" and len(ids := leading_indices(lookup)) == 1:
        return ids[0]
    return None


def _of_chosen_weights(node: Node) -> Iterator[ExpertGemm]:
    for side, factor in enumerate(factors_of(node)):
        *_, chosen = _origins(factor)
        if (ids := _ids_of(chosen)) and value_of(stack := input_of(chosen)).dim() == 3:
            yield ExpertGemm(node, side, stack, Dispatch.GATHERED, ids)


def _of_chosen_codes(node: Node) -> Iterator[ExpertGemm]:
    """As in `codes[ids] * scales[ids]`. The stack then holds a matrix for each slot."""
    for side, factor in enumerate(factors_of(node)):
        for chosen in path_to_codes(factor):
            if (ids := _ids_of(chosen)) and value_of(table := input_of(chosen)).dim() > 2:
                slots = elements_of(ids)
                stacks = [n for n in _stacks_in(factor) if product(*sizes_of(n)[:-2]) == slots]
                if stack := _first_ungrouped(stacks, node):
                    yield ExpertGemm(node, side, stack, Dispatch.GATHERED, ids, table)


def _stacks_in(factor: Node) -> list[Node]:
    """The origins that could be matrices of the factor's own dtype, the earliest first."""
    dtype, origins = value_of(factor).dtype, reversed([*_origins(factor)])
    return [n for n in origins if value_of(n).dim() > 2 and value_of(n).dtype == dtype]


def _first_ungrouped(stacks: list[Node], gemm: Node) -> Node | None:
    """Weights are often dequantised in the shape of their groups."""
    depth = sizes_of(factors_of(gemm)[0])[-1]
    return min(stacks, key=lambda stack: depth not in sizes_of(stack)[-2:], default=None)


def dense_gemm(node: Node, down: ExpertGemm | None = None) -> ExpertGemm | None:
    """A product with a whole stack that is given, or dequantised. Most such are no experts at all.

    Tokens can have three dimensions too, so an up projection's stack must fit that of `down`.
    """
    if _is_unscaled_product(node):
        for side in (1, 0):
            if (stack := _given_stack(node, side)) and (not down or _fits(stack, down)):
                return ExpertGemm(node, side, stack, Dispatch.DENSE)
    return None


def _given_stack(node: Node, side: int) -> Node | None:
    factor = factors_of(node)[side]
    *_, origin = _origins(factor)
    if not (stacks := [each for each in _stacks_in(factor) if value_of(each).dim() == 3]):
        return None
    if is_given(origin):
        return stacks[0]
    return _first_ungrouped(stacks, node) if path_to_codes(origin) else None


def _fits(stack: Node, down: ExpertGemm) -> bool:
    (experts, *matrix), (wanted, first, second) = sizes_of(stack), down.sizes
    width = ratio(first * second, down.outputs) or 0
    return experts == wanted and any(ratio(size, width) for size in matrix)
