"""Find the loops over experts in a model, and the calls that reach them, without any input."""

import dis
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.loops import vocabulary as words
from moefuse.loops.forward import parameter_names
from moefuse.loops.probes import Choice, Probe, Routing, Rows, Run, Signature, failure
from moefuse.loops.recorder import AlreadyFused
from moefuse.loops.replica import replicate
from moefuse.loops.trace import Call, Trace
from moefuse.torch_internals import outside_any_call

_PROBE = Probe(2, 3, Routing.RANDOM)
_MOST_WIDTHS = 4


@functools.cache
def has_loop(owner: type) -> bool:
    """Whether a class's forward, or a method or neighbouring function that it names, loops."""
    seen: set[CodeType] = set()

    def in_function(function: Any) -> bool:
        function = inspect.unwrap(function) if callable(function) else None
        if not isinstance(function, FunctionType) or function.__module__.startswith("torch."):
            return False
        return in_code(function.__code__, function)

    def in_code(code: CodeType, function: FunctionType) -> bool:
        if code in seen:
            return False
        seen.add(code)
        steps = (step.opname for step in dis.get_instructions(code))
        near = [function.__globals__.get(name) for name in code.co_names]
        near = [each for each in near if isinstance(each, FunctionType)]
        return (
            any("BACKWARD" in step for step in steps)
            or any(in_code(each, function) for each in code.co_consts if isinstance(each, CodeType))
            or any(in_function(each) for each in near if each.__module__ == function.__module__)
            or any(
                in_function(vars(base).get(name))
                for name in code.co_names
                for base in owner.__mro__
            )
        )

    return in_function(getattr(owner, "forward", None))


@dataclass
class Sighting:
    """What a run showed of a block that routes tokens."""

    line: str = ""  # of its first read on the host; empty if it makes none
    choice: Choice | None = None
    # The modules that hold all of those reads, innermost first, and how each was called.
    entries: list[tuple[str, Signature]] = field(default_factory=list)
    reason: str | None = None  # why the run failed


def required_parameters(module: nn.Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters
    return [n for n in parameter_names(module) if parameters[n].default is inspect.Parameter.empty]


def _guesses(module: nn.Module) -> Iterator[list[tuple[Signature, Choice]]]:
    """For each likely width, the calls to try: on tokens alone, or with their ids and weights."""
    names = required_parameters(module)
    matrices = [each for each in module.parameters() if each.dim() > 1 and each.is_floating_point()]
    if not matrices:
        return
    matrices.sort(key=Tensor.numel)  # a router's is the smallest, and it reads the tokens
    dtype, device = matrices[-1].dtype, matrices[-1].device
    widths = dict.fromkeys(each.shape[dim] for each in matrices for dim in (-1, -2))
    lists = (len(m) for m in module.modules() if isinstance(m, nn.ModuleList | nn.ModuleDict))
    experts = max([*lists, *(len(each) for each in matrices if each.dim() == 3)], default=0)
    ids, weights = Rows(torch.int64, 1, (2,)), Rows(dtype, 1, (2,))
    routings = {1: [()], 3: [(ids, weights), (weights, ids)] * (experts > 1)}.get(len(names), [])
    for width in list(widths)[:_MOST_WIDTHS]:
        calls = [(Rows(dtype, rank, (width,)), *rest) for rank in (2, 1) for rest in routings]
        choice = Choice(experts, 2)
        yield [(Signature(device, tuple(zip(names, each, strict=True))), choice) for each in calls]


def _described(value: Any) -> Rows | bool | str | None:
    """Raises a TypeError for an argument that no probe can stand in for."""
    if value is None or isinstance(value, bool | str):
        return value
    for rank in (2, 1):
        if isinstance(value, Tensor) and not value.is_meta:
            if value.shape[:rank] == _PROBE.leading(rank):
                widths = tuple(value.shape[rank:])
                if value.is_floating_point() or (len(widths) < 2 and value.dtype is not torch.bool):
                    return Rows(value.dtype, rank, widths)
                if len(widths) == 2 and value.min() >= 0 and value.sum(-1).max() <= 1:
                    return Rows(value.dtype, rank, widths)
    raise TypeError


def _choice_in(trace: Trace) -> Choice | None:
    """The last among the widest of the block's choices."""

    def choice(call: Call) -> Choice:
        picks = call.results[-1].held.shape[-1] if call.name == "topk" else 1
        return Choice(call.operands[0].held.shape[-1], picks)

    calls = [
        call for call in reversed(trace.calls) if call.name in words.CHOICES and call.reads_data
    ]
    choices = [choice(c) for c in calls if c.results and not c.results[-1].is_float]
    return max(choices, key=lambda each: each.experts, default=None)


def _sight(module: nn.Module, signature: Signature, guess: Choice) -> Sighting | None:
    run = Run(replicate(module), signature, guess, _PROBE)
    trace, reason = run.trace, None
    visits: dict[str, list[tuple[int, dict[str, Any]]]] = {}
    ends: dict[str, int] = {}

    def enter(path: str, part: nn.Module, args: Any, kwargs: Any) -> None:
        names = [*parameter_names(part), *map(str, range(len(args)))]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        visits.setdefault(path, []).append((len(trace.calls), arguments))

    def leave(path: str, *_: Any) -> None:
        ends[path] = len(trace.calls)

    for path, part in run.replica.named_modules():
        if path and any(has_loop(type(each)) for each in part.modules()):
            part.register_forward_pre_hook(functools.partial(enter, path), with_kwargs=True)
            part.register_forward_hook(functools.partial(leave, path))
    try:
        run()
    except AlreadyFused:
        return Sighting()
    except Exception as error:
        reason = str(failure(error, trace))

    reads = [call for call in trace.calls if call.on_host and call.name != "__set__"]
    choice = _choice_in(trace)
    if not reads:
        return Sighting() if choice and not reason else None
    selects = any(result.is_tensor for call in reads for result in call.results)
    if not choice and not selects and len(signature.arguments) == 1:
        return None
    sighting = Sighting(str(reads[0].site), choice or guess._replace(experts=max(guess.experts, 2)))
    if reason:
        sighting.reason = reason
        return sighting
    for path, [(start, arguments), *again] in reversed(visits.items()):
        if not again and start <= reads[0].index and reads[-1].index < ends[path]:
            try:
                described = tuple((name, _described(each)) for name, each in arguments.items())
            except TypeError:
                continue
            if isinstance(described[0][1], Rows):
                sighting.entries.append((path, Signature(signature.device, described)))
    sighting.entries.append(("", signature))
    return sighting


def sightings(module: nn.Module) -> list[Sighting]:
    """One for each guessed call that runs. Failing any, one that routed before it failed."""
    failed = []
    with outside_any_call():
        for guesses in _guesses(module):
            seen = [each for guess in guesses if (each := _sight(module, *guess))]
            if ran := [each for each in seen if not each.reason]:
                return ran
            failed += seen
    return failed[:1]
