"""Read a layer that runs every expert on every token, and keeps a few by a mask.

A token's ids all differ, so its sum over experts is one over its slots plus one over the experts
that it did not choose. The region is read once for each kind, and the second must vanish.
"""

from torch.fx import Node

from moefuse.passes.arithmetic import is_elementwise
from moefuse.passes.frame import Frame
from moefuse.passes.gemms import leading_indices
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
from moefuse.passes.plumbing import one_hot
from moefuse.passes.positions import (
    flattened,
    join,
    product,
    sizes_of,
    variables_of,
    whole,
)
from moefuse.passes.reader import IdCase, Reader
from moefuse.passes.regions import Ending, Region
from moefuse.passes.sums import addends_of
from moefuse.passes.terms import EXPERT, ONE, ZERO, Position, Size, Symbol, Term, apply
from moefuse.passes.views import broadcasts, size_in
from moefuse.passes.zeros import vanishes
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


class _MaskReader(Reader):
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
        term = self._marked(node, position) or super()._by_rule(node, position)
        name, is_float = operator_name(node), value_of(node).is_floating_point()
        if not term and name == CAST and self.read(input_of(node), position) in (ZERO, ONE):
            return self.read(input_of(node), position)
        return term or (
            self._elementwise(node, position) if is_float and is_elementwise(node) else None
        )

    def _over_choices(self, node: Node, position: Position) -> Term | None:
        """A sum over the token's choices, to which only the slot's own can add."""
        if self.frame.top_k != 1 and not vanishes(self._addend(node, position, self.other_choice)):
            return None
        own = self._addend(node, position, self.frame.choice)
        return own if value_of(node).is_floating_point() or own in (ZERO, ONE) else None

    def _marked(self, node: Node, position: Position) -> Term | None:
        """`base[token, ids[token, choice]] = source[token, choice]`, or the same with `+=`."""
        frame, name, sizes = self.frame, operator_name(node), sizes_of(node)
        if position is not frame.score or sizes[-1] != frame.experts:
            return None
        if name in ("aten::scatter", "aten::scatter_add") and not node.kwargs:
            _, dim, ids, source = node.args
            entries, adds = (*sizes[:-1], frame.top_k), name == "aten::scatter_add"
            shaped = [
                each for each in node.all_input_nodes if each in (ids, source) and is_tensor(each)
            ]
            if dim not in (-1, len(sizes) - 1) or any(sizes_of(n) != entries for n in shaped):
                return None
        elif name == "aten::index_put" and len(indices := leading_indices(node)) == len(sizes):
            *rows, ids = indices
            entries, source = sizes_of(indices[-1]), node.args[2]
            adds = argument_of(node, 3, "accumulate", False)
            if product(*entries) != frame.slots or not self._are_tokens(rows, entries, sizes[:-1]):
                return None
        else:
            return None
        if self._argument(ids, frame.slot, entries) is not self.case.term:
            return None
        base = self.read(input_of(node), position)
        if self.case.term is not EXPERT:
            return base
        value = self._argument(source, frame.slot, entries)
        if not value_of(node).is_floating_point() and value not in (ZERO, ONE):
            return None
        return apply("add", base, value) if adds and base is not ZERO else value

    def _are_tokens(
        self, rows: list[Node], entries: tuple[Size, ...], sizes: tuple[Size, ...]
    ) -> bool:
        """Whether these indices, which broadcast to the ids, give each slot its token."""
        if not all(broadcasts(sizes_of(each), entries) for each in rows):
            return False
        point = [self._argument(each, self.frame.slot, entries) for each in rows]
        return flattened([*map(whole, point, sizes)], sizes) is self.frame.token
