"""The sort and the histogram that feed a grouped GEMM, and the expert ids behind them."""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from moefuse.passes.arithmetic import number
from moefuse.passes.nodes import CAST, Refusal, input_of, is_reshape, is_tensor, value_of
from moefuse.passes.regions import ExpertGemm
from moefuse.torch_internals import operator_name

INDEX_DTYPES = (torch.int64, torch.int32)
EXACT_FOR_IDS = (*INDEX_DTYPES, torch.float32)


def is_sort(node: Node) -> bool:
    """Whether the node sorts a vector in ascending order."""
    if operator_name(node) != "aten::sort":
        return False
    descending = node.kwargs.get("descending") or any(node.args[2:])
    return value_of(input_of(node)).dim() == 1 and not descending


def _beneath_casts(node: Node) -> Node:
    while is_reshape(node) or (
        operator_name(node) == CAST and value_of(node).dtype in EXACT_FOR_IDS
    ):
        node = input_of(node)
    return node


def counted_ids(ends: Node, experts: int) -> Node:
    """The `ids` in `ends = cumsum(histc(ids, experts, 0, experts - 1))`."""
    running = _beneath_casts(ends)
    if operator_name(running) == "aten::cumsum" and value_of(running).dim() == 1:
        histogram = _beneath_casts(input_of(running))
        exact = value_of(running).dtype in EXACT_FOR_IDS
        if exact and operator_name(histogram) == "aten::histc":
            bins, low, high = (number(each).value for each in (*histogram.args, 0, 0, 0)[1:4])
            ids = input_of(histogram)
            if (bins, low, high) == (experts, 0, experts - 1) and value_of(
                ids
            ).dtype in EXACT_FOR_IDS:
                return ids
    raise Refusal(
        "the offsets of a grouped GEMM are not `histc(ids, experts, 0, experts - 1).cumsum(0)`",
        ends,
    )


def _lineage(ids: Node, experts: int) -> Iterator[Node]:
    """The node, then each earlier one that holds the same valid ids, in any order."""
    while True:
        yield ids
        name = operator_name(ids)
        if name in ("aten::clamp_min", "aten::clamp_max") and not is_tensor(ids.args[1]):
            bound = number(ids.args[1]).value
            if bound > 0 if name == "aten::clamp_min" else bound < experts - 1:
                return
        elif name == CAST:
            from_integers = value_of(input_of(ids)).dtype in INDEX_DTYPES
            if not from_integers or value_of(ids).dtype not in EXACT_FOR_IDS:
                return
        elif ids.target is operator.getitem and ids.args[1] == 0 and is_sort(input_of(ids)):
            yield (ids := input_of(ids))
        elif name == "aten::index" and (sort := _by_sorted_order(ids)):
            yield sort
        elif not is_reshape(ids):
            return
        ids = input_of(ids)


def _by_sorted_order(index: Node) -> Node | None:
    """The sort in `ids[ids.argsort()]`."""
    match index.args[1]:
        case [Node(target=operator.getitem, args=(Node() as sort, 1))] if is_sort(sort):
            return sort
    return None


def is_sorted(ids: Node, experts: int) -> bool:
    return any(map(is_sort, _lineage(ids, experts)))


def expert_ids(gemm: ExpertGemm) -> Node:
    """The earliest node that holds the GEMM's ids. It is a guess, which reading then proves."""
    experts = gemm.sizes[0]
    *_, ids = _lineage(
        counted_ids(gemm.selector, experts) if gemm.grouped else gemm.selector, experts
    )
    if value_of(ids).is_floating_point():
        raise Refusal("expert ids must be integers", ids)
    return ids
