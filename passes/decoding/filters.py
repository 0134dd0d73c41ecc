"""Read rows backwards through softmax, top-p, top-k and temperature, with a rule for each operator.

A node that no rule enters is the source: the tensor that a step takes as it is.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.decoding import idioms
from moefuse.passes.decoding.bounds import is_positive
from moefuse.passes.decoding.distributions import Form, Rows, TopK, TopP, setting_in
from moefuse.passes.decoding.idioms import name_of, scalar
from moefuse.passes.decoding.masks import MaskReader, unsorting
from moefuse.passes.nodes import (
    CAST,
    Refusal,
    argument_of,
    count,
    input_of,
    shape_of,
    value_of,
)


class StartAt(Exception):
    """One step cannot hold both this node and what follows it: read again with it as a source."""

    def __init__(self, node: Node) -> None:
        self.node = node


class FilterReader:
    def __init__(self, stops: Collection[Node] = ()) -> None:
        self.stops = stops
        self.entered: set[Node] = set()  # each of these could be a stop
        self.refusals: dict[Node, Refusal] = {}  # why a node that filters is a source
        self.known: dict[Node, Rows] = {}
        self.masks = MaskReader(self.read)

    def read(self, node: Node) -> Rows:
        if node not in self.known:
            rows = None
            try:
                if node not in self.stops and idioms.dtype_of(node) in COMPUTE_DTYPES:
                    rows = self._enter(node) if shape_of(node) else None
            except Refusal as refusal:
                self.refusals[node] = refusal
            self.entered.update([node] if rows else [])
            self.known[node] = rows or Rows(node)
        return self.known[node]

    def source(self, node: Node) -> Node:
        """The node, or the tensor that it only views or widens."""
        rows = self.read(node)
        return rows.source if rows == Rows(rows.source) else node

    def weights(self, node: Node) -> Rows:
        """The node as the chances of its tokens."""
        rows = self.read(node)
        return Rows(self.source(node), Form.GIVEN) if rows.form is Form.LOGITS else rows

    def _enter(self, node: Node) -> Rows | None:
        if ranking := idioms.ranking_of(node, 0):
            return self._ranked(ranking)
        arguments: Any = node.args
        match name_of(node):
            case "aten::div":
                return self._divided(node)
            case "aten::where":
                mask, first, second = arguments
                is_first_kept = scalar(first) is None
                kept, fill = (first, second) if is_first_kept else (second, first)
                return self._masked(node, kept, mask, not is_first_kept, fill)
            case "aten::index_put":
                kept, (mask, *others), fill = arguments[:3]
                is_plain = not others and not argument_of(node, 3, "accumulate", False)
                is_mask = is_plain and idioms.dtype_of(mask) is torch.bool
                if is_mask and shape_of(mask) == shape_of(node):
                    return self._masked(node, kept, mask, True, fill)
            case "aten::scatter" | "aten::gather":
                return self._unsorted(node)
            case name if name == CAST:
                return self._cast(node)
            case _ if idioms.is_view(node) and shape_of(input_of(node))[-1:] == shape_of(node)[-1:]:
                return self.read(input_of(node))
        return None

    def _logits(self, node: Node) -> Rows:
        return rows if (rows := self.read(node)).form is Form.LOGITS else Rows(node)

    def _cast(self, node: Node) -> Rows | None:
        if (before := idioms.dtype_of(node.args[0])) not in COMPUTE_DTYPES:
            return None
        rows, after = self.read(input_of(node)), value_of(node).dtype
        if after in (before, torch.float32) or rows.form is not Form.LOGITS:
            return rows
        is_just_scaled = rows.temperature is not None and not (rows.rounding or rows.is_cut)
        return rows.but(rounding=after) if is_just_scaled and not rows.order else None

    def _divided(self, node: Node) -> Rows | None:
        if logits := idioms.softmax_of(node):
            return self._logits(logits).but(form=Form.PROBABILITIES)
        if weights := idioms.normalised(node):
            rows = self.read(weights)
            return None if rows.form is Form.LOGITS else rows.but(form=Form.PROBABILITIES)
        if not idioms.is_quotient(node) or idioms.dtype_of(node.args[0]) not in COMPUTE_DTYPES:
            return None
        logits, temperature = input_of(node), setting_in(node.args[1], node)
        if temperature is None or shape_of(logits) != shape_of(node):
            return None
        if not isinstance(temperature, Node) and not 0 < temperature < math.inf:
            return None
        rounding = None if (dtype := value_of(node).dtype) is torch.float32 else dtype
        return Rows(self.source(logits), temperature=temperature, rounding=rounding)

    def _ranked(self, ranking: Any) -> Rows | None:
        rows = self.read(unranked := input_of(ranking))
        if rows.order:
            raise StartAt(unranked)
        if name_of(ranking) == "aten::sort":
            return rows.but(order=ranking)
        if rows.form is not Form.LOGITS:
            return None
        return _cut(rows, TopK(ranking.args[1], exact=True), unranked).but(order=ranking)

    def _masked(self, node: Node, kept: Any, mask: Any, marks: bool, fill: Any) -> Rows | None:
        if not (found := self.masks.read(mask, marks)):
            return None
        shape, own = shape_of(node), shape_of(mask)
        if idioms.dtype_of(kept) != value_of(node).dtype or shape_of(kept) != shape:
            return None
        if own[-1] != shape[-1] or count(own) not in (count(shape), shape[-1]):
            return None
        rows = self.read(kept)
        is_logits = rows.form is Form.LOGITS
        if (isinstance(found.cut, TopK) and not is_logits) or not found.applies_to(rows, mask):
            return None
        _check_cut(node, rows, found.cut, fill)
        return _cut(rows, found.cut, kept).but(form=Form.LOGITS if is_logits else Form.WEIGHTS)

    def _unsorted(self, node: Node) -> Rows | None:
        ranked, ranking = unsorting(node) or (None, None)
        if not ranked or (rows := self.read(ranked)).order is not ranking:
            return None
        if name_of(ranking) == "aten::topk" and rows.top_k:
            _check_cut(node, rows, rows.top_k, node.args[0])
        return rows.but(order=None)


def _check_cut(node: Node, rows: Rows, cut: TopK | TopP, fill: Any) -> None:
    if scalar(fill) != (wanted := -math.inf if rows.form is Form.LOGITS else 0):
        raise Refusal(f"the tokens that are cut must get the number {wanted}", node)
    if isinstance(cut, TopK) and cut.exact and not is_positive(cut.k):
        raise Refusal("a k below 1 would cut every token: clamp it to at least 1", node)


def _cut(rows: Rows, cut: TopK | TopP, node: Node) -> Rows:
    if not (result := rows.cut_by(cut)):
        raise StartAt(node)
    return result
