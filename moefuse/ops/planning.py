"""From the arguments of `ops.moe` to a plan, cheaply in eager code and free in compiled."""

import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.ir.branch import Adapted, Branch
from moefuse.ir.device import describe
from moefuse.ir.options import Options, check_choice
from moefuse.ir.spec import IdRule, MoeSpec, Operands, Pairing
from moefuse.ops.activations import Activation, resolve
from moefuse.ops.arguments import check_arguments
from moefuse.ops.branches import NO_BRANCHES, Branches, check_branches
from moefuse.ops.tape import Recording, Tape, record, replay
from moefuse.passes.lifting import lift
from moefuse.passes.planner import make_plan
from moefuse.runtime.executor import REMEMBERED_CALLS

# Each layout's pairing, and which of a formula's inputs its gate and its up are.
LAYOUTS = {
    "gate_first": ("halves", ("gate", "up")),
    "up_first": ("halves", ("up", "gate")),
    "interleaved": ("interleaved", ("gate", "up")),
}


class CannotFuse(ValueError):
    """The call is well formed, but no kernel can be generated for it."""


@torch.compiler.assume_constant_result  # Dynamo cannot trace a warning, so it warns as it traces
def warn_unfused(name: str, reason: str) -> None:
    warnings.warn(f"running {name} unfused: {reason}", stacklevel=1)


class Settings(NamedTuple):
    activation: str | Activation | Recording
    layout: str
    transposed: bool
    out_dtype: torch.dtype | None
    options: dict[str, Any]
    id_rule: str = "drop"


@functools.lru_cache(maxsize=REMEMBERED_CALLS)
def _cached_plan(
    options: Options,
    sizes: tuple[int, int, int, int, int],
    dtypes: tuple[torch.dtype, torch.dtype],
    pairing: str,
    inputs: tuple[str, ...],
    tape: Tape,
    scalars: int,
    operands: tuple[str, ...],
    device: torch.device,
    transposed: bool,
    id_rule: str,
    branches: tuple[tuple[str, int, float | None, bool], ...],
    adapters: int | None,
) -> tuple[str, str]:
    """The plan, or else the reason for none. Neither the cache nor Dynamo would keep an error."""
    try:
        spec = MoeSpec(
            *sizes,
            *dtypes,
            Pairing(pairing),
            lift(functools.partial(replay, tape, len(inputs)), inputs, scalars),
            weighted="weights" in operands,
            biases=tuple(name for name in operands if name.endswith("_bias")),
            ids_below=IdRule(id_rule),
            ids_above=IdRule(id_rule),
            branches=tuple(Branch(Adapted(name), *fields) for name, *fields in branches),  # type: ignore[arg-type]
            adapters=adapters,
        )
        gpu = describe(device, options.arch)
    except ValueError as refusal:
        return "", str(refusal)
    return make_plan(spec, gpu, options, transposed).to_json(), ""


@torch.compiler.assume_constant_result
def _plan(options: tuple[tuple[str, Any], ...], *description: Any) -> tuple[str, str]:
    return _cached_plan(Options.parse(dict(options)), *description)


def _pairing(given: Operands[Tensor], layout: str, gated: bool) -> tuple[str, tuple[str, ...]]:
    check_choice("layout", layout, LAYOUTS)
    if given.gate is None and gated:
        return LAYOUTS[layout]
    if layout != "gate_first":
        raise ValueError(f"layout={layout!r} needs gate and up in one tensor, got them otherwise")
    return ("separate", ("gate", "up")) if gated else ("none", ("up",))


def _check_and_plan(
    given: Operands[Tensor], settings: Settings, lora: Branches
) -> tuple[str, list[Tensor]]:
    x, (up, down) = given.x, check_arguments(given, settings.transposed)
    experts, out_features, width = down.shape
    gated = given.gate is not None or up.shape[1] != width
    pairing, inputs = _pairing(given, settings.layout, gated)
    recording = settings.activation
    if not isinstance(recording, Recording):
        recording = record(resolve(recording, gated), len(inputs))
    sizes = (experts, given.ids.shape[-1], x.shape[-1], width, out_features)
    plan, refusal = _plan(
        tuple(settings.options.items()),
        tuple([guard_scalar(size) for size in sizes]),
        (x.dtype, settings.out_dtype or x.dtype),
        pairing,
        inputs,
        recording.tape,
        len(recording.scalars),
        tuple(given.present()),
        x.device,
        guard_scalar(up.stride(2) != 1),
        settings.id_rule,
        *check_branches(lora, x, up, down, pairing, inputs),
    )
    if refusal:
        raise CannotFuse(refusal)
    return plan, recording.scalars


_checked: dict[tuple[Any, ...], str] = {}


def _remembered_plan(
    given: Operands[Tensor], settings: Settings, lora: Branches, activation: str | Tape
) -> str:
    key = (
        activation,
        repr(settings[1:]),
        *[(t.shape, t.dtype, t.device) if isinstance(t, Tensor) else type(t) for t in given],
        *(lora.key() if lora.each else ()),
    )
    if (plan := _checked.get(key)) is None:
        if len(_checked) >= REMEMBERED_CALLS:
            _checked.clear()
        plan = _checked[key] = _check_and_plan(given, settings, lora)[0]
    return plan


def plan_call(
    given: Operands[Tensor], settings: Settings, lora: Branches = NO_BRANCHES
) -> tuple[str, Tensor | None]:
    """The plan, and the scalars that the activation reads."""
    activation = settings.activation
    eager = not torch.compiler.is_compiling() and type(given.x) is Tensor
    if eager and isinstance(activation, str):
        return _remembered_plan(given, settings, lora, activation), None
    if eager and isinstance(activation, Recording):
        plan, scalars = _remembered_plan(given, settings, lora, activation.tape), activation.scalars
    else:
        plan, scalars = _check_and_plan(given, settings, lora)
    if not scalars:
        return plan, None
    one = given.x.new_ones(1, dtype=torch.float32)
    return plan, torch.cat([one * scalar.reshape(()) for scalar in scalars])
