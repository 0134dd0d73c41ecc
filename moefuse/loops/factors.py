"""The LoRA branches that PEFT's layers add to the projections of a loop's experts."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moefuse.integrations.adapters import Projection
from moefuse.integrations.peft_layers import (
    Layer,
    applied_adapters,
    is_flipped,
    keeps_layout,
    layers_by_parameter,
    scale_tensor,
    stacked_branch,
    unmerge_if_disabled,
    variant_of,
)
from moefuse.ir.branch import MAX_BRANCHES, MAX_RANK
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.loops.stacks import Stack, stack_of
from moefuse.ops.lowrank import LowRank
from moefuse.passes.nodes import Refusal

_TO_MERGE = "merge the adapter"


class Whole(NamedTuple):
    """An adapter of a parameter that holds all the experts."""

    role: str
    layer: Layer
    name: str
    experts: int
    flipped: bool
    scale: Tensor

    def branch(self) -> LowRank:
        return stacked_branch(self.layer, self.name, self.experts, self.flipped, self.scale)


class Apart(NamedTuple):
    """An adapter of one layer for each expert. Zeros fill out a lower rank, or a missing layer."""

    role: str
    a: Stack
    b: Stack
    scale: Stack | Tensor  # one for all the experts, or one for each
    flipped: bool

    def branch(self) -> LowRank:
        a: Tensor = self.a.held[0]
        b, scale = self.b.held[0].mT if self.b.by_columns else self.b.held[0], self.scale
        scales = scale.held[0] if isinstance(scale, Stack) else scale
        shared: float | Tensor = scales
        if scales.shape[0] > 1:  # the operator takes none for each expert
            a, shared = a * scales[:, None, None], 1.0
        return LowRank(b.mT, a.mT, shared) if self.flipped else LowRank(a, b, shared)

    @property
    def stacks(self) -> list[Stack]:
        return [each for each in self if isinstance(each, Stack)]


def _scale(scales: list[Any], device: torch.device) -> Stack | Tensor:
    """PEFT makes tensors of its scales ahead of a hot swap, and then fills them in place."""
    present = [each for each in scales if each is not None]
    if all(isinstance(each, Tensor) for each in present):
        return stack_of(scales)
    if any(isinstance(each, Tensor) for each in present):
        raise Refusal("only some of the experts' LoRA scales are tensors: make all or none so")
    if len(set(present)) == 1:
        return scale_tensor(device, present[0])
    return scale_tensor(device, *[each or 0.0 for each in scales])


def _apart(role: str, name: str, layers: Sequence[Layer | None], flipped: bool) -> Apart:
    a = [layer and layer.lora_A[name].weight for layer in layers]
    b = [layer and layer.lora_B[name].weight for layer in layers]
    present = [each for each in (*a, *b) if each is not None]
    if len({each.dtype for each in present}) > 1:
        raise Refusal(f"the factors of the adapter {name!r} differ in dtype: cast them to one")
    scale = _scale([layer and layer.scaling[name] for layer in layers], present[0].device)
    by_columns = not any(map(keeps_layout, present))
    if not by_columns and len({len(each) for each in a if each is not None}) > 1:
        raise Refusal(  # only rows can be filled out
            f"the ranks of the adapter {name!r} differ between experts, and it is trainable on a "
            "CPU: freeze it with model.requires_grad_(False)"
        )
    return Apart(role, stack_of(a), stack_of(b, by_columns), scale, flipped)


def _check(path: str, layer: Layer, name: str, device: torch.device, seen: set[int]) -> None:
    adapter = f"the adapter {name!r} of `{path}`"
    if variant := variant_of(layer, name):
        raise Refusal(f"{adapter} uses {variant}, which the experts' kernels lack: {_TO_MERGE}")
    factors = layer.lora_A[name].weight, layer.lora_B[name].weight
    if len(factors[0]) > MAX_RANK * getattr(layer, "num_experts", 1):
        raise Refusal(f"{adapter} has a rank above {MAX_RANK}: {_TO_MERGE}")
    for factor in factors:
        if type(factor) is not nn.Parameter or factor.dtype not in COMPUTE_DTYPES:
            raise Refusal(f"{adapter} needs plain parameters in bfloat16, float16 or float32")
        if factor.device != device:
            raise Refusal(f"{adapter} is on {factor.device}: move it to {device}")
        if id(factor) in seen:
            raise Refusal(f"{adapter} shares a factor with another: give it one of its own")
        seen.add(id(factor))


def factors_in(
    module: nn.Module, projections: Mapping[str, Projection], device: torch.device
) -> list[Whole | Apart]:
    """Those of the adapters that now apply. Separate experts' factors are moved into stacks."""
    adapted, seen = layers_by_parameter(module), set[int]()
    for path in itertools.chain(*adapted.values()):
        unmerge_if_disabled(module.get_submodule(path))
    groups: dict[tuple[str, int, str], dict[int, Layer]] = defaultdict(dict)
    for role, projection in projections.items():
        for expert, parameter in enumerate(projection.paths):
            for depth, path in enumerate(adapted.get(parameter, ())):
                for name in applied_adapters(layer := module.get_submodule(path)):
                    _check(path, layer, name, device, seen)
                    groups[role, depth, name][expert] = layer
    if len(groups) > MAX_BRANCHES:
        raise Refusal(f"its active adapters have over {MAX_BRANCHES} branches: merge some")

    found: list[Whole | Apart] = []
    for (role, _, name), layers in groups.items():
        projection, first = projections[role], next(iter(layers.values()))
        experts, flipped = projection.experts, is_flipped(first, projection)
        if len(projection.paths) == 1:
            scale = scale_tensor(device, first.scaling[name])
            found.append(Whole(role, first, name, experts, flipped, scale))
        else:
            found.append(_apart(role, name, list(map(layers.get, range(experts))), flipped))
    return found


def lora_of(factors: Sequence[Whole | Apart]) -> dict[str, list[LowRank]]:
    lora: dict[str, list[LowRank]] = {}
    for each in factors:
        lora.setdefault(each.role, []).append(each.branch())
    return lora
