"""Expert ids: where they come from, and the sort and the counts that feed a grouped GEMM."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moefuse.passes.arithmetic import constant_in, number
from moefuse.passes.matching.gemms import Dispatch, ExpertGemm
from moefuse.passes.matching.positions import elements_of, product, sizes_of
from moefuse.passes.matching.sums import accumulation
from moefuse.passes.nodes import (
    CAST,
    Refusal,
    argument_of,
    input_of,
    is_reshape,
    is_tensor,
    value_of,
)
from moefuse.passes.terms import ONE, ZERO, Constant, Size
from moefuse.torch_internals import operator_name

INDEX_DTYPES = (torch.int64, torch.int32)
EXACT_FOR_IDS = (*INDEX_DTYPES, torch.float32)


def is_sort(node: Node) -> bool:
    """Whether the node sorts a vector in ascending order."""
    if operator_name(node) != "aten::sort":
        return False
    descending = node.kwargs.get("descending") or any(node.args[2:])
    return value_of(input_of(node)).dim() == 1 and not descending


def is_arange(node: Node) -> bool:
    is_iota = operator_name(node) == "prims::iota" and value_of(node).dtype in EXACT_FOR_IDS
    return is_iota and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)


def _beneath_casts(node: Node) -> Node:
    """Counts and masks keep their values in these dtypes."""
    while is_reshape(node) or (
        operator_name(node) == CAST and value_of(node).dtype in EXACT_FOR_IDS
    ):
        node = input_of(node)
    return node


def filling_of(node: Node) -> Constant | None:
    return constant_in(_beneath_casts(node))


class Count(NamedTuple):
    """How often each expert occurs among `ids`."""

    ids: Node
    highest: float  # ids up to this one count towards the last expert, and later ones to none


def count_behind(ends: Node, experts: int) -> Count:
    """The count in `ends = count.cumsum(0)`."""
    running = _beneath_casts(ends)
    if operator_name(running) == "aten::cumsum" and sizes_of(running) == sizes_of(ends):
        counts = _beneath_casts(input_of(running))
        if count := _count_in(counts, experts):
            if all(value_of(n).dtype in EXACT_FOR_IDS for n in (running, counts, count.ids)):
                return count
    raise Refusal(
        "the offsets of a grouped GEMM are not the running count of each expert's slots: "
        "use `histc(ids, experts, 0, experts - 1).cumsum(0)`",
        ends,
    )


def _count_in(counts: Node, experts: int) -> Count | None:
    ids = None
    match operator_name(counts):
        case "aten::histc":
            bins, low, high = (number(each).value for each in (*counts.args, 0, 0, 0)[1:4])
            if (bins, low) == (experts, 0) and high in (experts - 1, experts):
                # The last bin is closed, and a range of 0 to 0 stands for that of the values.
                return Count(input_of(counts), high or float("inf"))
        case "aten::bincount" if argument_of(counts, 1, "weights") is None:
            ids = input_of(counts)
        case "aten::sum":
            ids = _one_hot_sum(counts, experts)
        case _ if (write := accumulation(counts)) and sizes_of(counts) == (experts,):
            values = [filling_of(write.base), filling_of(write.source)]
            ids = write.targets if values == [ZERO, ONE] else None
    return Count(ids, experts - 1) if ids else None


def one_hot(node: Node) -> tuple[Node, Node] | None:
    """The ids and the range in `ids == arange(n)`."""
    if operator_name(node) == "aten::eq" and is_tensor(node.args[1]):
        for side in (0, 1):
            if is_arange(_beneath_casts(classes := input_of(node, side))):
                return input_of(node, 1 - side), classes
    return None


def _one_hot_sum(counts: Node, experts: int) -> Node | None:
    """The ids in `one_hot(ids, experts)`, summed over all but its last dimension."""
    mask, sizes = _beneath_casts(input_of(counts)), sizes_of(input_of(counts))
    if not (pair := one_hot(mask)):
        return None
    ids, classes = pair
    keeps_last = not {-1, len(sizes) - 1} & {*(argument_of(counts, 1, "dim") or [-1])}
    lasts = {*sizes[-1:], *sizes_of(classes)[-1:], elements_of(classes), elements_of(counts)}
    is_outer = elements_of(mask) == product(elements_of(ids), experts)
    return ids if keeps_last and is_outer and lasts == {experts} else None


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
            ids = input_of(ids)
        elif not is_reshape(ids) and not _is_in_sorted_order(ids):
            return
        ids = input_of(ids)


def _is_in_sorted_order(node: Node) -> bool:
    """As in `ids[ids.argsort()]`."""
    match operator_name(node), node.args[1:]:
        case ("aten::index", ([Node() as order],)) | ("aten::gather", (_, Node() as order)):
            return order.target is operator.getitem and is_sort(input_of(order))
    return False


def earliest_ids(ids: Node, experts: int) -> Node:
    """The earliest node that holds these ids. It is a guess, which reading then proves."""
    *_, ids = _lineage(ids, experts)
    if value_of(ids).is_floating_point():
        raise Refusal("expert ids must be integers", ids)
    return ids


def selected_ids(gemm: ExpertGemm, experts: int) -> Node:
    assert gemm.selector
    grouped = gemm.dispatch is Dispatch.GROUPED
    ids = count_behind(gemm.selector, experts).ids if grouped else gemm.selector
    return earliest_ids(ids, experts)


def distinct_choices(ids: Node, experts: int) -> Size | None:
    """If the ids are valid by construction, the length of the runs in which they all differ."""
    if operator_name(ids) == "aten::select":
        return 1 if distinct_choices(input_of(ids), experts) else None
    is_cut = operator_name(ids) == "aten::slice"  # any part of a ranking will do
    source = input_of(ids) if is_cut else ids
    if source.target is operator.getitem and source.args[1] == 1:
        source = input_of(source)
    elif operator_name(source) != "aten::argmax":
        return None
    match operator_name(source):
        case "aten::argmax" | "aten::max":
            dim, choices = argument_of(source, 1, "dim"), 1
        case "aten::topk":
            dim, choices = argument_of(source, 2, "dim", -1), sizes_of(ids)[-1]
        case "aten::sort":
            dim, choices = argument_of(source, 1, "dim", -1), sizes_of(ids)[-1]
        case _:
            return None
    scores = value_of(input_of(source))
    along_rows = dim in (-1, scores.dim() - 1)
    return choices if along_rows and guard_or_false(scores.shape[-1] <= experts) else None
