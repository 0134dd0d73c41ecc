"""The parts of a layer that stay with Inductor, whose rounding may depend on the batch."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from moefuse.passes.builder import live_users
from moefuse.passes.growing.rows import beneath_reshapes
from moefuse.passes.nodes import CAST, input_of, is_reshape, source_line
from moefuse.runtime.operator import ROUTE, ROUTED_MOE, read_plan, read_router, router_parts
from moefuse.torch_internals import operator_name

PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")


def check_earlier_fusions(graph: Graph) -> None:
    """A router that `fuse` has already lifted is not planned again."""
    for operator, read in ((ROUTE, read_router), (ROUTED_MOE, read_plan)):
        for node in graph.find_nodes(op="call_function", target=operator):
            if not read(str(node.args[1])).options.batch_invariant:
                raise ValueError(
                    "this graph was fused without batch_invariant=True: give that option to fuse"
                )


def _products_of(node: Node) -> Iterator[Node]:
    for user in live_users(node):
        if operator_name(user) in PRODUCTS:
            yield user
        elif is_reshape(user) or operator_name(user) == CAST:
            yield from _products_of(user)


def broken_promises(layer: Node, router: Node | None) -> list[str]:
    """Notes for a layer that was asked to be batch-invariant."""
    products = _products_of(beneath_reshapes(input_of(layer)))
    parts = [f"a product of its input at {source_line(product)}" for product in products]
    if router is None and beneath_reshapes(input_of(layer, 1)).op == "call_function":
        parts.insert(0, "its router")
    elif router and not parts and _takes_computed_scores(router):
        parts.append("its router's scores")
    listed = ", and ".join(dict.fromkeys(parts))
    return [f"NOT batch-invariant as a whole: Inductor computes {listed}"] if parts else []


def _takes_computed_scores(router: Node) -> bool:
    operands = router_parts(*router.args)  # type: ignore[arg-type]
    return "x" not in operands and beneath_reshapes(operands["input0"]).op == "call_function"
