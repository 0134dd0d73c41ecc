"""From a module to the program that may replace its forward, or to the reason why none may."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import Graph

from moefuse.integrations.peft_layers import (
    base_modules,
    base_parameters,
    is_linear,
    layers_by_parameter,
)
from moefuse.ir.options import Options
from moefuse.loops.control import check_python, check_spans, checked_plumbing
from moefuse.loops.cut import Cut, Search
from moefuse.loops.growth import Growth
from moefuse.loops.probes import Signature, find_choice, record
from moefuse.loops.program import (
    Adapting,
    Program,
    plan_for,
    projections_in,
    quantized_program,
    runnable,
    write,
)
from moefuse.loops.recorder import AlreadyFused
from moefuse.loops.replica import fingerprint
from moefuse.loops.trace import Call
from moefuse.passes.nodes import Refusal
from moefuse.torch_internals import child_table, outside_any_call

REPEATED_IDS = (
    "it does not add an expert twice for a token that names it twice, and its caller may pass such "
    "ids: add with index_add_, or prepare the module that holds the router"
)


def _first[Result](search: Search, attempt: Callable[[Cut], Result]) -> Result:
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
    trace, experts, stacks = cut.trace, len(cut.layer.ids), cut.layer.operands.values()
    read = {operand.memory for call in trace.calls for operand in call.operands}
    shape = trace.tensors[cut.layer.operands["down"].paths[0]].held.shape
    unread = [p for p, t in trace.tensors.items() if t.held.shape == shape and t.memory not in read]
    unread += [each.paths[0] for each in stacks if each.shape[0] > experts]
    if unread and cut.ids.held.max() < experts:
        raise Refusal(f"no routing reaches all of `{unread[0]}`: remove the unused weights")


def _lora_layers(module: nn.Module) -> dict[str, Adapting]:
    """By the path of each parameter that they adapt."""
    parameters, found = dict(base_parameters(module)), {}
    children = [each for _, part in base_modules(module) for each in child_table(part).values()]
    uses = Counter(map(id, [*parameters.values(), *children]))
    for path, layers in layers_by_parameter(module).items():
        owner = module.get_submodule(path.rpartition(".")[0])
        if path not in parameters or max(uses[id(parameters[path])], uses[id(owner)]) > 1:
            raise Refusal(f"`{path}` has LoRA, so it must be a plain parameter that is not tied")
        found[path] = Adapting(layers, is_linear(owner))
    return found


def _prove(module: nn.Module, signature: Signature, experts: int, options: Options) -> Program:
    adapted = _lora_layers(module)
    choice = find_choice(module, signature, experts)
    traces, effects = record(module, signature, choice)
    growth = Growth(traces)
    check_python(traces, growth, choice.top_k)

    def generalise(model: Cut) -> Program:
        """The largest trace gives the program, and every other must give the same."""
        _check_reach(model)
        plan = plan_for(model, signature.device, options)
        steps = checked_plumbing(model, growth)
        graph, stacks = write(model, growth, plan, adapted)

        def agreeing(cut: Cut) -> list[Call]:
            if _text(write(cut, growth, plan, adapted)[0]) != _text(graph):
                raise Refusal("it takes other steps for other sizes or routings: keep to one path")
            return checked_plumbing(cut, growth)

        for trace in traces[1:]:
            try:
                steps += _first(Search(trace, growth, model), agreeing)
            except Refusal:
                if trace is traces[-1] and model.ids.call is None:
                    raise Refusal(REPEATED_IDS) from None
                raise
        check_spans(steps, growth)
        dense = Program(runnable(graph), stacks, effects, projections_in(model), plan)
        return replace(dense, quantized=quantized_program(model, growth, dense))

    return _first(Search(traces[0], growth), generalise)


def _text(graph: Graph) -> str:
    return graph.python_code("self").src


class Proofs:
    """What is known of the blocks of one model, so that equal blocks are analysed once."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._known: dict[Hashable, Program | str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Proofs, (self.options,)

    def program(self, module: nn.Module, signature: Signature, experts: int) -> Program | str:
        """A string is the reason why there is none."""
        key = fingerprint(module), signature, experts
        if (known := self._known.get(key)) is None:
            try:
                with outside_any_call():
                    known = _prove(module, signature, experts, self.options)
            except AlreadyFused:
                known = "it calls moefuse as well as its loop: move the loop to a module of its own"
            except Refusal as refusal:
                known = str(refusal)
            except (RuntimeError, TypeError, ValueError, LookupError) as error:
                # Torch takes its arguments in more forms than the rules here know of.
                known = f"a call in its loop cannot be followed ({error!r}): spell it more plainly"
            self._known[key] = known
        return known
