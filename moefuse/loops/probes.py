"""The inputs and the routings on which a block is run."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from moefuse.loops.recorder import Recorder
from moefuse.loops.replica import Effects, fingerprint, replicate, tensors_of
from moefuse.loops.trace import Call, Trace
from moefuse.loops.vocabulary import CHOICES
from moefuse.passes.nodes import Refusal


class Rows(NamedTuple):
    """A tensor argument. Integers are expert ids, or one-hot rows if there are two widths."""

    dtype: torch.dtype
    rank: int  # of the leading dimensions, which count tokens: 1 or 2
    widths: tuple[int, ...]


class Signature(NamedTuple):
    device: torch.device
    arguments: tuple[tuple[str, Rows | bool | str | None], ...]

    @property
    def widths(self) -> dict[str, int]:
        """For each tensor, how many of its dimensions do not count tokens."""
        return {name: len(each.widths) for name, each in self.arguments if isinstance(each, Rows)}


class Choice(NamedTuple):
    """How many experts a router picks from, and how many at least it picks."""

    experts: int
    top_k: int


class Routing(Enum):
    EVEN = auto()  # every expert in turn
    RANDOM = auto()
    FIRST = auto()  # every token to the same experts
    LAST = auto()
    IRREGULAR = auto()  # of ids that are given: some twice in a row; of a mask: some dropped


@dataclass(frozen=True)
class Probe:
    batch: int
    length: int
    routing: Routing

    def leading(self, rank: int) -> tuple[int, ...]:
        return (self.batch, self.length) if rank == 2 else (self.batch * self.length,)

    def scores(self, top_k: int, generator: torch.Generator, shape: torch.Size) -> Tensor:
        scores = torch.rand(shape, generator=generator, device="cpu")
        if scores.dim() == 0 or scores.numel() == 0:
            return scores
        rows = scores.view(-1, shape[-1])
        slots = torch.arange(len(rows) * top_k, device="cpu").view(-1, top_k)
        favoured = {
            Routing.EVEN: slots,
            Routing.FIRST: slots % top_k,
            Routing.LAST: -1 - slots % top_k,
        }.get(self.routing)
        if favoured is not None:
            rows += 2 * torch.zeros_like(rows).scatter(1, favoured % shape[-1], 1)
        return scores

    def argument(self, rows: Rows, choice: Choice, generator: torch.Generator) -> Tensor:
        shape = (*self.leading(rows.rank), *rows.widths)
        if rows.dtype.is_floating_point:
            return torch.rand(shape, generator=generator, device="cpu").to(rows.dtype)
        top_k, tokens = math.prod(rows.widths[:1]), self.batch * self.length
        scores = self.scores(top_k, generator, torch.Size([tokens, choice.experts]))
        ids, irregular = scores.topk(top_k).indices, self.routing is Routing.IRREGULAR
        if len(rows.widths) == 2:
            ids = one_hot(ids, rows.widths[1])
            ids[1::2, 0] *= not irregular
        elif irregular:
            ids[1::2, -1] = ids[1::2, 0]
        return ids.reshape(shape).to(rows.dtype)


GLANCE = Probe(2, 3, Routing.RANDOM)


def choice_in(trace: Trace) -> Choice | None:
    """The last among the widest of a block's choices."""

    def choice(call: Call) -> Choice:
        picks = call.results[-1].held.shape[-1] if call.name == "topk" else 1
        return Choice(call.operands[0].held.shape[-1], picks)

    calls = [call for call in trace.calls if call.name in CHOICES and call.reads_data]
    choices = [choice(call) for call in calls if call.results and not call.results[-1].is_float]
    return max(reversed(choices), key=lambda each: each.experts, default=None)


def _probes_for(choice: Choice) -> Iterator[Probe]:
    """The first two reach every expert, and each size and count is greater in the first."""
    length = math.ceil(choice.experts / choice.top_k / 2) + 1
    yield Probe(3, 2 * length + 3, Routing.EVEN)
    yield Probe(2, length, Routing.EVEN)
    yield Probe(1, 1, Routing.RANDOM)
    yield Probe(1, 7, Routing.RANDOM)
    yield Probe(5, 1, Routing.FIRST)
    yield Probe(1, 2, Routing.LAST)
    yield Probe(2, 2, Routing.IRREGULAR)


class Run:
    """One probe of a replica. If the block raises an error, `trace` holds what came before."""

    def __init__(self, replica: nn.Module, signature: Signature, choice: Choice, probe: Probe):
        generator = torch.Generator().manual_seed(probe.batch * probe.length)
        self.replica = replica
        self.arguments: Mapping[str, Any] = {
            name: probe.argument(each, choice, generator) if isinstance(each, Rows) else each
            for name, each in signature.arguments
        }
        first = next(each for _, each in signature.arguments if isinstance(each, Rows))
        self.trace = Trace(probe.leading(first.rank))
        scores: Callable[..., Tensor] = functools.partial(probe.scores, choice.top_k, generator)
        self.recorder = Recorder(self.trace, signature.device, scores, generator)
        for name, tensor in self.arguments.items():
            if isinstance(tensor, Tensor):
                self.trace.arguments[name] = self.recorder.admit(tensor, name)
        for path, tensor in tensors_of(replica):
            self.trace.tensors[path] = self.recorder.admit(tensor, path)

    def __call__(self, numbers: bool = True) -> Trace:
        self.recorder.run(self.replica, dict(self.arguments), numbers)
        return self.trace


def failure(error: Exception, trace: Trace) -> Refusal:
    if isinstance(error, Refusal):
        return error
    first_line = str(error).partition("\n")[0]
    place = f" (after {trace.calls[-1].site})" if trace.calls else ""
    return Refusal(
        f"it fails on {math.prod(trace.leading)} made-up tokens{place}: keep the loop in a module "
        f"that needs only the tokens, however many. It raises {type(error).__name__}: {first_line}"
    )


def _trace(replica: nn.Module, signature: Signature, choice: Choice, probe: Probe) -> Trace:
    run = Run(replica, signature, choice, probe)
    try:
        return run()
    except Exception as error:
        raise failure(error, run.trace) from None


def find_choice(module: nn.Module, signature: Signature, experts: int) -> Choice:
    """`experts` is for a module that is given its ids. Any other shows how it chooses."""
    for _, each in signature.arguments:
        if isinstance(each, Rows) and not each.dtype.is_floating_point:
            return Choice(experts, math.prod(each.widths[:1]))
    unknown = Choice(experts, 1)
    return choice_in(_trace(replicate(module), signature, unknown, GLANCE)) or unknown


def record(module: nn.Module, signature: Signature, choice: Choice) -> tuple[list[Trace], Effects]:
    replica, traces, states = replicate(module), [], set()
    tensors = [tensor for _, tensor in tensors_of(replica)]
    for probe in _probes_for(choice):
        traces.append(_trace(replica, signature, choice, probe))
        states.add(fingerprint(replica))
    effects = Effects.between(expected := replicate(module), replica)
    effects.apply(expected)
    kept = all(old is new for old, (_, new) in zip(tensors, tensors_of(replica), strict=False))
    if states != {fingerprint(expected)} or not kept:
        raise Refusal("its forward changes an attribute of the module: return the value instead")
    return traces, effects
