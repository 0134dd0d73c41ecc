"""The PyTorch definition of a layer. It runs on the CPU and wherever gradients are needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from moefuse.ir.branch import Adapted, Branch
from moefuse.ir.formats import OF_WEIGHTS, WHOLE
from moefuse.ir.plan import Plan
from moefuse.ir.spec import IdRule, MoeSpec, Operands, Pairing, Weighing

Observer = Callable[[int, Tensor], None]  # is given an expert, and its down projection's inputs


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


def _values_of_x(spec: MoeSpec, codes: Tensor, extras: Mapping[str, Tensor]) -> Tensor:
    assert spec.up_format and spec.up_format.rounding
    scale, block = (
        extras.get("x_scale", extras.get("up_input_scale")),
        spec.up_format.rounding.block,
    )
    assert scale is not None
    if block != WHOLE:
        scale = scale.repeat_interleave(block, 1)[:, : spec.hidden]
    return (codes.float() * scale.float()).to(spec.dtype)


def moe_definition(
    spec: MoeSpec,
    operands: Operands[Tensor],
    extras: Mapping[str, Tensor] | None = None,
    observe: Observer | None = None,
) -> Tensor:
    """`extras` are the operands of the formats, of LoRA and of the epilogue."""
    given = extras or {}
    if spec.x_is_rounded:
        operands = operands._replace(x=_values_of_x(spec, operands.x, given))
    x, routed = operands.x, _sum_over_slots(spec, operands, given, observe)
    if spec.epilogue is None:
        return _cast(routed, spec.out_dtype)
    values = {name: given[name].to(routed.dtype) for name in spec.epilogue.inputs if name in given}
    if "token_gate" in values:
        values["token_gate"] = (x * values["token_gate"]).sum(1, keepdim=True)
    if spec.shared:
        own = {name: given.get(f"shared_{name}") for name in Operands._fields}
        own |= {"x": x, "ids": operands.ids.new_zeros(len(x), 1)}
        values["shared"] = _sum_over_slots(spec.shared, Operands(**own), {})  # type: ignore[arg-type]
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


def _products(rows: Tensor, sizes: list[int], matrices: Iterable[Tensor]) -> Tensor:
    chosen = (_cast(matrix, rows.dtype) for matrix in matrices)
    return torch.cat([*map(torch.mm, rows.split_with_sizes(sizes), chosen)])


def _grouped_product(rows: Tensor, stack: Tensor, experts: list[int], sizes: list[int]) -> Tensor:
    # The backward of an index would fill a whole stack for each expert.
    matrices = stack.mT.unbind() if torch.is_grad_enabled() else stack.mT
    return _products(rows, sizes, map(matrices.__getitem__, experts))


def _quantized_product(
    spec: MoeSpec,
    name: str,
    rows: Tensor,
    codes: Tensor,
    extras: Mapping[str, Tensor],
    groups: _Groups,
) -> Tensor:
    """One expert's weights are dequantised at a time."""
    format, side = spec.format_of(name), "down" if name == "down" else "up"
    assert format
    if format.changes_inputs and not (side == "up" and spec.x_is_rounded):
        shared = {key: extras[f"{side}_{key}"] for key in format.input_operands(0)}
        experts = torch.tensor(numpy.repeat(groups.experts, groups.sizes), device=rows.device)
        rows = format.prepared(rows, shared, experts).to(rows.dtype)
    stacks = {key: extras[f"{name}_{key}"] for key in OF_WEIGHTS if f"{name}_{key}" in extras}

    def matrices() -> Iterator[Tensor]:
        for expert in groups.experts:
            own = {key: stack[expert] for key, stack in stacks.items()}
            yield format.dequantized(codes[expert], own, spec.pairing is Pairing.INTERLEAVED).mT

    return _products(rows, groups.sizes, matrices())


def _low_rank(
    branch: Branch, factors: Mapping[str, Tensor], rows: Tensor, groups: _Groups, adapters: Tensor
) -> Tensor:
    """What a branch adds to these rows, whose adapters are given."""
    a, b = factors["a"], factors["b"]
    added = rows.new_zeros(len(rows), b.shape[2], dtype=torch.float32)
    experts = torch.tensor(numpy.repeat(groups.experts, groups.sizes), device=rows.device)
    for adapter in (each for each in adapters.unique().tolist() if 0 <= each < len(a)):
        (own,) = torch.where(adapters == adapter)
        hit, sizes = (each.tolist() for each in experts[own].unique_consecutive(return_counts=True))
        rank = max(0, int(factors["ranks"][adapter])) if branch.ranked else branch.rank
        shrunk = _grouped_product(rows[own], a[adapter, :, :rank], hit, sizes)
        expanded = _grouped_product(shrunk, b[adapter, :, :, :rank], hit, sizes).float()
        scale = factors["scale"][adapter] if branch.scale is None else branch.scale
        added[own] = expanded * scale if rank else expanded
    return added


def _sum_over_slots(
    spec: MoeSpec,
    operands: Operands[Tensor],
    extras: Mapping[str, Tensor],
    observe: Observer | None = None,
) -> Tensor:
    """Loop over the experts that have tokens. It reads their counts on the host."""
    x, weights = operands.x, operands.weights
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return _sum_over_slots(spec, operands, extras, observe)
    experts, sizes, slots = groups = _grouped(spec, operands.ids)
    tokens = None if slots is None else slots // spec.top_k

    def of_slots(per_token: Tensor) -> Tensor:
        if tokens is None:
            return per_token.expand(spec.top_k, *per_token.shape[1:])
        return per_token.index_select(0, tokens)

    def project(name: str, rows: Tensor) -> Tensor:
        stack, bias = getattr(operands, name), getattr(operands, f"{name}_bias")
        if spec.format_of(name):
            product = _quantized_product(spec, name, _cast(rows, x.dtype), stack, extras, groups)
        else:
            product = _grouped_product(_cast(rows, x.dtype), stack, experts, sizes)
        product = _cast(product, torch.float32)
        if bias is None:
            return product
        return product + bias[numpy.repeat(experts, sizes)].float()

    def weigh(rows: Tensor, place: Weighing) -> Tensor:
        if weights is None or spec.weighing is not place:
            return rows
        factors = weights.mT if slots is None else weights.reshape(-1, 1).index_select(0, slots)
        return rows * _cast(factors, torch.float32)

    def adapt(product: Tensor, adapted: Adapted, rows: Tensor) -> Tensor:
        for index, branch in enumerate(spec.branches):
            if branch.adapted is adapted:
                prefix = f"lora{index}_"
                factors = {name.removeprefix(prefix): each for name, each in extras.items()}
                ids = extras["adapter_ids"] if spec.adapters else operands.ids.new_zeros(len(x))
                inputs = _cast(rows, x.dtype)
                product = product + _low_rank(branch, factors, inputs, groups, of_slots(ids))
        return product

    rows = weigh(of_slots(x), Weighing.INPUT)
    if spec.pairing is Pairing.SEPARATE:
        gate, up = project("gate", rows), project("up", rows)
    else:
        gate, up = _gate_and_up(spec.pairing, adapt(project("up", rows), Adapted.GATE_UP, rows))
    gate, up = adapt(gate, Adapted.GATE, rows), adapt(up, Adapted.UP, rows)
    activated = weigh(spec.activation(gate, up, operands.scalars), Weighing.ACTIVATION)
    if observe:
        for expert, own in zip(experts, activated.split(sizes), strict=True):
            observe(expert, own)
    parts = weigh(adapt(project("down", activated), Adapted.DOWN, activated), Weighing.OUTPUT)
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
