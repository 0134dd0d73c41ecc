"""Running a graph's operators while it compiles, on values that are known by then."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from moefuse.passes.matching.positions import elements_of
from moefuse.passes.matching.views import size_in, viewed
from moefuse.passes.nodes import CAST, input_of, is_tensor, value_of
from moefuse.torch_internals import literal_tensor_in, operator_name, outside_any_trace

LARGEST_CONSTANT = 512  # two codes for each value of a byte
_MAKERS = ("prims::iota", "aten::full", "aten::scalar_tensor", "aten::cat")


def acts_on_each_element(node: Node) -> bool:
    name = operator_name(node)
    if name == "aten::view":
        before, after = value_of(input_of(node)).dtype, value_of(node).dtype
        return before != after and before.itemsize == after.itemsize
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return name == CAST or (is_pointwise and is_tensor(node) and not node.is_impure())


def evaluated(node: Node, tensors: Mapping[Node, Tensor]) -> Tensor | None:
    """The node's operator, on the CPU. None if it cannot run on these."""

    def given(argument: Node) -> Any:
        return tensors[argument] if argument in tensors else size_in(argument)

    args, kwargs = map_arg((node.args, dict(node.kwargs)), given)
    on_cpu = {"device": "cpu"} if "device" in kwargs else {}
    try:
        with outside_any_trace():
            result = node.target(*args, **kwargs | on_cpu)  # type: ignore[operator]
    except (RuntimeError, IndexError):
        return None
    return result if result.dtype == value_of(node).dtype else None


class Constants(dict[Node, Tensor | None]):
    """The values of the small tensors that the code spells out, and None for any other."""

    def __missing__(self, node: Node) -> Tensor | None:
        elements = elements_of(node)
        is_small = isinstance(elements, int) and elements <= LARGEST_CONSTANT
        self[node] = self._computed(node) if is_small else None
        return self[node]

    def _computed(self, node: Node) -> Tensor | None:
        if (literal := literal_tensor_in(node)) is not None:
            return literal
        name = operator_name(node)
        if name == "prims::device_put":
            return self[input_of(node)]
        if not (name in _MAKERS or (name and viewed(node)) or acts_on_each_element(node)):
            return None
        given = {each: self[each] for each in node.all_input_nodes if is_tensor(each)}
        known = {each: value for each, value in given.items() if value is not None}
        return evaluated(node, known) if len(known) == len(given) else None
