"""The pass: match, plan and replace each layer of experts, and say what became of it."""

import dataclasses
from collections.abc import Iterator

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moefuse.ir.device import check_device_type, describe
from moefuse.ir.options import Options
from moefuse.ir.plan import Plan
from moefuse.ir.spec import MoeSpec, Operands
from moefuse.passes.decoding.fusion import fuse_steps, skip_steps
from moefuse.passes.findings import Finding
from moefuse.passes.growing.epilogues import fuse_epilogue
from moefuse.passes.growing.merging import merge_router
from moefuse.passes.growing.routers import fuse_router
from moefuse.passes.lora.fusion import fuse_linears, skip_linears
from moefuse.passes.matching.matcher import Match, match_region
from moefuse.passes.matching.regions import layers_of, region_of
from moefuse.passes.matching.rewrite import replace
from moefuse.passes.nodes import Refusal, input_of, module_path, source_line, value_of
from moefuse.passes.planner import make_plan
from moefuse.passes.promises import broken_promises, check_earlier_fusions
from moefuse.runtime.operator import MOE, ROUTED_MOE, call_parts, read_plan, read_router


def _origin(node: Node) -> tuple[str, str, str]:
    return "moe", module_path(node), source_line(node)


def _match(gemms: list[Node]) -> Match:
    try:
        return match_region(region_of(gemms))
    except RecursionError:
        raise Refusal("the chain of operators between the GEMMs is too long to read") from None
    except ValueError as past_a_limit:
        raise Refusal(str(past_a_limit)) from None


def _grow(finding: Finding, options: Options) -> Finding:
    """Take in the router ahead of a fused layer, and the epilogue after it."""
    layer, plan, notes = finding.node, finding.plan, list(finding.notes)
    assert layer and isinstance(plan, Plan)
    options = options.for_direct_call(plan.options)
    device = describe(value_of(layer).device, options.arch)
    transposed = not guard_or_false(value_of(input_of(layer, 2)).stride(2) == 1)

    def plan_for(spec: MoeSpec) -> Plan:
        return make_plan(spec, device, options, transposed)

    if options != plan.options:
        layer.update_arg(len(Operands._fields), plan_for(plan.spec).to_json())
    try:
        router = fuse_router(layer, options)
    except (Refusal, RecursionError) as refusal:
        router = None
        notes.append(f"the router stays with Inductor: {refusal}")
    layer = fuse_epilogue(layer, plan.spec, plan_for, notes)
    if options.batch_invariant:
        notes += broken_promises(layer, router)
    return dataclasses.replace(
        finding,
        plan=_plan_of(layer),
        router=read_router(str(router.args[1])) if router else None,
        notes=tuple(notes),
        node=layer,
        router_node=router,
    )


def _plan_of(layer: Node) -> Plan:
    text = layer.args[1] if layer.target is ROUTED_MOE else call_parts(layer.args)[1]
    return read_plan(str(text))


def _merge(findings: list[Finding]) -> Iterator[Finding]:
    """A router that feeds several layers joins the first that can take it."""
    taken: set[Node] = set()
    for finding in findings:
        layer, route = finding.node, finding.router_node
        if layer and route and route not in taken and (merged := merge_router(layer, route)):
            taken.add(route)
            finding = dataclasses.replace(finding, plan=_plan_of(merged), node=merged)
        yield dataclasses.replace(finding, router_node=None) if route in taken else finding


def _already_merged(node: Node) -> Finding:
    plan = _plan_of(node)
    assert plan.wiring
    return Finding(*_origin(node), plan=plan, router=plan.wiring.router, node=node)


def fuse_layers(graph: Graph, options: Options) -> list[Finding]:
    """Rewrite a functional ATen graph in place. Direct calls of the operator are listed too."""
    if options.batch_invariant:
        check_earlier_fusions(graph)
    # First, or a router or an epilogue would take in a branch's sum and leave its products apart.
    linears = fuse_linears(graph, options)
    finished = list(map(_already_merged, graph.find_nodes(op="call_function", target=ROUTED_MOE)))
    findings = [
        Finding(*_origin(node), plan=_plan_of(node), node=node)
        for node in graph.find_nodes(op="call_function", target=MOE)
    ]
    for gemms in layers_of(graph):
        origin, device = _origin(gemms[-1]), value_of(gemms[-1]).device
        try:
            match = _match(gemms)
            check_device_type(device, Refusal)
            plan = make_plan(match.spec, describe(device, options.arch), options, match.transposed)
            node = replace(match, plan)
            findings.append(Finding(*origin, plan=plan, notes=tuple(match.notes), node=node))
        except Refusal as refusal:
            findings.append(Finding(*origin, reason=str(refusal)))
    grown = [_grow(finding, options) if finding.plan else finding for finding in findings]
    return [*finished, *_merge(grown), *linears, *fuse_steps(graph, options)]


def skip_layers(graph: Graph, reason: str) -> list[Finding]:
    experts = [Finding(*_origin(gemms[-1]), reason=reason) for gemms in layers_of(graph)]
    return experts + skip_linears(graph, reason) + skip_steps(graph, reason)
