"""The test of each draft token, and the count of those that pass ahead of the first failure."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moefuse.ir.decoding.step import FLOATS, INTEGERS
from moefuse.passes.decoding import idioms
from moefuse.passes.decoding.distributions import Form, Rows
from moefuse.passes.decoding.draws import drawing_in
from moefuse.passes.decoding.filters import FilterReader, StartAt
from moefuse.passes.decoding.idioms import along_last, beneath_views, name_of, scalar
from moefuse.passes.nodes import Refusal, count, input_of, is_tensor, shape_of, value_of
from moefuse.torch_internals import size_expression

COUNTING = (*INTEGERS, *FLOATS)  # each holds any number of drafts exactly


@dataclass(frozen=True, eq=False)
class Lookup:
    """For each request, the first N of R rows are read at its draft tokens."""

    rows: Rows
    length: Any  # R
    drafts: Node
    count: Any  # N
    wraps: bool = False  # a negative id counts from the end


@dataclass(frozen=True, eq=False)
class Test:
    node: Node  # the comparison
    accepts: bool  # its truth value for a draft that passes
    target: Lookup
    draft: Lookup | None = None
    best: Node | None = None  # a greedy target's argmax
    uniform: Node | None = None
    inclusive: bool = False
    capped: bool = False  # the ratio is at most 1


class AcceptanceReader:
    def __init__(self, filters: FilterReader) -> None:
        self.filters = filters

    def count(self, node: Node) -> Test | None:
        """The test whose leading run the node counts."""
        if not (run := along_last(node, "aten::sum")) or idioms.dtype_of(node) not in COUNTING:
            return None
        run = _flags(run)
        if scanned := along_last(run, "aten::cumprod"):
            test = self.test(scanned, True)
        elif (sums := _where_zero(run)) and (scanned := along_last(sums, "aten::cumsum")):
            test = self.test(scanned, False) if idioms.dtype_of(sums) in COUNTING else None
        else:
            return None
        if not test or not scanned:
            return None
        lengths = {shape_of(each)[-1] for each in (scanned, input_of(node))}
        return test if lengths == {size_expression(test.target.count)} else None

    def test(self, node: Node, accepts: bool) -> Test | None:
        """`accepts` is the node's truth value for a draft that passes."""
        node = _flags(node)
        if name_of(node) in idioms.NEGATIONS and idioms.dtype_of(node.args[0]) is torch.bool:
            return self.test(input_of(node), not accepts)
        if (sides := idioms.difference(node)) and scalar(sides[0]) == 1 and _spans(sides[1], node):
            return self.test(sides[1], not accepts)
        if name_of(node) == ("aten::eq" if accepts else "aten::ne"):
            first, second = node.args
            return self._greedy(node, first, second) or self._greedy(node, second, first)
        if not (order := idioms.ordering(node, accepts)):
            return None
        if not _spans(order.low, node) or not _spans(order.high, node):
            return None
        ratio = beneath_views(order.high, FLOATS)
        uncapped = _uncapped(ratio)
        ratio = beneath_views(uncapped or ratio, FLOATS)
        terms = ratio.args if idioms.is_quotient(ratio) else (ratio,)
        lookups = [self.lookup(term) if _spans(term, node) else None for term in terms]
        target, draft = (*lookups, None)[:2]
        if not target or not all(lookups) or idioms.dtype_of(order.low) not in FLOATS:
            return None
        if draft and not _read_alike(target, draft):
            return None
        ways = dict(inclusive=not order.strict, capped=uncapped is not None)
        return Test(node, accepts, target, draft, None, order.low, **ways)

    def _greedy(self, node: Node, chosen: Any, drafts: Any) -> Test | None:
        if not _spans(chosen, node) or not _spans(drafts, node) or not shape_of(chosen):
            return None
        whole = self.beneath_prefix(chosen, -1)
        best = beneath_views(whole, INTEGERS)
        if (
            not (logits := along_last(best, "aten::argmax"))
            or idioms.dtype_of(drafts) not in INTEGERS
        ):
            return None
        if drawing_in(best):  # the target's tokens are sampled, and that is a step of its own
            return None
        length, drafted = (value_of(each).shape[-1] for each in (whole, chosen))
        lookup = Lookup(Rows(self.filters.source(logits)), length, drafts, drafted)
        return Test(node, name_of(node) == "aten::eq", lookup, best=best)

    def lookup(self, node: Any) -> Lookup | None:
        node = beneath_views(node, FLOATS)
        _equate_requests(node)
        if not (found := _drafts_read_by(node)):
            return None
        drafts, drafted = found
        whole = self.beneath_prefix(input_of(node), -2)
        rows, requests = self.filters.weights(whole), count(shape_of(whole)[:-2])
        settings: Any = filter(is_tensor, rows.settings.values())
        sizes = {count(shape_of(each)) for each in settings}
        if rows.order or rows.form is Form.WEIGHTS or not sizes <= {1, requests}:
            raise StartAt(whole)
        wraps = name_of(node) == "aten::index"
        return Lookup(rows, value_of(whole).shape[-2], beneath_views(drafts), drafted, wraps)

    def beneath_prefix(self, node: Node, dim: int) -> Node:
        """The tensor of which the node holds the first entries along that negative dimension."""
        while node not in self.filters.stops and name_of(node) == "aten::slice":
            if not idioms.is_view(node) and (idioms.span(node, dim) or [None])[0] != 0:
                break
            self.filters.entered.add(node)
            node = input_of(node)
        return node


def _spans(argument: Any, node: Node) -> bool:
    """Whether an argument of the elementwise node is not broadcast."""
    return is_tensor(argument) and count(shape_of(argument)) == count(shape_of(node))


def _flags(node: Node) -> Node:
    return beneath_views(node, (torch.bool, torch.uint8, *COUNTING))


def _where_zero(node: Node) -> Node | None:
    """The counts, none of them negative, that the node compares with zero."""
    if name_of(node) == "aten::eq" and scalar(node.args[1]) == 0 and _spans(node.args[0], node):
        return input_of(node)
    order = idioms.ordering(node)
    is_so = order and scalar(order.high) == int(order.strict) and _spans(order.low, node)
    return order.low if order and is_so else None


def _uncapped(node: Any) -> Node | None:
    if name_of(node) not in ("aten::minimum", "aten::clamp_max"):
        return None
    ratio, cap = sorted(node.args, key=lambda each: scalar(each) == 1)
    return ratio if scalar(cap) == 1 and _spans(ratio, node) else None


def _equate_requests(lookup: Node) -> None:
    """A lookup may read fewer requests than there are, so a dynamic graph has two symbols for them.

    Where they are equal, this guard makes them one.
    """
    if name_of(lookup) in ("aten::gather", "aten::index"):
        requests = value_of(input_of(lookup)).shape[:-2]
        for size, read in zip(requests, value_of(lookup).shape, strict=False):
            guard_or_false(size == read)


def _drafts_read_by(node: Node) -> tuple[Node, Any] | None:
    """The ids at which the node reads one row each, and how many a request has."""
    if name_of(node) not in ("aten::gather", "aten::index") or idioms.dtype_of(node) not in FLOATS:
        return None
    if len(shape := shape_of(input_of(node))) < 2:
        return None
    if name_of(node) == "aten::gather":
        own = shape_of(drafts := input_of(node, 2))
        is_so = idioms.is_last(node, node.args[1]) and own[:-2] == shape[:-2] and own[-1] == 1
        return (drafts, value_of(drafts).shape[-2]) if is_so else None
    indices: Any = node.args[1]
    if len(indices) != len(shape) or idioms.dtype_of(indices[-1]) not in INTEGERS:
        return None
    *requests, place, drafts = indices
    if not idioms.counts_up(place, -1) or not _spans(drafts, node):
        return None
    fits = shape_of(drafts)[-1:] == shape_of(place)[-1:]
    fits = fits and count(shape_of(drafts)[:-1]) == count(shape[:-2])
    for dim, index in enumerate(requests):
        covers = idioms.counts_up(index, dim - len(requests) - 1)
        covers = covers and count(shape_of(index)) == shape[dim]
        fits = fits and (covers or (index is None and shape[dim] == 1))
    return (drafts, value_of(drafts).shape[-1]) if fits else None


def is_same_tensor(first: Node, second: Node) -> bool:
    """A slice that is written twice is two nodes."""
    first, second = beneath_views(first), beneath_views(second)
    is_alike = (
        name_of(first) == name_of(second) == "aten::slice" and first.args[1:] == second.args[1:]
    )
    if is_alike and shape_of(input_of(first)) == shape_of(input_of(second)):
        return is_same_tensor(input_of(first), input_of(second))
    return first is second


def _read_alike(target: Lookup, draft: Lookup) -> bool:
    if size_expression(target.count) != size_expression(draft.count):
        return False
    if not is_same_tensor(target.drafts, draft.drafts):
        return False
    if shape_of(target.rows.source)[-1] != shape_of(draft.rows.source)[-1]:
        reason = "the target and the draft have vocabularies of two sizes: cut or pad one's logits"
        raise Refusal(reason, target.drafts)
    return True
