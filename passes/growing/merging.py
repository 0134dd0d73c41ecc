"""Merge a fused router and the layer that it feeds into `torch.ops.moefuse.routed_moe`."""

import operator

from torch.fx import Node

from moefuse.ir.wiring import Wiring
from moefuse.passes.builder import Builder, erase_unused, hoist, live_users
from moefuse.passes.growing.rows import beneath_reshapes
from moefuse.passes.nodes import is_reshape, reach, shape_of
from moefuse.passes.planner import with_router
from moefuse.runtime.operator import ROUTED_MOE, call_parts, read_plan, read_router, router_parts


def _unreshaped(node: Node) -> Node:
    """The node beneath reshapes that cancel."""
    beneath = beneath_reshapes(node)
    return beneath if shape_of(beneath) == shape_of(node) else node


def _readers(node: Node) -> set[Node]:
    """Those that use the node or a reshape of it."""
    users = live_users(node)
    return {each for user in users for each in (_readers(user) if is_reshape(user) else [user])}


def merge_router(layer: Node, route: Node) -> Node | None:
    """Gives the new node, or None if more than the layer's ids and weights wait for the router."""
    given, text, extras = call_parts(layer.args)
    operands: dict[str, Node] = given.present() | extras
    outputs: dict[Node, int] = {user: user.args[1] for user in route.users}  # type: ignore[misc]
    wired = {
        name: outputs[source]
        for name in ("ids", "weights")
        if name in operands and (source := _unreshaped(operands[name])) in outputs
    }
    waiting = set(reach([route], lambda node: node.users, stop=lambda node: node > layer))
    if "ids" not in wired or any(operands[name] in waiting for name in operands.keys() - wired):
        return None

    results = {node: index for node, index in outputs.items() if _readers(node) - {layer}}
    inputs = router_parts(*route.args)  # type: ignore[arg-type]
    wiring = Wiring(
        read_router(str(route.args[1])),
        wired["ids"],
        wired.get("weights"),
        tuple(results.values()),
        shares_x="x" in inputs and _is_same(inputs["x"], operands["x"]),
    )
    plan = with_router(read_plan(text), wiring)
    operands = {wiring.names[name]: node for name, node in inputs.items()} | operands
    build = Builder(layer)
    ordered = [operands[name] for name in plan.operand_shapes(0)]
    merged = build.call(ROUTED_MOE, ordered, plan.to_json())
    replacements = [build.call(operator.getitem, merged, n) for n in range(1 + len(results))]
    layer.replace_all_uses_with(replacements[0])
    for old, new in zip(results, replacements[1:], strict=True):
        hoist(new, min(old.users))
        old.replace_all_uses_with(new)
    erase_unused(layer, *outputs)
    return merged


def _is_same(first: Node, second: Node) -> bool:
    same_shape = shape_of(first) == shape_of(second)
    return same_shape and beneath_reshapes(first) is beneath_reshapes(second)
