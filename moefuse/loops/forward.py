"""The forward of a prepared module: the fused program where that is proved, else the original."""

import inspect
import math
from collections.abc import Mapping
from types import CodeType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.integrations.adapters import (
    Adapters,
    Projection,
    adapters_for,
    combined,
    unfused_error,
)
from moefuse.integrations.peft import WrapperForward
from moefuse.integrations.peft_layers import (
    base_modules,
    base_parameters,
    is_being_adapted,
    is_lora_layer,
)
from moefuse.loops.factors import Apart, Whole, factors_in, lora_of
from moefuse.loops.probes import Rows, Signature
from moefuse.loops.program import Program
from moefuse.loops.proof import Proofs
from moefuse.loops.quantized import HAS_LORA, READS_WEIGHTS, dense_twin, has_lora, is_quantized
from moefuse.loops.replica import tensors_of
from moefuse.loops.stacks import Stack, stack_of
from moefuse.loops.watch import Watch
from moefuse.ops.planning import CannotFuse, warn_unfused
from moefuse.passes.nodes import Refusal
from moefuse.torch_internals import (
    call_before_each_run,
    forward_hook_tables,
    has_global_hooks,
    outside_any_call,
)

Key = tuple[Any, ...]  # a signature as plain tuples, which Dynamo can hold as a constant
UNUSUAL_CALL = (
    "call it under torch.no_grad(), without autocast or global hooks, on tokens on its own device"
)


class Bound(NamedTuple):
    program: Program
    stacks: list[Stack]
    factors: list[Whole | Apart]  # of the LoRA layers within the module


def parameter_names(module: nn.Module) -> list[str]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def fused_forward(module: nn.Module) -> "FusedForward | None":
    forward = vars(module).get("forward")
    return forward if isinstance(forward, FusedForward) else None


def is_wrapped(module: nn.Module) -> bool:
    return "forward" in vars(module) and not (fused_forward(module) or WrapperForward.of(module))


def obstacle_in(module: nn.Module) -> str | None:
    """What makes the original forward run, until it is undone."""
    # PEFT makes its layers in training mode, which changes only their dropout.
    if any(part.training and not is_lora_layer(part) for _, part in base_modules(module)):
        return "it is in training mode: call model.eval()"
    if is_quantized(module) and has_lora(module):
        return HAS_LORA
    if is_being_adapted(module):
        return "PEFT has put a merged copy in the place of its weights"
    for path, part in module.named_modules():
        if path and (any(forward_hook_tables(part)) or is_wrapped(part)):
            return f"`{path}` has a hook, which the fused operator would pass over: remove it"
    return _obstacle_in_weights(module)


def _obstacle_in_weights(module: nn.Module) -> str | None:
    for path, tensor in base_parameters(module):
        if type(tensor) is not nn.Parameter:
            return f"`{path}` is a {type(tensor).__name__}: the experts need plain parameters"
    if len({tensor.device for _, tensor in base_parameters(module)}) > 1:
        return "its weights are on several devices: move them to one"
    return None


class FusedForward:
    """`widths` is that of a signature, and holds for all the module's calls."""

    def __init__(
        self,
        module: nn.Module,
        line: str,
        widths: Mapping[str, int],
        experts: int,
        proofs: Proofs,
        projections: Mapping[str, Projection] | None = None,
        plan: str | None = None,
        quantized: bool = False,
    ) -> None:
        self.module, self.widths, self.experts, self.proofs = module, dict(widths), experts, proofs
        self.line, self.names = line, parameter_names(module)
        self.projections = dict(projections or {})  # those of the last program to be bound
        self.plan = plan  # that program's, if its experts can be quantised
        self.quantized = quantized  # if so, the original forward has no weights to run on
        self.reason: str | None = None  # why the last signature to be analysed is not fused
        self.obstacle: str | None = None  # as `obstacle_in` last found it
        self.chosen: dict[Key, Bound | None] = {}
        self._bound: dict[Key, Bound | None] = {}
        self._stacks: list[Stack] = []
        self._idle: set[Stack] = set()  # kept, so that a return to an adapter moves nothing
        self._watch: Watch | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has other weights, so it finds its programs and stacks anew."""
        settings = self.line, self.widths, self.experts, self.proofs, self.projections
        return FusedForward, (self.module, *settings, self.plan, self.quantized)

    def renew(self, proofs: Proofs) -> None:
        """Give the module a forward that has bound nothing yet."""
        settings = self.line, self.widths, self.experts, proofs, self.projections, self.plan
        self.module.forward = FusedForward(self.module, *settings, is_quantized(self.module))

    @property
    def __wrapped__(self) -> Any:
        """For those who ask a forward for its signature, or, as `torch.export` does, its code."""
        return MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> CodeType:
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, moefuse_lent: Adapters | None = None, **kwargs: Any) -> Any:
        arguments = dict(zip(self.names, args))  # noqa: B905
        arguments.update(kwargs)
        # An export swaps the parameters for fakes. Under Dynamo, `is_exporting` is always true.
        exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        plain = len(arguments) == len(args) + len(kwargs) and not exporting
        key = self._key(arguments) if plain else None
        tokens = self._tokens(arguments)
        adapters = adapters_for(self.module, tokens, moefuse_lent) if tokens else None
        if key is not None:
            call_before_each_run(self, "choose", key)
            bound = self.chosen[key]
            if bound is not None:
                stacks: list[Tensor] = [stack.held[0] for stack in bound.stacks]
                if self.quantized and torch.is_grad_enabled():  # so that gradients reach biases
                    read = self.module.get_parameter
                    stacks = [torch.stack([*map(read, paths)]) for paths in bound.program.stacks]
                if bound.factors:
                    adapters = combined(self.module, adapters, Adapters(lora_of(bound.factors)))
                return bound.program.run(self.module, stacks, arguments, adapters)
        if self.quantized:
            reason = self.obstacle or self.reason or UNUSUAL_CALL
            raise CannotFuse(f"the quantised {type(self.module).__name__} cannot run: {reason}")
        if adapters is not None:
            raise unfused_error(self.module, self.obstacle or self.reason or UNUSUAL_CALL)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _tokens(self, arguments: dict[str, Any]) -> int:
        for name, widths in self.widths.items():
            if isinstance(value := arguments.get(name), Tensor):
                return math.prod(value.shape[: value.dim() - guard_scalar(widths)])
        return 1  # it is given no tensor that we know, so it is not fused

    def _key(self, arguments: dict[str, Any]) -> Key | None:
        """None for a call of a kind that is never fused."""
        device, gradients = None, torch.is_grad_enabled() and not self.quantized
        described: list[tuple[str, Any]] = []
        for name, value in arguments.items():
            if value is None or isinstance(value, bool | str):
                described.append((name, value))
                continue
            if not isinstance(value, Tensor) or name not in self.widths:
                return None
            rank = value.dim() - guard_scalar(self.widths[name])
            is_empty = not self.quantized and value.numel() == 0
            if rank not in (1, 2) or is_empty or (gradients and value.requires_grad):
                return None
            if device is not None and value.device != device:
                return None
            widths = tuple([guard_scalar(size) for size in value.shape[rank:]])
            device = value.device
            described.append((name, (value.dtype, rank, widths)))
        if device is None or (device.type != "meta" and torch.is_autocast_enabled(device.type)):
            return None
        return gradients, device, tuple(described)

    def choose(self, key: Key) -> None:
        """Bring `chosen[key]` up to date with the module."""
        if (
            self._watch is None
            or not self._watch.sees_no_change()
            or not all(s.held for s in self._stacks)
        ):
            self._bound.clear()
            self._stacks = [stack for stack in self._stacks if stack.held]
        gradients, device, described = key
        if key not in self._bound:
            arguments = [(n, Rows(*d) if isinstance(d, tuple) else d) for n, d in described]
            signature = Signature(device, tuple(arguments))
            self.obstacle = obstacle_in(self.module)
            bound = None if self.obstacle else self.bind(signature)
            if bound and any(bound.program.effects):
                with outside_any_call():
                    bound.program.effects.apply(self.module)
                self._bound.clear()
            self._bound[key], self._watch = bound, Watch(self.module)
        trains = gradients and any(each.requires_grad for each in self.module.parameters())
        self.chosen[key] = None if trains or has_global_hooks() else self._bound[key]

    def _program(self, signature: Signature) -> Program | str:
        if not self.quantized:
            return self.proofs.program(self.module, signature, self.experts)
        with outside_any_call():
            twin = dense_twin(self.module, self.projections)
        dense = self.proofs.program(twin, signature, self.experts)
        return dense if isinstance(dense, str) else dense.quantized or READS_WEIGHTS

    def bind(self, signature: Signature) -> Bound | None:
        """Find the program for such calls, and stack the weights that it reads."""
        module = self.module
        if _obstacle_in_weights(module) or next(module.parameters()).device != signature.device:
            return None
        program = self._program(signature)
        self.reason = program if isinstance(program, str) else None
        if isinstance(program, str):
            return None
        tensors, self.projections = dict(tensors_of(module)), dict(program.projections)
        self.plan = program.plan if self.quantized or program.quantized else None
        self._idle = {stack for stack in (*self._idle, *self._stacks) if stack.held}
        stacks = [stack_of([tensors[path] for path in paths]) for paths in program.stacks]
        self._stacks = list(stacks)
        try:
            with outside_any_call():
                factors = factors_in(module, program.projections, signature.device)
        except Refusal as refusal:
            self.reason = str(refusal)
            warn_unfused(type(module).__name__, self.reason)
            return None
        self._stacks += [s for each in factors if isinstance(each, Apart) for s in each.stacks]
        return Bound(program, stacks, factors)
