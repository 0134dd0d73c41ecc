"""The PyTorch definition of a layer. It runs on the CPU and wherever gradients are needed."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from moefuse.ir.plan import Plan
from moefuse.ir.spec import IdRule, MoeSpec, Operands, Pairing, Weighing


def resolve_ids(spec: MoeSpec, ids: Tensor) -> Tensor:
    """Apply the spec's rules for ids out of range. Dropped slots get the id `spec.experts`."""
    ids = ids.long()
    if spec.ids_below is IdRule.WRAP:
        ids = torch.where(ids < 0, ids + spec.experts, ids)
    elif spec.ids_below is IdRule.CLAMP:
        ids = ids.clamp(min=0)
    if spec.ids_above is IdRule.CLAMP:
        ids = ids.clamp(max=spec.experts - 1)
    return torch.where((ids >= 0) & (ids < spec.experts), ids, spec.experts)


def _gate_and_up(pairing: Pairing, projected: Tensor) -> tuple[Tensor, ...]:
    if pairing is Pairing.NONE:
        return projected, projected
    if pairing is Pairing.INTERLEAVED:
        return projected[:, ::2], projected[:, 1::2]
    return projected.chunk(2, dim=1)


def moe_definition(
    spec: MoeSpec, operands: Operands[Tensor], extras: Mapping[str, Tensor] | None = None
) -> Tensor:
    """`extras` are the operands of the epilogue."""
    x, routed = operands.x, _sum_over_slots(spec, operands)
    if spec.epilogue is None:
        return _cast(routed, spec.out_dtype)
    given = dict(extras or {})
    values = {name: given[name].to(routed.dtype) for name in spec.epilogue.inputs if name in given}
    if "token_gate" in values:
        values["token_gate"] = (x * values["token_gate"]).sum(1, keepdim=True)
    if spec.shared:
        own = {name: given.get(f"shared_{name}") for name in Operands._fields}
        own |= {"x": x, "ids": operands.ids.new_zeros(len(x), 1)}
        values["shared"] = _sum_over_slots(spec.shared, Operands(**own))  # type: ignore[arg-type]
    return spec.epilogue.evaluate(values | {"routed": routed}, routed).to(spec.out_dtype)


class _Groups(NamedTuple):
    """The slots that count, with those of one expert next to each other."""

    experts: list[int]
    sizes: list[int]
    slots: Tensor | None  # None for a single token, whose slots stay as they are


def _grouped(spec: MoeSpec, ids: Tensor) -> _Groups:
    # Each product empties a CPU's caches, so when decoding every call around it is slow.
    if ids.shape[0] == 1 and min(chosen := ids.tolist()[0]) >= 0 and max(chosen) < spec.experts:
        return _Groups(chosen, [1] * spec.top_k, None)
    experts, slots = resolve_ids(spec, ids.flatten()).sort(stable=True)
    counts = experts.bincount(minlength=spec.experts + 1).tolist()[: spec.experts]
    # If every slot is dropped, expert 0 runs on no rows, so that the result has a gradient.
    hit = [expert for expert, count in enumerate(counts) if count] or [0]
    return _Groups(hit, [counts[expert] for expert in hit], slots[: sum(counts)])


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _sum_over_slots(spec: MoeSpec, operands: Operands[Tensor]) -> Tensor:
    """Loop over the experts that have tokens. It reads their counts on the host."""
    x, weights = operands.x, operands.weights
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return _sum_over_slots(spec, operands)
    experts, sizes, slots = _grouped(spec, operands.ids)

    def project(name: str, rows: Tensor) -> Tensor:
        stack, bias = getattr(operands, name).mT, getattr(operands, f"{name}_bias")
        # The backward of an index would fill a whole stack for each expert.
        matrices = stack.unbind() if torch.is_grad_enabled() else stack
        groups = _cast(rows, x.dtype).split_with_sizes(sizes)
        product = torch.cat([*map(torch.mm, groups, [matrices[each] for each in experts])])
        product = _cast(product, torch.float32)
        if bias is None:
            return product
        return product + bias[numpy.repeat(experts, sizes)].float()

    def weigh(rows: Tensor, place: Weighing) -> Tensor:
        if weights is None or spec.weighing is not place:
            return rows
        factors = weights.mT if slots is None else weights.reshape(-1, 1).index_select(0, slots)
        return rows * _cast(factors, torch.float32)

    tokens = None if slots is None else slots // spec.top_k
    rows = x.expand(spec.top_k, -1) if tokens is None else x.index_select(0, tokens)
    rows = weigh(rows, Weighing.INPUT)
    if spec.pairing is Pairing.SEPARATE:
        gate, up = project("gate", rows), project("up", rows)
    else:
        gate, up = _gate_and_up(spec.pairing, project("up", rows))
    activated = weigh(spec.activation(gate, up, operands.scalars), Weighing.ACTIVATION)
    parts = weigh(project("down", activated), Weighing.OUTPUT)
    if tokens is None:
        return parts.sum(0, keepdim=True)
    out = parts.new_zeros(len(x), spec.out_features)
    if x.is_cpu:
        return out.index_add_(0, tokens, parts)
    return out.index_put_((tokens,), parts, accumulate=True)  # a GPU's index_add_ has no order


def routed_definition(plan: Plan, operands: Mapping[str, Tensor]) -> list[Tensor]:
    """The results of a plan, with its router's part if it has one."""
    values = dict(operands)
    if wiring := plan.wiring:
        given = {name: values[wiring.names[name]] for name in wiring.router.operand_shapes(0)}
        values.update(zip(wiring.outputs(0), wiring.router(given), strict=True))
    layer = Operands(**{name: values[name] for name in Operands._fields if name in values})
    extras = {name: values[name] for name in plan.spec.extra_operands}
    values["out"] = moe_definition(plan.spec, layer, extras)
    return [values[name] for name in plan.results(0)]
