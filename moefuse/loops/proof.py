"""From a module to the program that may replace its forward, or to the reason why none may."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import nn
from torch.fx import Graph

from moefuse.ir.options import Options
from moefuse.loops.control import check_plumbing, check_python, check_spans, plumbing_of
from moefuse.loops.cut import Cut, Search
from moefuse.loops.growth import Growth
from moefuse.loops.probes import Choice, Signature, record
from moefuse.loops.program import Program, plan_for, runnable, write
from moefuse.loops.trace import Call, Trace
from moefuse.passes.nodes import Refusal
from moefuse.torch_internals import outside_any_call

Result = TypeVar("Result")


def _first(search: Search, attempt: Callable[[Cut], Result]) -> Result:
    """The outcome of the earliest cut that is not refused."""
    refusals = []
    try:
        for cut in search.cuts():
            try:
                return attempt(cut)
            except Refusal as refusal:
                refusals.append(refusal)
    except Refusal as refusal:
        refusals.append(refusal)
    raise refusals[0]


def _check_reach(cut: Cut) -> None:
    """An expert that no probe reached would be left out."""
    trace, experts = cut.trace, len(cut.layer.ids)
    read = {operand.memory.source for call in trace.calls for operand in call.operands}
    unread = [path for path, each in trace.tensors.items() if each.held.dim() > 1]
    unread = [path for path in unread if trace.tensors[path].memory.source not in read]
    unread += [each.paths[0] for each in cut.layer.operands.values() if each.shape[0] > experts]
    if unread and cut.ids.held.max() < experts:
        raise Refusal(
            f"no routing reaches all of `{unread[0]}`: remove the weights that are unused"
        )


def _prove(traces: list[Trace], signature: Signature, choice: Choice, options: Options) -> Program:
    growth = Growth(traces)
    check_python(traces, growth, choice.top_k)

    def generalise(model: Cut) -> Program:
        _check_reach(model)
        plan = plan_for(model, signature.device, options)
        calls = checked_plumbing(model)
        graph, stacks = write(model, growth, plan)
        for trace in traces[1:]:
            cut = _first(Search(trace, growth, model), lambda cut: alike(cut, graph, plan))
            calls += checked_plumbing(cut)
        check_spans(calls, growth)
        return Program(runnable(graph), stacks)

    def checked_plumbing(cut: Cut) -> list[Call]:
        calls = plumbing_of(cut.dropped, cut.operands)
        check_plumbing(calls, cut.ids, growth, cut.top_k)
        return calls

    def alike(cut: Cut, graph: Graph, plan: str) -> Cut:
        if write(cut, growth, plan)[0].python_code("self").src != graph.python_code("self").src:
            raise Refusal("it takes other steps for other sizes or routings: keep to one path")
        return cut

    return _first(Search(traces[0], growth), generalise)


class Proofs:
    """What is known of the blocks of one model, so that equal blocks are analysed once."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._known: dict[Hashable, Program | str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Proofs, (self.options,)

    def program(
        self, module: nn.Module, state: Hashable, signature: Signature, choice: Choice
    ) -> Program | str:
        """A string is the reason why there is none. `state` is the module's fingerprint."""
        key = state, signature, choice
        if (known := self._known.get(key)) is None:
            try:
                with outside_any_call():
                    known = _prove(
                        record(module, signature, choice), signature, choice, self.options
                    )
            except Refusal as refusal:
                known = str(refusal)
            self._known[key] = known
        return known
