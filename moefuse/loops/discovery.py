"""Find the loops over experts in a model, and the calls that reach them, without any input."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moefuse.integrations.peft_layers import base_modules, base_parameters, is_lora_layer
from moefuse.loops import vocabulary as words
from moefuse.loops.forward import parameter_names
from moefuse.loops.probes import GLANCE, Choice, Rows, Run, Signature, choice_in, failure
from moefuse.loops.recorder import AlreadyFused
from moefuse.loops.replica import Unadapted, replicate
from moefuse.loops.trace import Call, Trace
from moefuse.torch_internals import outside_any_call

_MOST_WIDTHS = 4


@functools.cache
def _code_of(owner: type) -> list[CodeType]:
    """A class's forward, with the methods and the neighbouring functions that it names."""
    found: list[CodeType] = []

    def visit_function(function: Any) -> None:
        function = inspect.unwrap(function) if callable(function) else None
        if isinstance(function, FunctionType) and not str(function.__module__).startswith("torch."):
            visit(function.__code__, function)

    def visit(code: CodeType, function: FunctionType) -> None:
        if code in found:
            return
        found.append(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                visit(constant, function)
        for name in code.co_names:
            near = function.__globals__.get(name)
            if isinstance(near, FunctionType) and near.__module__ == function.__module__:
                visit_function(near)
            for base in owner.__mro__:
                visit_function(vars(base).get(name))

    visit_function(getattr(owner, "forward", None))
    return found


@functools.cache
def _loops(owner: type) -> bool:
    steps = (step for code in _code_of(owner) for step in dis.get_instructions(code))
    return any("BACKWARD" in step.opname for step in steps)


def has_loop(module: nn.Module) -> bool:
    owner: type = type(module)
    return _loops(owner) and not is_lora_layer(module)


def seems_to_route(module: nn.Module) -> bool:
    """Going by its source alone, for a module that could not be run."""
    owner: type = type(module)
    names = {name for code in _code_of(owner) for name in code.co_names}
    selects = names & {"where", "any", "tolist", "index_add_", *words.RAGGED}
    # A whole model has such code for its balancing loss, but holds its experts further down.
    parts = (module, *module.children())
    holds = any(each.dim() == 3 for part in parts for each in part.parameters(recurse=False))
    holds |= any(isinstance(part, nn.ModuleList | nn.ModuleDict) for part in parts)
    return "topk" in names and bool(selects) and holds


def _most_experts(module: nn.Module) -> int:
    lists = [
        len(m) for _, m in base_modules(module) if isinstance(m, nn.ModuleList | nn.ModuleDict)
    ]
    return max([*lists, *(len(p) for p in module.parameters() if p.dim() == 3)], default=0)


class Sighting(NamedTuple):
    """What a run showed of a block that routes tokens."""

    line: str = ""  # of its first read on the host; empty if it makes none
    reason: str | None = None  # why the run failed
    experts: int = 0  # that its router picks from
    # The modules that hold all of those reads, innermost first, and how each was called.
    entries: tuple[tuple[str, Signature], ...] = ()
    recasts: bool = False


def required_parameters(module: nn.Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters
    return [n for n in parameter_names(module) if parameters[n].default is inspect.Parameter.empty]


def _guesses(module: nn.Module) -> Iterator[list[Signature]]:
    """For each likely width, the calls to try: on tokens alone, or with their ids and weights."""
    names = required_parameters(module)
    matrices = [p for _, p in base_parameters(module) if p.dim() > 1 and p.is_floating_point()]
    if not matrices:
        return
    matrices.sort(key=Tensor.numel)  # a router's is the smallest, and it reads the tokens
    dtype, device = matrices[-1].dtype, matrices[-1].device
    widths = dict.fromkeys(each.shape[dim] for each in matrices for dim in (-1, -2))
    ids, weights = Rows(torch.int64, 1, (2,)), Rows(dtype, 1, (2,))
    routings: list[tuple[Rows, ...]] = [()] if len(names) == 1 else []
    if len(names) == 3 and _most_experts(module) > 1:
        routings = [(ids, weights), (weights, ids)]
    for width in list(widths)[:_MOST_WIDTHS]:
        calls = [(Rows(dtype, rank, (width,)), *rest) for rank in (2, 1) for rest in routings]
        yield [Signature(device, tuple(zip(names, each, strict=True))) for each in calls]


def _described(value: Any) -> Rows | bool | str | None:
    """Raises a TypeError for an argument that no probe can stand in for."""
    if value is None or isinstance(value, bool | str):
        return value
    for rank in (2, 1):
        if isinstance(value, Tensor) and not value.is_meta:
            if value.shape[:rank] == GLANCE.leading(rank):
                widths = tuple(value.shape[rank:])
                if value.is_floating_point() or (len(widths) < 2 and value.dtype is not torch.bool):
                    return Rows(value.dtype, rank, widths)
                if len(widths) == 2 and value.min() >= 0 and value.sum(-1).max() <= 1:
                    return Rows(value.dtype, rank, widths)
    raise TypeError


class _Visits:
    """When each module that loops, or holds one that does, was called, and with what."""

    def __init__(self, replica: nn.Module, trace: Trace) -> None:
        self._trace = trace
        self._starts: dict[str, list[tuple[int, dict[str, Any]]]] = {}
        self._ends: dict[str, int] = {}
        for path, part in replica.named_modules():
            if path and not isinstance(part, Unadapted) and any(map(has_loop, part.modules())):
                part.register_forward_pre_hook(
                    functools.partial(self._enter, path), with_kwargs=True
                )
                part.register_forward_hook(functools.partial(self._leave, path))

    def _enter(self, path: str, part: nn.Module, args: Any, kwargs: Any) -> None:
        names = [*parameter_names(part), *map(str, range(len(args)))]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        self._starts.setdefault(path, []).append((len(self._trace.calls), arguments))

    def _leave(self, path: str, *_: Any) -> None:
        self._ends[path] = len(self._trace.calls)

    def around(self, calls: list[Call], device: torch.device) -> Iterator[tuple[str, Signature]]:
        """The modules whose one call made all of these, innermost first."""
        for path, [(start, arguments), *again] in reversed(self._starts.items()):
            if not again and start <= calls[0].index and calls[-1].index < self._ends[path]:
                with contextlib.suppress(TypeError):
                    described = tuple((name, _described(each)) for name, each in arguments.items())
                    if described and isinstance(described[0][1], Rows):
                        yield path, Signature(device, described)


def _sight(module: nn.Module, signature: Signature) -> Sighting | None:
    experts, reason = _most_experts(module), None
    run = Run(replicate(module), signature, Choice(experts, 1), GLANCE)
    trace, visits = run.trace, _Visits(run.replica, run.trace)
    try:
        run(numbers=False)
    except AlreadyFused:
        return Sighting()
    except Exception as error:
        reason = str(failure(error, trace))

    reads = [call for call in trace.calls if call.on_host and (call.reads_data or call.is_routed)]
    choice = choice_in(trace)
    if not reads:
        return Sighting() if choice and not reason else None
    selects = any(result.is_tensor for call in reads for result in call.results)
    if not choice and not selects and len(signature.arguments) == 1:
        return None  # it only looks at its values, as a check for overflow does
    if reason:
        return Sighting(str(reads[0].site), reason)
    entries = (*visits.around(reads, signature.device), ("", signature))
    experts = choice.experts if choice else experts
    return Sighting(str(reads[0].site), None, experts, entries, trace.recasts)


def sightings(module: nn.Module) -> list[Sighting]:
    """One for each guessed call that runs. Failing any, one that routed before it failed."""
    failed = []
    with outside_any_call():
        for guesses in _guesses(module):
            seen = [each for guess in guesses if (each := _sight(module, guess))]
            if ran := [each for each in seen if not each.reason]:
                return ran
            failed += seen
    return failed[:1]
