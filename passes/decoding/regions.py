"""Settling where a step starts and what it gives, by which of its nodes are used elsewhere."""

import dataclasses

from torch.fx import Node

from moefuse.passes.decoding.filters import FilterReader, StartAt
from moefuse.passes.decoding.matcher import Match, Rule
from moefuse.passes.nodes import Refusal, consumers_of, inputs, label, reach


def region_of(match: Match) -> set[Node]:
    """The nodes on paths from the step's rows to its last result."""
    operands, first = match.operands, min(match.sources)
    behind = reach([match.root], inputs, lambda node: node in operands or node < first) - operands
    ahead = reach(match.sources, consumers_of, lambda node: node not in behind)
    return {match.root, *(ahead & behind)}


def _results_for(node: Node, match: Match, region: set[Node]) -> set[Node] | None:
    """Those from which a node that is used elsewhere can still be had, after the step has run."""

    def is_later(each: Node) -> bool:
        return each > match.root

    outside = [user for user in consumers_of(node) if user not in region]
    waiting = {*outside, *reach(outside, consumers_of, is_later)} - region
    if any(each in match.operands or each.is_impure() for each in waiting if not is_later(each)):
        return None
    if node in match.results:
        return {node}
    needed = reach([node], inputs, lambda each: each in match.results or each not in region)
    return None if needed & match.sources else needed & match.results.keys()


def _within(node: Node, region: set[Node]) -> set[Node]:
    """The node, and what it leads to in the region."""
    return {node, *reach([node], consumers_of, lambda each: each not in region)} & region


def settle(rule: Rule, root: Node) -> Match | None:
    """A node that is used elsewhere becomes a result of the step, or else the step starts later."""
    stops: set[Node] = set()
    refusal = None
    while True:
        try:
            match = rule(root, reader := FilterReader(stops))
        except StartAt as start:
            if start.node in stops:
                return None
            stops.add(start.node)
            continue
        if match is None:
            if refusal:
                raise refusal
            return None
        region = region_of(match)
        shared = [
            node for node in region - {match.root} if not region.issuperset(consumers_of(node))
        ]
        needs = {node: _results_for(node, match, region) for node in shared}
        if not (blocked := [node for node, results in needs.items() if results is None]):
            wanted = {match.root}.union(*filter(None, needs.values()))
            results = {node: name for node, name in match.results.items() if node in wanted}
            return dataclasses.replace(match, results=results)
        node = max(blocked)
        refusal = Refusal(
            f"the result of {label(node)} is used elsewhere too: use it only here", node
        )
        if not (starts := (_within(node, region) & reader.entered) - stops - {root, match.root}):
            raise refusal
        stops.add(min(starts))
