"""The pass over sampling and verification."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from moefuse.ir.decoding import StepPlan
from moefuse.ir.device import describe
from moefuse.ir.options import Options
from moefuse.passes.decoding.draws import detach_uniform_draws
from moefuse.passes.decoding.gates import is_gate
from moefuse.passes.decoding.idioms import name_of
from moefuse.passes.decoding.matcher import KINDS, RULES, Match, Rule, filtering
from moefuse.passes.decoding.regions import region_of, settle
from moefuse.passes.decoding.rewrite import replace
from moefuse.passes.findings import Finding
from moefuse.passes.nodes import Refusal, inputs, module_path, reach, source_line, value_of
from moefuse.runtime.operands import named
from moefuse.runtime.step_operator import STEP, read_step

PACKAGE = PurePath(__file__).parents[2]
# What the nodes of one filter, or of one verification, all descend from.
SUBJECTS = {
    "sampling": ("aten::sort", "aten::topk"),
    "verify": ("aten::gather", "aten::index", "aten::argmax"),
}


def step_tensors(call: Node) -> dict[str, Tensor]:
    """As they were traced."""
    operands: Any = call.args[0]
    return named(read_step(str(call.args[2])).inputs, list(map(value_of, operands)))


def _listed(call: Node) -> Finding:
    step, tensors = read_step(str(call.args[2])), step_tensors(call)
    device = describe(next(iter(tensors.values())).device, step.options.arch)
    plan = StepPlan(step, step.fixed(step.sizes(tensors)), device)
    return Finding(step.kind, module_path(call), source_line(call, PACKAGE), plan=plan, node=call)


def _called_directly(call: Node, options: Options) -> Finding:
    step = read_step(str(call.args[2]))
    step = dataclasses.replace(step, options=options.for_direct_call(step.options))
    call.update_arg(2, step.to_json())
    return _listed(call)


def _settled(rule: Rule, root: Node) -> Match | None:
    """A router or an attention is neither matched nor refused."""
    try:
        match = settle(rule, root)
    except RecursionError:
        return None
    except Refusal:
        if rule is filtering and is_gate(root):
            return None
        raise
    return None if match and rule is filtering and is_gate(root) else match


def _subject(kind: str, root: Node) -> Node:
    """Each is listed as skipped once, though several of its nodes may be refused."""

    def is_subject(node: Node) -> bool:
        return name_of(node) in SUBJECTS[kind]

    return max(filter(is_subject, reach([root], inputs, is_subject)), default=root)


def _findings(graph: Graph, handle: Callable[[Match], Finding]) -> Iterator[Finding]:
    """From the end of the graph, so that each step takes in all that it can."""
    taken: set[Node] = set()
    listed: set[Node] = set()
    for root in [node for node in reversed(graph.nodes) if name_of(node) in RULES]:
        if root in taken or not root.users:
            continue
        kind, reason = "", None
        for rule in RULES[name_of(root)]:
            try:
                if match := _settled(rule, root):
                    region = region_of(match)
                    yield handle(match)
                    taken |= region
                    break
            except Refusal as refusal:
                kind, reason = KINDS[rule], str(refusal)
        else:
            if reason and (subject := _subject(kind, root)) not in listed:
                listed.add(subject)
                yield Finding(kind, module_path(root), source_line(root), reason=reason)


def fuse_steps(graph: Graph, options: Options) -> list[Finding]:
    detach_uniform_draws(graph)
    direct = [
        _called_directly(call, options)
        for call in graph.find_nodes(op="call_function", target=STEP)
    ]
    return direct + list(_findings(graph, lambda match: _listed(replace(match, options))))[::-1]


def skip_steps(graph: Graph, reason: str) -> list[Finding]:
    def skipped(match: Match) -> Finding:
        kind = "verify" if match.test else "sampling"
        return Finding(kind, module_path(match.root), source_line(match.root), reason=reason)

    return list(_findings(graph, skipped))[::-1]
