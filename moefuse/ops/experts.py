"""`ops.moe`: a layer of experts, after its router."""

from typing import Any

import torch
from torch import Tensor

from moefuse.ir.spec import Operands
from moefuse.ops.activations import Activation
from moefuse.ops.arguments import split_gate_and_up
from moefuse.ops.branches import Lora, listed
from moefuse.ops.planning import Settings, plan_call
from moefuse.ops.quantized import Quantized, packing_of, stored
from moefuse.runtime.operator import call_moe

Stack = Tensor | Quantized


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor | None,
    gate_up: Stack | tuple[Stack, Stack],
    down: Stack,
    *,
    activation: str | Activation = "silu",
    layout: str = "gate_first",
    transposed: bool = False,
    gate_up_bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    down_bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lora: Lora | None = None,
    adapter_ids: Tensor | None = None,
    x_scale: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Apply each token's experts to it, and sum their outputs by the routing weights.

    Args:
        x: [..., H], in bf16, fp16 or fp32; or in FP8, if `gate_up` rounds its inputs to that.
        expert_ids: [..., k]. An id outside 0 to E - 1 adds nothing.
        expert_weights: [..., k], or None for a plain sum.
        gate_up: [E, 2I, H]; or [E, I, H] with no gate; or a pair (gate, up) of [E, I, H].
        down: [E, H, I]. Any of the weights may be `Quantized`.
        activation: a name, a function of the gate, or a function of (gate, up).
        layout: "gate_first", "up_first" or "interleaved": the order of the rows of `gate_up`.
        transposed: the weights are [E, H, 2I] and [E, I, H].
        gate_up_bias: [E, 2I], in the order of `gate_up`; a pair where that is a pair.
        down_bias: [E, H].
        out_dtype: that of `x` by default.
        lora: a `LowRank`, or a list of them, under any of "gate_up", "gate", "up" and "down".
        adapter_ids: [...], each token's adapter. An id out of range means none.
        x_scale: [..., 1] or [..., H / 128], for x in FP8 that has no static scale.
        options: those of the backend, such as `deterministic`.
    """
    gate, up, gate_bias, up_bias = split_gate_and_up(gate_up, gate_up_bias)
    given = Operands(x, expert_ids, up, down, expert_weights, gate, up_bias, gate_bias, down_bias)
    settings = Settings(activation, layout, transposed, out_dtype, options)
    return run_experts(given, settings, lora, adapter_ids, x_scale)


def run_experts(
    given: Operands[Any],
    settings: Settings,
    lora: Lora | None = None,
    adapter_ids: Tensor | None = None,
    x_scale: Tensor | None = None,
) -> Tensor:
    """`given` holds the tensors as the caller has them: batched, and perhaps transposed."""
    branches = listed(lora, adapter_ids)
    plan, scalars = plan_call(given, settings, branches, x_scale)
    x, gate, up, down = given.x, given.gate, given.up, given.down
    extras = branches.operands()
    if isinstance(up, Quantized) or isinstance(down, Quantized):
        gate, up, down = map(stored, (gate, up, down))
        extras = [*packing_of(given, settings.transposed, x_scale).operands().values(), *extras]
    if settings.transposed:
        gate, up, down = None if gate is None else gate.mT, up.mT, down.mT
    per_token: list[Any] = [x, given.ids, given.weights]
    if x.dim() != 2:
        per_token = [None if t is None else t.reshape(-1, t.shape[-1]) for t in per_token]
    rows, ids, weights = per_token
    biases = (given.up_bias, given.gate_bias, given.down_bias)
    operands = Operands(rows, ids, up, down, weights, gate, *biases, scalars)
    out = call_moe(operands, plan, extras)
    return out if x.dim() == 2 else out.reshape(*x.shape[:-1], out.shape[-1])
