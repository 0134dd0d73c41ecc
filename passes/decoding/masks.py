"""Which tokens a mask marks: those past the k best, or those past a share of the probability."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from moefuse.ir.decoding.step import FLOATS, INTEGERS
from moefuse.passes.decoding import idioms
from moefuse.passes.decoding.distributions import Form, Rows, Setting, TopK, TopP, bare, setting_in
from moefuse.passes.decoding.idioms import Ordering, beneath_views, name_of, scalar, span
from moefuse.passes.nodes import Refusal, count, input_of, is_tensor, shape_of, value_of

SHIFT = (
    "shift the mask by one place and clear its first, or subtract the probabilities from the sums"
)


class Mask(NamedTuple):
    cut: TopK | TopP
    rows: Rows | None  # that it was measured on; None if it only counts places
    counts_own: bool = False  # a token's own probability is part of the mass ahead of it
    is_stale: bool = False  # a shift has left the first place as it was

    def applies_to(self, rows: Rows, node: Node) -> bool:
        """It is refused if it is a filter's mask, and a step would cut other tokens."""
        if self.rows is None:
            return rows.order is not None and idioms.is_descending(rows.order)
        if self.rows.but(form=rows.form) != rows:
            raise Refusal("the mask was measured on other logits than those that it cuts", node)
        if self.counts_own or self.is_stale:
            raise Refusal(f"top-p would cut the token that passes p: {SHIFT}", node)
        if isinstance(self.cut, TopP) and not _keeps_best(self.cut):
            raise Refusal("top-p may cut every token: clear the mask at the best one", node)
        return True


class MaskReader:
    """`marks` is the truth value of the tokens that are cut."""

    def __init__(self, rows_in: Callable[[Node], Rows]) -> None:
        self.rows_in = rows_in

    def read(self, node: Any, marks: bool) -> Mask | None:
        name = name_of(node)
        if name in idioms.NEGATIONS:
            return self.read(node.args[0], not marks)
        if name and idioms.is_view(node) and shape_of(node) == shape_of(input_of(node)):
            return self.read(node.args[0], marks)
        if name == "aten::slice_scatter" and _fills(node.args[1], node):
            return self.read(node.args[1], marks)
        if name in ("aten::slice_scatter", "aten::select_scatter"):
            return self._overwritten(node, marks)
        if unsorted := unsorting(node):
            return self._unsorted(*unsorted, marks)
        if not (order := idioms.ordering(node, marks)):
            return None
        return (
            self._past_kth(node, order)
            or self._past_place(node, order)
            or self._past_mass(node, order)
        )

    def _unsorted(self, ranked: Node, sort: Node, marks: bool) -> Mask | None:
        if name_of(sort) != "aten::sort" or not (mask := self.read(ranked, marks)):
            return None
        rows = self.rows_in(input_of(sort))
        if mask.rows is None:
            return mask._replace(rows=rows) if idioms.is_descending(sort) else None
        return mask._replace(rows=mask.rows.but(order=None)) if mask.rows.order is sort else None

    def _overwritten(self, node: Node, marks: bool) -> Mask | None:
        """Top-p spares the best tokens, or moves its mask by one place."""
        mask = self.read(whole := input_of(node), marks)
        if not mask or not isinstance(cut := mask.cut, TopP) or not (mask.rows and mask.rows.order):
            return None
        for size in (value_of(node).shape[-1], *node.args[3:]):  # `min_tokens` is a constant
            idioms.fixed(size or 0, node)
        if not (written := span(node, -1)):
            raise Refusal("the mask of top-p is changed for some rows only", node)
        (start, stop), width = written, shape_of(node)[-1]
        starts_at_best = stop == width if cut.high_ids_first else start == 0
        if starts_at_best and scalar(part := node.args[1]) == (not marks):
            spared = max(cut.min_tokens, int(stop - start))
            cut = dataclasses.replace(cut, min_tokens=spared)
            return mask._replace(cut=cut, is_stale=mask.is_stale and not spared)
        part = beneath_views(node.args[1])
        part = beneath_views(part.args[1]) if name_of(part) == "aten::copy" else part
        is_shift = (start, stop) == (1, width) and span(part, -1) == (0, width - 1)
        if is_shift and mask.counts_own and beneath_views(input_of(part)) is beneath_views(whole):
            spared = cut.min_tokens and cut.min_tokens + 1
            return Mask(dataclasses.replace(cut, min_tokens=spared), mask.rows, is_stale=not spared)
        raise Refusal("the mask of top-p is changed other than to spare the best tokens", node)

    def _past_kth(self, node: Node, order: Ordering) -> Mask | None:
        logits, least = order.low, idioms.unexpanded(order.high)
        if not _fills(logits, node) or not idioms.is_column(least, node):
            return None
        if not (found := _kth(beneath_views(least))):
            return None
        ranking, k = found
        rows, ranked = self.rows_in(logits), self.rows_in(input_of(ranking))
        if rows.form is not Form.LOGITS:
            return None  # rounding gives probabilities ties that their logits lack
        if not order.strict:
            raise Refusal("top-k would cut the k-th token too: cut only lower logits", node)
        if ranked.order or rows.but(order=None) != ranked:
            raise Refusal("the k-th logit is that of another tensor than the one it cuts", node)
        return Mask(TopK(k, exact=False), rows)

    def _past_place(self, node: Node, order: Ordering) -> Mask | None:
        places, k = idioms.unexpanded(order.high), setting_in(order.low, node)
        if not idioms.counts_up(places, -1) or shape_of(places)[-1] != shape_of(node)[-1]:
            return None
        is_whole = idioms.dtype_of(k) in INTEGERS if is_tensor(k) else _is_integer(k)
        return (
            Mask(TopK(k, exact=True), None)
            if k is not None and is_whole and not order.strict
            else None
        )

    def _past_mass(self, node: Node, order: Ordering) -> Mask | None:
        for sums, bound, falls in ((order.high, order.low, True), (order.low, order.high, False)):
            if not _fills(sums, node) or not (found := self._mass(sums)):
                continue
            (rows, counts_own), p = found, setting_in(bound, node)
            assert rows.order
            if p is None or idioms.is_descending(rows.order) != falls or not (falls or counts_own):
                raise Refusal("this bound on the running sum is not top-p's", node)
            cut = TopP(p if falls else _complement(p, node), order.strict, not falls)
            return Mask(cut, rows, counts_own and falls)
        return None

    def _mass(self, node: Node) -> tuple[Rows, bool] | None:
        """Running sums of sorted probabilities, and whether each holds its token's own."""
        sums, own = idioms.difference(node) or (node, None)
        probabilities = idioms.along_last(sums, "aten::cumsum")
        if not probabilities or idioms.dtype_of(sums) not in FLOATS or not _fills(sums, node):
            return None
        rows = self.rows_in(probabilities)
        if own is not None and not (_fills(own, node) and self.rows_in(own) == rows):
            return None
        return (rows, own is None) if rows.order and rows.form is Form.PROBABILITIES else None


def unsorting(node: Any) -> tuple[Node, Node] | None:
    """What the node puts back in the tokens' own order, and the sort or top-k that it undoes."""
    name = name_of(node)
    if name not in ("aten::scatter", "aten::gather") or not idioms.is_last(node, node.args[1]):
        return None
    index, ranked = node.args[2], node.args[3 if name == "aten::scatter" else 0]
    if name == "aten::gather":
        inverse = idioms.ranking_of(index, 1)
        index = input_of(inverse) if inverse and not idioms.is_descending(inverse) else None
    ranking = idioms.ranking_of(index, 1)
    if not ranking or node.kwargs or len(node.args) > 4 or not _fills(ranked, index):
        return None
    return (ranked, ranking) if _fills(input_of(ranking), node) else None


def _fills(argument: Any, node: Node) -> bool:
    return is_tensor(argument) and shape_of(argument) == shape_of(node)


def _is_integer(k: Any) -> bool:
    return isinstance(k.meta["val"] if isinstance(k, Node) else k, int | torch.SymInt)


def _keeps_best(cut: TopP) -> bool:
    if cut.min_tokens:
        return True
    if isinstance(cut.p, Node):
        return cut.inclusive and not cut.high_ids_first
    return cut.p > 0 or (cut.p == 0 and cut.inclusive and not cut.high_ids_first)


def _complement(bound: Setting, node: Node) -> Setting:
    if not isinstance(bound, Node):
        return 1 - bound
    one, p = idioms.difference(bound) or (None, None)
    if one is None or scalar(one) != 1:
        raise Refusal("after an ascending sort, compare the running sum with `1 - p`", node)
    return bare(p)


def _kth(node: Any) -> tuple[Node, Any] | None:
    """The ranking of which the node is the k-th best value, and k."""
    if ranking := idioms.ranking_of(node, 0):  # it has one value for each row
        return ranking, 1
    if name_of(node) not in ("aten::select", "aten::slice", "aten::index", "aten::gather"):
        return None
    ranked = input_of(node)
    while idioms.is_view(ranked) and _fills(ranked.args[0], ranked):
        ranked = input_of(ranked)
    if not (ranking := idioms.ranking_of(ranked, 0)):
        return None
    width, falls = shape_of(ranked)[-1], idioms.is_descending(ranking)
    if name_of(node) == "aten::gather":
        sides: Any = idioms.difference(beneath_views(node.args[2])) or (None, None)
        k, offset = sides if falls else reversed(sides)
        is_kth = is_tensor(k) and count(shape_of(k)) == count(shape_of(node))
        is_kth = is_kth and idioms.is_last(node, node.args[1])
        is_kth = is_kth and scalar(offset) == (1 if falls else width)
        return (ranking, beneath_views(k, INTEGERS)) if is_kth else None
    if (place := _place_taken(node, width)) is None:
        return None
    if name_of(ranking) == "aten::topk" and place == width - 1:
        return ranking, ranking.args[1]
    k = place + 1 if falls else width - place
    return (ranking, int(k)) if k.is_number else None


def _place_taken(node: Any, width: Any) -> Any:
    if name_of(node) != "aten::index":
        return (span(node, -1) or [None])[0]
    *others, index = node.args[1]
    is_last = not any(others) and len(others) == len(shape_of(input_of(node))) - 1
    return width - 1 if is_last and scalar(index) == -1 else None
