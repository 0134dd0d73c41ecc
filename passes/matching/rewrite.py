"""Put the fused operator in the place of a matched region."""

from torch.fx import Node

from moefuse.ir.plan import Plan
from moefuse.passes.builder import Builder, aten, erase_unused, size_arguments
from moefuse.passes.matching.matcher import Match
from moefuse.passes.matching.quantized import build_packed
from moefuse.passes.matching.views import View
from moefuse.passes.matching.weighing import build_weights
from moefuse.passes.nodes import inputs, is_tensor, reach, shape_of
from moefuse.runtime.operator import MOE


def _build_view(build: Builder, view: View) -> Node:
    node, shape, transposed, part = view
    if shape:
        node = build.rows(node, shape[1])
    if transposed:
        node = build.call(aten.permute.default, node, [0, 2, 1])
    if part and len(part) != shape_of(node)[1]:
        node = build.call(aten.slice.Tensor, node, 1, part.start, part.stop, part.step)
    return node


def _erase_idle_bincounts(ids: Node) -> None:
    """A `bincount` waits for the device, and the checks on its length would keep it alive."""
    for counts in ids.graph.find_nodes(op="call_function", target=aten.bincount.default):
        later = reach([counts], lambda node: node.users)
        only_checked = not any(is_tensor(node) or node.op == "output" for node in later)
        if only_checked and ids in reach([counts], inputs):
            for node in sorted(later, reverse=True):
                node.graph.erase_node(node)
            erase_unused(counts)


def replace(match: Match, plan: Plan) -> Node:
    """Gives the operator's node."""
    sizes, build = size_arguments(match.result), Builder(match.result)
    views = match.operands.present().items()
    operands = {name: _build_view(build, view) for name, view in views if name not in match.packed}
    for name, packed in match.packed.items():
        operands |= build_packed(build, name, packed, match.spec)
    operands["x"] = build.cast(operands["x"], match.spec.dtype)
    if match.weights:
        experts = match.spec.experts
        operands["weights"] = build_weights(build, match.weights, operands["ids"], experts)
    if match.scalars:
        operands["scalars"] = build.gather_scalars(match.scalars)
    extras = [[operands[name] for name in plan.spec.extra_operands]] if match.packed else []
    given = map(operands.get, match.operands._fields)
    fused = result = build.call(MOE, *given, plan.to_json(), *extras)
    if shape_of(fused) != shape_of(match.result):
        result = build.call(aten.reshape.default, fused, sizes)
    if match.addend:
        result = build.call(aten.add.Tensor, result, match.addend)
    match.result.replace_all_uses_with(result)
    erase_unused(match.result)
    _erase_idle_bincounts(match.operands.ids.node)
    return fused
