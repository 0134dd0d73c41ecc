"""Find the mask by which a dense layer keeps a few of its experts, and the ids behind it."""

from torch.fx import Node

from moefuse.passes.matching.gemms import is_product, leading_indices
from moefuse.passes.matching.plumbing import distinct_choices, earliest_ids, one_hot
from moefuse.passes.matching.positions import elements_of, sizes_of
from moefuse.passes.nodes import Refusal, input_of, inputs, reach
from moefuse.passes.terms import Size
from moefuse.torch_internals import operator_name


def mask_of(gemms: list[Node], total: Node, experts: Size) -> Node | None:
    """The last node ahead of the layer's sum that picks among its experts."""

    def picks(node: Node) -> bool:
        if operator_name(node) == "aten::topk":
            return sizes_of(input_of(node))[-1:] == (experts,)
        if pair := one_hot(node):
            return elements_of(pair[1]) == experts
        return _ids_in(node) is not None and sizes_of(node)[-1:] == (experts,)

    def stop(node: Node) -> bool:
        is_earlier = is_product(node) and node not in gemms and experts not in sizes_of(node)
        return is_earlier or picks(node)

    return max(filter(picks, reach([total], inputs, stop)), default=None)


def _ids_in(mask: Node) -> Node | None:
    match operator_name(mask):
        case "aten::scatter" | "aten::scatter_add":
            return input_of(mask, 2)
        case "aten::index_put" if indices := leading_indices(mask):
            return indices[-1]
    pair = one_hot(mask)
    return pair[0] if pair else None


def masking_ids(gemms: list[Node], total: Node, experts: int) -> Node:
    mask = mask_of(gemms, total, experts)
    ids = _ids_in(mask) if mask else None
    if not ids or not distinct_choices(ids := earliest_ids(ids, experts), experts):
        raise Refusal(
            "every expert runs on every token, and nothing proves that a token keeps top_k "
            "different ones: scatter the indices of a `topk` that is in the same graph",
            mask,
        )
    return ids
