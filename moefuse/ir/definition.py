"""The PyTorch definition of a layer. It runs on the CPU and wherever gradients are needed."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from moefuse.ir.spec import IdRule, MoeSpec, Operands, Pairing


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


def moe_definition(spec: MoeSpec, operands: Operands[Tensor]) -> Tensor:
    """Loop over the experts that have tokens. It reads their counts on the host."""
    x = operands.x
    precise = torch.promote_types(x.dtype, torch.float32)
    # One unbind, not an index for each expert, whose backward would fill a whole stack each time.
    stacks = {
        name: tensor.unbind()
        for name, tensor in operands.present().items()
        if name.removesuffix("_bias") in ("gate", "up", "down")
    }

    def project(name: str, expert: int, rows: Tensor) -> Tensor:
        product = linear(rows, stacks[name][expert]).to(precise)
        return product + stacks[f"{name}_bias"][expert] if f"{name}_bias" in stacks else product

    ids = resolve_ids(spec, operands.ids.flatten())
    counts = ids.bincount(minlength=spec.experts + 1).tolist()
    groups = ids.argsort(stable=True).split(counts)[: spec.experts]
    out = x.new_zeros(len(x), spec.out_features, dtype=precise)
    with torch.autocast(x.device.type, enabled=False):
        for expert, slots in enumerate(groups):
            # Expert 0 always runs, so that the result has a gradient even if every slot is dropped.
            if expert and not counts[expert]:
                continue
            tokens = slots // spec.top_k
            rows = x[tokens]
            if spec.pairing is Pairing.SEPARATE:
                gate, up = project("gate", expert, rows), project("up", expert, rows)
            else:
                gate, up = _gate_and_up(spec.pairing, project("up", expert, rows))
            activated = spec.activation(gate, up, operands.scalars)
            part = project("down", expert, activated.to(x.dtype))
            if operands.weights is not None:
                part = part * operands.weights.flatten()[slots, None].to(precise)
            out.index_put_((tokens,), part, accumulate=True)
    return out.to(spec.out_dtype)
