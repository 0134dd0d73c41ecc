"""The PyTorch definition of a layer. It runs on the CPU and wherever gradients are needed."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear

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
        return routed.to(spec.out_dtype)
    given = dict(extras or {})
    values = {name: given[name].to(routed.dtype) for name in spec.epilogue.inputs if name in given}
    if "token_gate" in values:
        values["token_gate"] = (x * values["token_gate"]).sum(1, keepdim=True)
    if spec.shared:
        own = {name: given.get(f"shared_{name}") for name in Operands._fields}
        own |= {"x": x, "ids": operands.ids.new_zeros(len(x), 1)}
        values["shared"] = _sum_over_slots(spec.shared, Operands(**own))  # type: ignore[arg-type]
    return spec.epilogue.evaluate(values | {"routed": routed}, routed).to(spec.out_dtype)


def _sum_over_slots(spec: MoeSpec, operands: Operands[Tensor]) -> Tensor:
    """Loop over the experts that have tokens. It reads their counts on the host."""
    x, tensors = operands.x, operands.present()
    precise = torch.promote_types(x.dtype, torch.float32)
    experts, slots = resolve_ids(spec, operands.ids.flatten()).sort(stable=True)
    counts = experts.bincount(minlength=spec.experts + 1).tolist()[: spec.experts]
    experts, slots = experts[: sum(counts)], slots[: sum(counts)]
    tokens = slots // spec.top_k
    # If every slot is dropped, expert 0 runs on no rows, so that the result has a gradient.
    hit = {expert: count for expert, count in enumerate(counts) if count} or {0: 0}

    def project(name: str, rows: Tensor) -> Tensor:
        stack = tensors[name]
        # The backward of an index would fill a whole stack for each expert.
        matrices = stack.unbind() if torch.is_grad_enabled() else stack
        groups = zip(hit, rows.to(x.dtype).split(list(hit.values())), strict=True)
        product = torch.cat([linear(group, matrices[each]) for each, group in groups]).to(precise)
        return product + tensors[f"{name}_bias"][experts] if f"{name}_bias" in tensors else product

    def weigh(rows: Tensor, place: Weighing) -> Tensor:
        if operands.weights is None or spec.weighing is not place:
            return rows
        return rows * operands.weights.flatten()[slots, None].to(precise)

    with torch.autocast(x.device.type, enabled=False):
        rows = weigh(x[tokens], Weighing.INPUT)
        if spec.pairing is Pairing.SEPARATE:
            gate, up = project("gate", rows), project("up", rows)
        else:
            gate, up = _gate_and_up(spec.pairing, project("up", rows))
        activated = weigh(spec.activation(gate, up, operands.scalars), Weighing.ACTIVATION)
        parts = weigh(project("down", activated), Weighing.OUTPUT)
    return parts.new_zeros(len(x), spec.out_features).index_put_((tokens,), parts, accumulate=True)
