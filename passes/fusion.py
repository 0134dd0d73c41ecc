"""The pass: match, plan and replace each layer of experts, and say what became of it."""

from dataclasses import dataclass, field

from torch.fx import Graph, Node

from moefuse.ir.device import describe
from moefuse.ir.options import Options
from moefuse.ir.plan import Plan
from moefuse.passes.matcher import Match, match_region
from moefuse.passes.nodes import Refusal, module_path, source_line, value_of
from moefuse.passes.planner import make_plan
from moefuse.passes.regions import layers_of, region_of
from moefuse.passes.rewrite import replace
from moefuse.runtime.operator import MOE, executor_for


@dataclass(frozen=True)
class Finding:
    """A layer that was fused, with its plan, or skipped, with the reason."""

    kind: str
    module: str
    line: str
    plan: Plan | None = None
    reason: str | None = None
    node: Node | None = field(default=None, repr=False, compare=False)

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


def fuse_layers(graph: Graph, options: Options) -> list[Finding]:
    """Rewrite a functional ATen graph in place. Direct calls of the operator are listed too."""
    findings = [
        Finding(*_origin(node), plan=executor_for(node.args[-1]).plan, node=node)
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
    return findings


def skip_layers(graph: Graph, reason: str) -> list[Finding]:
    return [Finding(*_origin(gemms[-1]), reason=reason) for gemms in layers_of(graph)]
