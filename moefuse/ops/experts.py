"""`ops.moe`: a layer of experts, after its router."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.ir.device import describe
from moefuse.ir.options import Options, check_choice
from moefuse.ir.spec import MoeSpec, Operands, Pairing
from moefuse.ops.activations import Activation, resolve
from moefuse.ops.arguments import check_bias, check_routing, check_stack
from moefuse.ops.tape import Tape, record
from moefuse.passes.lifting import lift
from moefuse.passes.planner import make_plan
from moefuse.runtime.operator import MOE, needs_gradients

# Each layout's pairing, and which of a formula's inputs its gate and its up are.
LAYOUTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "gate_first": ("halves", ("gate", "up")),
    "up_first": ("halves", ("up", "gate")),
    "interleaved": ("interleaved", ("gate", "up")),
}
_eager_operator = torch.compiler.disable(lambda *arguments: MOE(*arguments))


@functools.lru_cache(maxsize=1024)
def _cached_plan(
    sizes: tuple[int, int, int, int, int],
    dtypes: tuple[torch.dtype, torch.dtype],
    pairing: str,
    inputs: tuple[str, ...],
    tape: Tape,
    operands: tuple[str, ...],
    device: torch.device,
    transposed: bool,
    options: tuple[tuple[str, Any], ...],
) -> str:
    parsed = Options.parse(dict(options))
    spec = MoeSpec(
        *sizes,
        *dtypes,
        Pairing(pairing),
        lift(tape.replay, inputs, tape.scalars),
        weighted="weights" in operands,
        biases=tuple(name for name in operands if name.endswith("_bias")),
    )
    return make_plan(spec, describe(device, parsed.arch), parsed, transposed).to_json()


@torch.compiler.assume_constant_result
def _plan(*description: Any) -> str:
    return _cached_plan(*description)


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (gate, up), got {type(value).__name__}")
    return value[0], value[1]


def _projections(
    x: Tensor, gate_up: Any, down: Tensor, gate_up_bias: Any, down_bias: Any, transposed: bool
) -> dict[str, Any]:
    """The checked weights and biases, by their names among the operands."""
    separate = isinstance(gate_up, tuple | list)
    gate, up = _pair("gate_up", gate_up) if separate else (None, gate_up)
    up = check_stack("gate_up", up, x, ["experts", "rows", x.shape[-1]], transposed)
    down = check_stack("down", down, x, [len(up), "outputs", "width"], transposed)
    rows, width = up.shape[1], down.shape[2]
    if rows != width and (separate or rows != 2 * width):
        wanted = f"{width}" if separate else f"{2 * width} (gated) or {width}"
        raise ValueError(
            f"gate_up must have {wanted} rows for each expert, to fit down, got {rows}"
        )
    gate_bias, up_bias = None, gate_up_bias
    if separate:
        gate = check_stack("gate_up", gate, x, list(up.shape), transposed)
        if gate_up_bias is not None:
            gate_bias, up_bias = _pair("gate_up_bias", gate_up_bias)
    return {
        "up": up,
        "down": down,
        "gate": gate,
        "up_bias": check_bias("gate_up_bias", up_bias, up),
        "gate_bias": check_bias("gate_up_bias", gate_bias, up),
        "down_bias": check_bias("down_bias", down_bias, down),
    }


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor | None,
    gate_up: Tensor | tuple[Tensor, Tensor],
    down: Tensor,
    *,
    activation: str | Activation = "silu",
    layout: str = "gate_first",
    transposed: bool = False,
    gate_up_bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    down_bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """Apply each token's experts to it, and sum their outputs by the routing weights.

    Args:
        x: [..., H], in bf16, fp16 or fp32.
        expert_ids: [..., k]. An id outside 0 to E - 1 adds nothing.
        expert_weights: [..., k], or None for a plain sum.
        gate_up: [E, 2I, H]; or [E, I, H] with no gate; or a pair (gate, up) of [E, I, H].
        down: [E, H, I].
        activation: a name, a function of the gate, or a function of (gate, up).
        layout: "gate_first", "up_first" or "interleaved": the order of the rows of `gate_up`.
        transposed: the weights are [E, H, 2I] and [E, I, H].
        gate_up_bias: [E, 2I], in the order of `gate_up`; a pair where that is a pair.
        down_bias: [E, H].
        out_dtype: that of `x` by default.
        options: those of the backend, such as `deterministic`.
    """
    check_choice("layout", layout, LAYOUTS)
    check_routing(x, expert_ids, expert_weights)
    tensors = _projections(x, gate_up, down, gate_up_bias, down_bias, transposed)
    experts, out_features, width = tensors["down"].shape
    hidden, top_k = x.shape[-1], expert_ids.shape[-1]

    pairing, inputs = LAYOUTS[layout]
    if tensors["gate"] is not None or tensors["up"].shape[1] == width:
        if layout != "gate_first":
            raise ValueError(
                f"layout={layout!r} needs gate and up in one tensor of 2 x {width} rows"
            )
        pairing, inputs = ("none", ("up",)) if tensors["gate"] is None else ("separate", inputs)
    tape, scalars = record(resolve(activation, gated=len(inputs) == 2), len(inputs))
    if scalars:
        one = x.new_ones(1, dtype=torch.float32)
        tensors["scalars"] = torch.cat([one * scalar.reshape(()) for scalar in scalars])

    tensors |= {"x": x, "ids": expert_ids, "weights": expert_weights}
    operands = [tensors.get(name) for name in Operands._fields]
    plan = _plan(
        tuple([guard_scalar(size) for size in (experts, top_k, hidden, width, out_features)]),
        (x.dtype, out_dtype or x.dtype),
        pairing,
        inputs,
        tape,
        tuple([name for name in Operands._fields if tensors.get(name) is not None]),
        x.device,
        guard_scalar(tensors["up"].stride(2) != 1),
        tuple(options.items()),
    )
    # Gradients come from the PyTorch definition, which reads counts on the host.
    operator = _eager_operator if needs_gradients(*operands) else MOE
    if x.dim() == 2:
        return operator(*operands, plan)
    for position in map(Operands._fields.index, ("x", "ids", "weights")):
        if (tensor := operands[position]) is not None:
            operands[position] = tensor.reshape(-1, tensor.shape[-1])
    return operator(*operands, plan).reshape(*x.shape[:-1], out_features)
