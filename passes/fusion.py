"""The pass: match, plan and replace each layer of experts, and say what became of it."""

import dataclasses
from dataclasses import dataclass, field

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moefuse.ir.device import describe
from moefuse.ir.options import Options
from moefuse.ir.plan import Plan
from moefuse.ir.router import Router
from moefuse.ir.spec import MoeSpec, Operands
from moefuse.passes.growing.epilogues import fuse_epilogue
from moefuse.passes.growing.routers import fuse_router
from moefuse.passes.matching.matcher import Match, match_region
from moefuse.passes.matching.regions import layers_of, region_of
from moefuse.passes.matching.rewrite import replace
from moefuse.passes.nodes import Refusal, input_of, module_path, source_line, value_of
from moefuse.passes.planner import make_plan
from moefuse.runtime.operator import MOE, call_parts, read_plan, read_router


@dataclass(frozen=True)
class Finding:
    """A layer that was fused, with its plan, or skipped, with the reason."""

    kind: str
    module: str
    line: str
    plan: Plan | None = None
    reason: str | None = None
    router: Router | None = None
    notes: tuple[str, ...] = ()  # why a router or a shared expert was not fused with the layer
    node: Node | None = field(default=None, repr=False, compare=False)
    router_node: Node | None = field(default=None, repr=False, compare=False)

    @property
    def source(self) -> str:
        return self.module or self.line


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
    layer, plan, notes = finding.node, finding.plan, list[str]()
    assert layer and plan
    if plan.options != Options():
        options = plan.options  # those of a direct call
    device = describe(value_of(layer).device, options.arch)
    transposed = not guard_or_false(value_of(input_of(layer, 2)).stride(2) == 1)

    def plan_for(spec: MoeSpec) -> Plan:
        return make_plan(spec, device, options, transposed)

    if options != plan.options:
        layer.update_arg(len(Operands._fields), plan_for(plan.spec).to_json())
    try:
        router = fuse_router(layer)
    except (Refusal, RecursionError) as refusal:
        router = None
        notes.append(f"the router stays with Inductor: {refusal}")
    layer = fuse_epilogue(layer, plan.spec, plan_for, notes)
    return dataclasses.replace(
        finding,
        plan=_plan_of(layer),
        router=read_router(str(router.args[1])) if router else None,
        notes=tuple(notes),
        node=layer,
        router_node=router,
    )


def _plan_of(layer: Node) -> Plan:
    return read_plan(call_parts(layer.args)[1])


def fuse_layers(graph: Graph, options: Options) -> list[Finding]:
    """Rewrite a functional ATen graph in place. Direct calls of the operator are listed too."""
    findings = [
        Finding(*_origin(node), plan=_plan_of(node), node=node)
        for node in graph.find_nodes(op="call_function", target=MOE)
    ]
    for gemms in layers_of(graph):
        origin, device = _origin(gemms[-1]), value_of(gemms[-1]).device
        try:
            match = _match(gemms)
            if device.type not in ("cuda", "cpu", "meta"):
                raise Refusal(f"moefuse has no kernels for {device.type}: use a CUDA device")
            plan = make_plan(match.spec, describe(device, options.arch), options, match.transposed)
            findings.append(Finding(*origin, plan=plan, node=replace(match, plan)))
        except Refusal as refusal:
            findings.append(Finding(*origin, reason=str(refusal)))
    return [_grow(finding, options) if finding.plan else finding for finding in findings]


def skip_layers(graph: Graph, reason: str) -> list[Finding]:
    return [Finding(*_origin(gemms[-1]), reason=reason) for gemms in layers_of(graph)]
