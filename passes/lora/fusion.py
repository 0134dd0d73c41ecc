"""The pass over linear layers with low-rank branches."""

import functools

from torch.fx import Graph, Node

from moefuse.ir.device import check_device_type, describe
from moefuse.ir.options import Options
from moefuse.passes.findings import Finding
from moefuse.passes.lora.matcher import LinearMatch, candidate, candidates, match_linear
from moefuse.passes.lora.norms import factor_norms
from moefuse.passes.lora.planner import plan_linear, speedup
from moefuse.passes.lora.products import Pair, is_number
from moefuse.passes.lora.rewrite import replace_linear, spec_of, tokens_of
from moefuse.passes.nodes import Refusal, module_path, source_line, value_of
from moefuse.runtime.operator import LORA_LINEAR, read_linear_plan

ANY_BATCH = (1, 16, 256, 4096)  # these stand for a token count that is symbolic


def _origin(node: Node) -> tuple[str, str, str]:
    return "lora", module_path(node), source_line(node)


def _called_directly(node: Node, options: Options) -> Finding:
    plan = read_linear_plan(str(node.args[1]))
    options = options.for_direct_call(plan.options)
    if options != plan.options:
        plan = plan_linear(plan.spec, describe(value_of(node).device, options.arch), options)
        node.update_arg(1, plan.to_json())
    return Finding(*_origin(node), plan=plan, node=node)


def _fuse(match: LinearMatch, options: Options) -> Finding:
    device = value_of(match.root).device
    check_device_type(device, Refusal)
    plan_for = functools.partial(
        plan_linear, device=describe(device, options.arch), options=options
    )
    try:
        spec = spec_of(match)
    except ValueError as past_a_limit:
        raise Refusal(str(past_a_limit)) from None
    plan, tokens = plan_for(spec), tokens_of(match)
    gain = speedup(plan, [max(1, int(tokens))] if tokens.is_number else ANY_BATCH)
    if gain < 1 and not options.batch_invariant:
        raise Refusal(
            f"fusing would take about {1 / gain:.2f} times as long: at this rank the branch's own "
            "products are quicker in torch's library"
        )
    origin, call = _origin(match.root), replace_linear(match, plan)
    vectors = [
        node for node in match.constants.nodes.values() if node.users and not is_number(node)
    ]
    return Finding(*origin, plan=plan, node=call, norms=tuple(factor_norms(vectors, plan_for)))


def fuse_linears(graph: Graph, options: Options) -> list[Finding]:
    """The last branch of a layer comes first, since its sum holds the others."""
    direct = graph.find_nodes(op="call_function", target=LORA_LINEAR)
    findings = []
    pending = [pair.expand.node for pair in candidates(graph)]
    while pending:
        if not (node := pending.pop()).users or (pair := candidate(node)) is None:
            continue
        try:
            match = _match(pair)
            findings.append(_fuse(match, options))
        except Refusal as refusal:
            findings.append(Finding(*_origin(pair.expand.node), reason=str(refusal)))
            continue
        taken = {match.base.node, *(each.expand.node for each in match.branches)}
        taken |= {each.shrink.node for each in match.branches}
        pending = [each for each in pending if each not in taken]
    return [*(_called_directly(node, options) for node in direct), *reversed(findings)]


def _match(pair: Pair) -> LinearMatch:
    try:
        return match_linear(pair)
    except RecursionError:
        raise Refusal("the chain of operators ahead of the sum is too long to read") from None


def skip_linears(graph: Graph, reason: str) -> list[Finding]:
    return [Finding(*_origin(pair.expand.node), reason=reason) for pair in candidates(graph)]
