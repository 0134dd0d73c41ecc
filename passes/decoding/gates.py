"""Telling a sampler's filter from a router's or an attention's, which may be spelled alike."""

from torch.fx import Node

from moefuse.passes.decoding.idioms import dtype_of, name_of, ranking_of
from moefuse.passes.nodes import consumers_of, count, inputs, reach, shape_of, value_of
from moefuse.passes.promises import PRODUCTS
from moefuse.torch_internals import size_hint

MOST_EXPERTS = 1024
LAYERS = (
    *PRODUCTS,
    "aten::_grouped_mm",
    "moefuse::moe",
    "moefuse::routed_moe",
    "moefuse::lora_linear",
)


def _is_discrete(node: Node) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and not dtype.is_floating_point


def _weighs(node: Node) -> bool:
    if name_of(node) != "aten::mul":
        return name_of(node) in LAYERS
    factors = [each for each in inputs(node) if dtype_of(each) and not _is_discrete(each)]
    return len({count(shape_of(each)) for each in factors} - {1}) > 1


def _chooses(node: Node) -> bool:
    """Whether it is a top-k whose indices do more than put its values back."""
    indices = [user for user in node.users if ranking_of(user, 1)]
    users = {name_of(user) for each in indices for user in consumers_of(each)}
    return name_of(node) == "aten::topk" and not users <= {"aten::scatter"}


def is_gate(filtered: Node) -> bool:
    """By what the rows are used for. Their width counts only where the graph does not show that."""
    later = reach([filtered], consumers_of, lambda node: _is_discrete(node) or _weighs(node))
    if any(map(_weighs, later)):
        return True
    if (
        "moefuse::step" in map(name_of, later)
        or size_hint(value_of(filtered).shape[-1]) > MOST_EXPERTS
    ):
        return False
    earlier = reach([filtered], inputs, lambda node: name_of(node) in LAYERS)
    if "aten::cumsum" in map(name_of, earlier):  # top-p
        return False
    return any(name_of(node) in LAYERS or _chooses(node) for node in earlier)
