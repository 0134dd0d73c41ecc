"""From the arguments of `ops.moe` to a plan, cheaply in eager code and free in compiled."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.ir.device import describe
from moefuse.ir.options import Options, check_choice
from moefuse.ir.spec import MoeSpec, Operands, Pairing
from moefuse.ops.activations import Activation, resolve
from moefuse.ops.arguments import check_arguments
from moefuse.ops.tape import Tape, record, replay
from moefuse.passes.lifting import lift
from moefuse.passes.planner import make_plan
from moefuse.runtime.executor import REMEMBERED_CALLS

# Each layout's pairing, and which of a formula's inputs its gate and its up are.
LAYOUTS = {
    "gate_first": ("halves", ("gate", "up")),
    "up_first": ("halves", ("up", "gate")),
    "interleaved": ("interleaved", ("gate", "up")),
}


class Settings(NamedTuple):
    activation: str | Activation
    layout: str
    transposed: bool
    out_dtype: torch.dtype | None
    options: dict[str, Any]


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
) -> str:
    spec = MoeSpec(
        *sizes,
        *dtypes,
        Pairing(pairing),
        lift(functools.partial(replay, tape, len(inputs)), inputs, scalars),
        weighted="weights" in operands,
        biases=tuple(name for name in operands if name.endswith("_bias")),
    )
    return make_plan(spec, describe(device, options.arch), options, transposed).to_json()


@torch.compiler.assume_constant_result
def _plan(options: tuple[tuple[str, Any], ...], *description: Any) -> str:
    return _cached_plan(Options.parse(dict(options)), *description)


def _pairing(given: Operands[Tensor], layout: str, gated: bool) -> tuple[str, tuple[str, ...]]:
    check_choice("layout", layout, LAYOUTS)
    if given.gate is None and gated:
        return LAYOUTS[layout]
    if layout != "gate_first":
        raise ValueError(f"layout={layout!r} needs gate and up in one tensor, got them otherwise")
    return ("separate", ("gate", "up")) if gated else ("none", ("up",))


def _check_and_plan(given: Operands[Tensor], settings: Settings) -> tuple[str, Tensor | None]:
    x, (up, down) = given.x, check_arguments(given, settings.transposed)
    experts, out_features, width = down.shape
    gated = given.gate is not None or up.shape[1] != width
    pairing, inputs = _pairing(given, settings.layout, gated)
    tape, scalars = record(resolve(settings.activation, gated), len(inputs))
    sizes = (experts, given.ids.shape[-1], x.shape[-1], width, out_features)
    plan = _plan(
        tuple(settings.options.items()),
        tuple([guard_scalar(size) for size in sizes]),
        (x.dtype, settings.out_dtype or x.dtype),
        pairing,
        inputs,
        tape,
        len(scalars),
        tuple(given.present()),
        x.device,
        guard_scalar(up.stride(2) != 1),
    )
    if not scalars:
        return plan, None
    one = x.new_ones(1, dtype=torch.float32)
    return plan, torch.cat([one * scalar.reshape(()) for scalar in scalars])


_checked: dict[tuple[Any, ...], tuple[str, Tensor | None]] = {}


def plan_call(given: Operands[Tensor], settings: Settings) -> tuple[str, Tensor | None]:
    """The plan, and the scalars that the activation reads."""
    traced = torch.compiler.is_compiling() or type(given.x) is not Tensor
    if traced or not isinstance(settings.activation, str):
        return _check_and_plan(given, settings)
    key = (
        repr(settings),
        *[(t.shape, t.dtype, t.device) if isinstance(t, Tensor) else type(t) for t in given],
    )
    if (known := _checked.get(key)) is None:
        if len(_checked) >= REMEMBERED_CALLS:
            _checked.clear()
        known = _checked[key] = _check_and_plan(given, settings)
    return known
