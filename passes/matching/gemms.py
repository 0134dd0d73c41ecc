"""The matrix products that apply a stack of experts' weights."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from torch.fx import Node

from moefuse.passes.matching.positions import ratio, sizes_of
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
        _, first, second = sizes_of(self.stack)
        return ratio(self.depth * self.outputs, first * second)


def is_product(node: Node) -> bool:
    return operator_name(node) in (*PLAIN_PRODUCTS, *_BIASED_PRODUCTS, *GROUPED_GEMMS)


def factors_of(product: Node) -> tuple[Node, Node]:
    first = int(operator_name(product) in _BIASED_PRODUCTS)
    return input_of(product, first), input_of(product, first + 1)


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
        for side, factor in enumerate(factors_of(node)):
            *_, chosen = _origins(factor)
            if operator_name(chosen) == "aten::index" and len(ids := leading_indices(chosen)) == 1:
                if value_of(stack := input_of(chosen)).dim() == 3:
                    return ExpertGemm(node, side, stack, Dispatch.GATHERED, ids[0])
    return None


def dense_gemm(node: Node, down: ExpertGemm | None = None) -> ExpertGemm | None:
    """A product with a whole stack that the graph is given. Most such are no experts at all.

    Tokens can have three dimensions too, so an up projection's stack must fit that of `down`.
    """
    if _is_unscaled_product(node):
        for side in (1, 0):
            if (stack := _given_stack(factors_of(node)[side])) and (not down or _fits(stack, down)):
                return ExpertGemm(node, side, stack, Dispatch.DENSE)
    return None


def _given_stack(factor: Node) -> Node | None:
    origins = list(_origins(factor))
    if origins[-1].op not in ("placeholder", "get_attr"):
        return None
    dtype = value_of(factor).dtype
    stacks = [n for n in origins if value_of(n).dim() == 3 and value_of(n).dtype == dtype]
    return stacks[-1] if stacks else None


def _fits(stack: Node, down: ExpertGemm) -> bool:
    (experts, *matrix), (wanted, first, second) = sizes_of(stack), sizes_of(down.stack)
    width = ratio(first * second, down.outputs) or 0
    return experts == wanted and any(ratio(size, width) for size in matrix)
