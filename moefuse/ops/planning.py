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
from moefuse.ir.spec import COMPUTE_DTYPES, IdRule, MoeSpec, Operands, Pairing
from moefuse.ops.activations import Activation, resolve
from moefuse.ops.arguments import check_arguments, check_tensor
from moefuse.ops.branches import NO_BRANCHES, Branches, check_branches
from moefuse.ops.quantized import Quantized, check_shared_inputs, packing_of, read_format, stored
from moefuse.ops.tape import Recording, Tape, record, replay
from moefuse.passes.lifting import lift
from moefuse.passes.planner import make_plan
from moefuse.runtime.executor import REMEMBERED_CALLS
from moefuse.runtime.operands import FLOAT_DTYPES, allowed_dtypes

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


def _check_scales(
    spec: MoeSpec, given: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]
) -> None:
    """`given` describes the formats' operands. `x_scale` comes with no tokens."""
    wanted = spec.format_shapes(0)
    if ("x_scale" in wanted) != any(name == "x_scale" for name, *_ in given):
        raise ValueError("x_scale must be given just if x is FP8 and gate_up has no input_scale")
    for name, shape, dtype in given:
        stack, _, field = name.partition("_")
        known_as = {"x": name, "down": f"down.{field}"}.get(stack, f"gate_up.{field}")
        if dtype not in (dtypes := allowed_dtypes(spec, name)):
            raise ValueError(f"{known_as} must be {' or '.join(map(str, dtypes))}, got {dtype}")
        if shape != wanted[name]:
            sizes = [["...", *s[1:]] if stack == "x" else s for s in (wanted[name], shape)]
            right, wrong = (", ".join(map(str, each)) for each in sizes)
            format = spec.format_of(stack)
            raise ValueError(f"{known_as} must have shape [{right}] for {format}, got [{wrong}]")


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
    formats: tuple[tuple[Any, ...] | None, ...],
    x_is_rounded: bool,
    scales: tuple[tuple[str, tuple[int, ...], torch.dtype], ...],
) -> tuple[str, str]:
    """The plan, or else the reason for none. Neither the cache nor Dynamo would keep an error."""
    try:
        up_format, down_format = (read_format(each) if each else None for each in formats)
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
            up_format=up_format,
            down_format=down_format,
            x_is_rounded=x_is_rounded,
        )
        _check_scales(spec, scales)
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


def _formats(given: Operands[Any], transposed: bool, x_scale: Tensor | None) -> tuple[Any, ...]:
    """The last arguments of `_cached_plan`."""
    x, scales = given.x, []
    if x_scale is not None:
        check_tensor("x_scale", x_scale, x, FLOAT_DTYPES, [*x.shape[:-1], "blocks"])
    packing = packing_of(given, transposed, x_scale)
    for name, tensor in packing.operands().items():
        check_tensor(name, tensor, x, (tensor.dtype,))
        shape = (0, tensor.shape[1]) if name == "x_scale" else tensor.shape
        scales.append((name, tuple([guard_scalar(size) for size in shape]), tensor.dtype))
    formats = packing.fields("up"), packing.fields("down")
    return formats, x.dtype not in COMPUTE_DTYPES, tuple(scales)


def _check_and_plan(
    given: Operands[Any], settings: Settings, lora: Branches, x_scale: Tensor | None
) -> tuple[str, list[Tensor]]:
    x, (dtype, up, down) = given.x, check_arguments(given, settings.transposed, settings.out_dtype)
    experts, out_features, width = down
    gated = given.gate is not None or up[1] != width
    pairing, inputs = _pairing(given, settings.layout, gated)
    recording = settings.activation
    if not isinstance(recording, Recording):
        recording = record(resolve(recording, gated), len(inputs))
    sizes = (experts, given.ids.shape[-1], x.shape[-1], width, out_features)
    plan, refusal = _plan(
        tuple(settings.options.items()),
        tuple([guard_scalar(size) for size in sizes]),
        (dtype, settings.out_dtype or dtype),
        pairing,
        inputs,
        recording.tape,
        len(recording.scalars),
        tuple(given.present()),
        x.device,
        guard_scalar(stored(given.up).stride(1 if settings.transposed else 2) != 1),
        settings.id_rule,
        *check_branches(lora, x, up, down, pairing, inputs),
        *_formats(given, settings.transposed, x_scale),
    )
    if refusal:
        raise CannotFuse(refusal)
    return plan, recording.scalars


_checked: dict[tuple[Any, ...], str] = {}


def _metadata(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if isinstance(value, Quantized):
        return tuple(
            [_metadata(each) if isinstance(each, Tensor) else repr(each) for each in value]
        )
    return type(value)


def _remembered_plan(
    given: Operands[Any],
    settings: Settings,
    lora: Branches,
    x_scale: Tensor | None,
    activation: str | Tape,
) -> str:
    key = (
        activation,
        repr(settings[1:]),
        *map(_metadata, (*given, x_scale)),
        *(lora.key() if lora.each else ()),
    )
    if isinstance(given.gate, Quantized) and key in _checked:
        check_shared_inputs(given.gate, given.up)
    if (plan := _checked.get(key)) is None:
        if len(_checked) >= REMEMBERED_CALLS:
            _checked.clear()
        plan = _checked[key] = _check_and_plan(given, settings, lora, x_scale)[0]
    return plan


def plan_call(
    given: Operands[Any],
    settings: Settings,
    lora: Branches = NO_BRANCHES,
    x_scale: Tensor | None = None,
) -> tuple[str, Tensor | None]:
    """The plan, and the scalars that the activation reads."""
    activation = settings.activation
    eager = not torch.compiler.is_compiling() and type(given.x) is Tensor
    if eager and isinstance(activation, str):
        return _remembered_plan(given, settings, lora, x_scale, activation), None
    if eager and isinstance(activation, Recording):
        plan = _remembered_plan(given, settings, lora, x_scale, activation.tape)
        scalars = activation.scalars
    else:
        plan, scalars = _check_and_plan(given, settings, lora, x_scale)
    if not scalars:
        return plan, None
    one = given.x.new_ones(1, dtype=torch.float32)
    return plan, torch.cat([one * scalar.reshape(()) for scalar in scalars])
