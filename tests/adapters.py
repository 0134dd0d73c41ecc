"""Random LoRA factors for `Experts`, and the result that merging them gives."""

from dataclasses import replace

import torch

from moefuse.ir.branch import Adapted, Branch
from moefuse.ops import LowRank
from moefuse.passes.planner import make_plan
from moefuse.runtime.operands import layouts_of
from tests.cases import case_of
from tests.support import DEVICE, swiglu

# How `b` lies in memory, as an order of [adapters, experts, outputs, rank].
STORAGES = {"quick": (0, 1, 3, 2), "plain": (0, 1, 2, 3), "peft": (0, 2, 3, 1)}


def random_lora(layer, ranks, adapters=None, dtype=None, storage="quick"):
    """`ranks` is by projection. A list gives each adapter its own, with NaN in the rest."""
    (experts, width, hidden), order = layer.up.shape, STORAGES[storage]
    sizes = dict(gate=(width, hidden), up=(width, hidden), down=(layer.down.shape[1], width))
    sizes["gate_up"] = (2 * width, hidden)

    def branch(name, own):
        (outputs, inputs), rank = sizes[name], max(own) if isinstance(own, list) else own
        a = torch.randn(adapters or 1, experts, rank, inputs, device=DEVICE) * inputs**-0.5
        b = torch.randn(adapters or 1, experts, outputs, rank, device=DEVICE) * rank**-0.5
        a, b = (each.to(dtype or layer.x.dtype) for each in (a, b))
        b = b.permute(order).contiguous().permute([*map(order.index, range(4))])
        if not isinstance(own, list):
            return LowRank(a, b, 0.75) if adapters else LowRank(a[0], b[0], 0.75)
        for adapter, used in enumerate(own):
            a[adapter, :, used:] = b[adapter, :, :, used:] = torch.nan
        scales = torch.rand(adapters, device=DEVICE) + 0.5
        return LowRank(a, b, scales, torch.tensor(own, dtype=torch.int32, device=DEVICE))

    return {
        name: [branch(name, each) for each in own] if isinstance(own, tuple) else branch(name, own)
        for name, own in ranks.items()
    }


def merged(layer, lora, adapter=None, layout="gate_first"):
    """In fp64."""
    stacks = {
        name: getattr(layer, name).to(torch.float64, copy=True) for name in ("gate", "up", "down")
    }
    for name, given in lora.items():
        for a, b, scale, ranks in given if isinstance(given, list) else [given]:
            if adapter is not None:
                rank = None if ranks is None else ranks[adapter]
                a, b = a[adapter, :, :rank], b[adapter, :, :, :rank]
                scale = scale[adapter] if torch.is_tensor(scale) else scale
            delta = scale * (b.double() @ a.double())
            if name != "gate_up":
                stacks[name] += delta
                continue
            halves = (
                (delta[:, ::2], delta[:, 1::2]) if layout == "interleaved" else delta.chunk(2, 1)
            )
            stacks["gate"] += halves[layout == "up_first"]
            stacks["up"] += halves[layout != "up_first"]
    return replace(layer, **stacks)


def expected_with(layer, lora, adapter_ids=None, layout="gate_first", activation=swiglu):
    if adapter_ids is None:
        return merged(layer, lora, None, layout).expected(activation)
    first = next(iter(lora.values()))
    out = layer.expected(activation)
    for adapter in range(len((first[0] if isinstance(first, list) else first).a)):
        if (own := adapter_ids == adapter).any():
            out[own] = merged(layer, lora, adapter, layout).expected(activation)[own]
    return out


def adapted_case(layer, ranks, adapters, **options):
    """As `case_of`, with a branch of each of these ranks."""
    case, tensors = case_of(layer, **options)
    branches = tuple(Branch(Adapted(name), rank, 0.75) for name, rank in ranks.items())
    spec = replace(case.plan.spec, branches=branches, adapters=adapters)
    tensors["adapter_ids"] = torch.arange(len(layer.x), device=DEVICE) % (adapters + 1)
    for index, (a, b, *_) in enumerate(random_lora(layer, ranks, adapters).values()):
        tensors |= {f"lora{index}_a": a, f"lora{index}_b": b}
    plan = make_plan(spec, case.gpu, case.plan.options)
    return case._replace(plan=plan, layouts=layouts_of(tensors)), tensors
