"""Guess that a tensor is made of quantised weights. Reading it then proves or refutes the guess."""

import functools

import torch
from torch.fx import Node

from moefuse.passes.matching.constants import acts_on_each_element
from moefuse.passes.matching.views import LOOKUPS, viewed
from moefuse.passes.nodes import input_of, is_tensor, reach, value_of
from moefuse.torch_internals import operator_name

RIGHT_SHIFTS = ("aten::__rshift__", "aten::bitwise_right_shift")
FARTHEST_CODES = 24  # in nodes; a search with no end would walk the whole residual stream
_MOVERS = (
    *LOOKUPS,
    "aten::cat",
    "aten::constant_pad_nd",
    "aten::copy",
    "aten::slice_scatter",
    "aten::select_scatter",
)


def is_given(node: Node) -> bool:
    """Whether it is an input of the graph, or a view of one."""
    while source := viewed(node):
        node = source
    return node.op in ("placeholder", "get_attr")


def holds_bytes(node: Node) -> bool:
    return value_of(node).itemsize == 1 and value_of(node).dtype is not torch.bool


def path_to_codes(weights: Node) -> tuple[Node, ...]:
    """Back to an input that holds bytes, or words that are shifted. Empty if there is none."""

    @functools.cache
    def search(node: Node, steps: int, is_shifted: bool) -> tuple[Node, ...]:
        if (is_shifted or holds_bytes(node)) and value_of(node).dim() > 1 and is_given(node):
            return (node,)
        is_shifted |= operator_name(node) in RIGHT_SHIFTS
        paths = (search(each, steps - 1, is_shifted) for each in (_sources(node) if steps else ()))
        return next(((node, *path) for path in paths if path), ())

    return search(weights, FARTHEST_CODES, False)


def stored_tensors(weights: Node, ids: Node | None) -> list[Node]:
    """The inputs of the graph that are dequantised into these weights."""
    if not path_to_codes(weights):
        return []
    return sorted(filter(is_given, reach([weights], lambda node: {*_sources(node)} - {ids})))


def _sources(node: Node) -> list[Node]:
    if source := viewed(node):
        return [source]
    name = operator_name(node)
    if name in LOOKUPS and all(value_of(each).dim() < 3 for each in node.all_input_nodes[1:]):
        return [input_of(node)]  # a lookup by expert or by token, and not by code
    follows = name in _MOVERS or acts_on_each_element(node)
    return [each for each in node.all_input_nodes if follows and is_tensor(each)]
