"""Choosing a token at random: `multinomial`, or the best quotient of weight and noise."""

import contextlib
from typing import NamedTuple

from torch.fx import Graph, Node

from moefuse.ir.decoding.step import FLOATS
from moefuse.passes.builder import Builder, aten, erase_impure, size_arguments
from moefuse.passes.decoding import idioms
from moefuse.passes.decoding.idioms import name_of, scalar
from moefuse.passes.nodes import Refusal, input_of, is_tensor, shape_of, value_of


class Drawing(NamedTuple):
    node: Node
    weights: Node
    noise: Node | None = None  # else the node is a `multinomial`


def drawing_in(node: Node) -> Drawing | None:
    if name_of(node) == "aten::multinomial":
        if scalar(node.args[1]) != 1:
            raise Refusal("a step draws one token for each row: set num_samples to 1", node)
        if node.kwargs.get("generator") is not None:
            raise Refusal(
                "a step draws from torch's own generator: call ops.sample with yours", node
            )
        return Drawing(node, input_of(node))
    quotient = idioms.along_last(node, "aten::argmax")
    if not quotient or not idioms.is_quotient(quotient):
        return None
    weights, noise = input_of(quotient), quotient.args[1]
    if not is_tensor(noise) or not isinstance(noise, Node):
        return None
    is_paired = shape_of(weights) == shape_of(noise) and idioms.dtype_of(weights) in FLOATS
    return Drawing(node, weights, noise) if is_paired else None


def detach_uniform_draws(graph: Graph) -> None:
    """`rand_like(ratio)` reads only a shape, but would seem to wait for the test that it feeds."""
    for node in graph.find_nodes(op="call_function", target=aten.rand_like.default):
        if (value := value_of(node)).is_contiguous():
            with contextlib.suppress(Refusal):
                sizes, where = size_arguments(node, 0), dict(dtype=value.dtype, device=value.device)
                node.replace_all_uses_with(Builder(node).call(aten.rand.default, sizes, **where))
                erase_impure(node)
