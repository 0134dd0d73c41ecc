"""A layer's sizes, its arbitrary slot, and the parts that a tensor can play for that slot."""

import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moefuse.passes.matching.gemms import Dispatch
from moefuse.passes.matching.plumbing import distinct_choices
from moefuse.passes.matching.positions import (
    Uneven,
    divide,
    elements_of,
    join,
    product,
    ratio,
    sizes_of,
    span,
    variables_of,
    whole,
)
from moefuse.passes.matching.regions import Ending, Region
from moefuse.passes.matching.sums import accumulation, addends_of
from moefuse.passes.matching.views import size_in
from moefuse.passes.nodes import Refusal, value_of
from moefuse.passes.terms import (
    COLUMN,
    EXPERT,
    INPUT,
    OUTPUT,
    SLOT,
    Constant,
    Element,
    Position,
    Size,
    Term,
)


class Per(Enum):
    """A tensor that holds one number for each of these can go into the routing weights."""

    LAYER = auto()
    SLOT = auto()
    TOKEN = auto()
    TOKEN_AND_EXPERT = auto()
    EXPERT = auto()


class Row(NamedTuple):
    """`reshape(-1, width)[row, columns]`, for a row that the context gives."""

    width: int
    columns: range


@dataclass(frozen=True)
class Frame:
    tokens: Size
    top_k: Size  # a guard only once the layer has matched, since a wrong guess could be T
    experts: int
    width: int
    out_features: int

    @functools.cached_property
    def slots(self) -> Size:
        return product(self.tokens, self.top_k)

    @functools.cached_property
    def slot(self) -> Position:
        return whole(SLOT, self.slots)

    @functools.cached_property
    def token(self) -> Position:
        return divide(self.slot, self.top_k)[0]

    @functools.cached_property
    def choice(self) -> Position:
        return divide(self.slot, self.top_k)[1]

    @functools.cached_property
    def expert(self) -> Position:
        return whole(EXPERT, self.experts)

    @functools.cached_property
    def score(self) -> Position:
        """The slot's place in a matrix of tokens by experts."""
        return join(self.token, self.experts, self.expert)

    def factor_kind(self, element: Element) -> Per | None:
        if elements_of(element.node) == 1:
            return Per.LAYER
        places = (self.slot, self.token, self.score, self.expert)
        kinds = zip((Per.SLOT, Per.TOKEN, Per.TOKEN_AND_EXPERT, Per.EXPERT), places, strict=True)
        return next((kind for kind, place in kinds if place is element.position), None)

    def is_operand(self, element: Element) -> bool:
        """Whether the fused layer could take the tensor as it is."""
        # An id that a clamp has settled is a constant.
        settled = (each for each in variables_of(element.position) if isinstance(each, Constant))
        expert = whole(next(settled, EXPERT), self.experts)
        parts = ((self.token, INPUT), (expert, COLUMN), (expert, OUTPUT))
        return bool(self.factor_kind(element)) or any(row_in(element, *part) for part in parts)


def row_in(element: Element, row: Position, column: Term) -> Row | None:
    """How the element runs along `row` of a matrix as `column` runs, if it does."""
    strides = [stride for digit, stride in element.position.strides if digit.value is not column]
    width = strides[0] if strides else elements_of(element.node)
    if len(strides) > 1 or not isinstance(width, int):
        return None
    try:
        found, within = divide(element.position, width)
    except Uneven:
        return None
    columns = span(within, column)
    return Row(width, columns) if found is row and columns else None


def frame_of(region: Region, ending: Ending) -> Frame:
    """The guards here say that two counts are equal, which leaves the token count itself free."""
    down, ids, result = region.down, region.ids, ending.result
    (experts, first, second), out_features = down.sizes, down.outputs
    if 0 in (elements_of(ids), first, second):
        raise Refusal("the layer has no tokens, or no weights: there is nothing to fuse")
    width, addends = ratio(first * second, out_features), _addends(region, ending)
    top_k = distinct_choices(ids, experts) if down.dispatch is Dispatch.DENSE else addends
    if not isinstance(width, int) or not isinstance(out_features, int):
        raise Refusal("only a part of the down projection is used: slice the stack itself", result)
    if top_k and _has_one_row_for_each(result, out_features, ids, top_k):
        if tokens := ratio(elements_of(ids), top_k):
            return Frame(tokens, top_k, experts, width, out_features)
    raise Refusal("the sum after the experts is not one over each token's slots", result)


def _addends(region: Region, ending: Ending) -> Size | None:
    if not ending.sums:
        return 1
    if ending.result is region.down.node:
        return region.down.experts_summed
    if not accumulation(ending.result):
        return size_in(addends_of(ending.result))
    ids, rows = value_of(region.ids), value_of(ending.result).shape[0]
    if ids.dim() > 1 and not ratio(elements_of(region.ids), sizes_of(ending.result)[0]):
        guard_or_false(ids.numel() == rows * ids.shape[-1])  # if so, two symbols become one
    return ratio(elements_of(region.ids), sizes_of(ending.result)[0])


def _has_one_row_for_each(result: Node, width: int, ids: Node, top_k: Size) -> bool:
    if isinstance(top_k, int):
        return guard_or_false(value_of(result).numel() * top_k == value_of(ids).numel() * width)
    return product(elements_of(result), top_k) == product(elements_of(ids), width)
