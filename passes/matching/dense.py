"""Read a layer that runs every expert on every token, and keeps a few by a mask.

A token's ids all differ, so its sum over experts is one over its slots plus one over the experts
that it did not choose. The region is read once for each kind, and the second must vanish.
"""

from typing import Any, NamedTuple

from torch.fx import Node

from moefuse.passes.arithmetic import is_elementwise
from moefuse.passes.matching.frame import Frame
from moefuse.passes.matching.gemms import leading_indices
from moefuse.passes.matching.plumbing import one_hot
from moefuse.passes.matching.positions import (
    Sizes,
    flattened,
    join,
    product,
    sizes_of,
    variables_of,
    whole,
)
from moefuse.passes.matching.reader import IdCase
from moefuse.passes.matching.regions import Ending, Region
from moefuse.passes.matching.summand import LayerReader
from moefuse.passes.matching.sums import addends_of
from moefuse.passes.matching.views import broadcasts, size_in
from moefuse.passes.matching.zeros import vanishes
from moefuse.passes.nodes import (
    CAST,
    Refusal,
    argument_of,
    consumers_of,
    input_of,
    is_tensor,
    reach,
    value_of,
)
from moefuse.passes.terms import EXPERT, ONE, ZERO, Position, Symbol, Term, apply
from moefuse.torch_internals import operator_name

OTHER_CHOICE = Symbol("another of the token's choices")
OTHER_EXPERT = Symbol("one of the token's ids that is not this expert")


def dense_summand(region: Region, ending: Ending, frame: Frame) -> Term:
    """What a chosen expert adds."""

    def summand(own_id: Term) -> Term:
        case = IdCase(0, frame.experts - 1, own_id)
        return _MaskReader(region, ending, frame, case).summand(frame.expert)

    chosen = summand(EXPERT)
    if frame.top_k != frame.experts and not vanishes(summand(OTHER_EXPERT)):
        raise Refusal(
            "every expert runs on every token, and those that a token did not choose may add "
            "more than zero: multiply their outputs by weights that are scattered into zeros",
            ending.result,
        )
    return chosen


class _Marking(NamedTuple):
    """`base[token, ids] = values`, or the same with `+=`. There is one entry for each slot."""

    ids: Node
    values: Any  # a tensor that broadcasts to the ids, or a number
    adds: bool


class _MaskReader(LayerReader):
    """The expert is the slot's own if the case gives it that id, and else none of the token's."""

    def __init__(self, region: Region, ending: Ending, frame: Frame, case: IdCase) -> None:
        super().__init__(region, ending, frame, case)
        self.routed = reach([region.ids], consumers_of, lambda node: node >= ending.result)
        self.other_choice = whole(OTHER_CHOICE, frame.top_k)

    def _id_at(self, position: Position) -> Term | None:
        is_other = position is join(self.frame.token, self.frame.top_k, self.other_choice)
        return super()._id_at(position) or (OTHER_EXPERT if is_other else None)

    def _is_routing(self, node: Node, position: Position) -> bool:
        """Whether the element may tell a chosen expert from the others."""
        return node in self.routed and node not in self.inside and EXPERT in variables_of(position)

    def _is_operand(self, node: Node, position: Position) -> bool:
        return not self._is_routing(node, position) and super()._is_operand(node, position)

    def _by_rule(self, node: Node, position: Position) -> Term | None:
        if not self._is_routing(node, position):
            return super()._by_rule(node, position)
        if pair := one_hot(node):
            expert, label = (self._argument(each, position, sizes_of(node)) for each in pair)
            if label is self.frame.expert and expert in (EXPERT, OTHER_EXPERT):
                return ONE if expert is EXPERT else ZERO
        if size_in(addends_of(node)) == self.frame.top_k:
            return self._over_choices(node, position)
        if position is self.frame.score and (marking := self._marking(node)):
            return self._marked(node, marking)
        if term := super()._by_rule(node, position):
            return term
        if operator_name(node) == CAST and self.read(input_of(node), position) in (ZERO, ONE):
            return self._elementwise(node, position)
        computes = value_of(node).is_floating_point() and is_elementwise(node)
        return self._elementwise(node, position) if computes else None

    def _over_choices(self, node: Node, position: Position) -> Term | None:
        """A sum over the token's choices, to which only the slot's own can add."""
        if self.frame.top_k != 1 and not vanishes(self._addend(node, position, self.other_choice)):
            return None
        return _held_by(node, self._addend(node, position, self.frame.choice))

    def _marking(self, node: Node) -> _Marking | None:
        name, sizes = operator_name(node), sizes_of(node)
        if name in ("aten::scatter", "aten::scatter_add") and not node.kwargs:
            marking = _Marking(input_of(node, 2), node.args[3], name == "aten::scatter_add")
            entries = sizes_of(marking.ids)
            by_token = node.args[1] in (-1, len(sizes) - 1) and entries[:-1] == sizes[:-1]
            by_token &= not is_tensor(marking.values) or sizes_of(marking.values) == entries
        elif name == "aten::index_put" and len(indices := leading_indices(node)) == len(sizes):
            marking = _Marking(indices[-1], node.args[2], argument_of(node, 3, "accumulate", False))
            entries = sizes_of(marking.ids)
            by_token = self._picks_own_token(indices[:-1], entries, sizes[:-1])
        else:
            return None
        shaped = (product(*entries), sizes[-1]) == (self.frame.slots, self.frame.experts)
        by_token &= shaped and product(*sizes[:-1]) == self.frame.tokens
        by_id = by_token and self.read(marking.ids, self.frame.slot) is self.case.term
        return marking if by_id else None

    def _picks_own_token(self, indices: list[Node], entries: Sizes, sizes: Sizes) -> bool:
        if not all(broadcasts(sizes_of(each), entries) for each in indices):
            return False
        point = [self._argument(each, self.frame.slot, entries) for each in indices]
        return flattened([*map(whole, point, sizes)], sizes) is self.frame.token

    def _marked(self, node: Node, marking: _Marking) -> Term | None:
        base = self.read(input_of(node), self.frame.score)
        if self.case.term is not EXPERT:
            return base
        value = self._argument(marking.values, self.frame.slot, sizes_of(marking.ids))
        adds = marking.adds and base is not ZERO
        return _held_by(node, apply("add", base, value) if adds else value)


def _held_by(node: Node, term: Term) -> Term | None:
    """Terms compute in floats, so another dtype is trusted with a mask and no more."""
    return term if value_of(node).is_floating_point() or term in (ZERO, ONE) else None
