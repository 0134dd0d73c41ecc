"""How a loop's module holds quantised experts.

The stacks are its child `STACKS`. Each dense parameter gives way to one of shape [0, *shape], which
holds nothing, follows `to`, and tells a later proof what stood there.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from moefuse.integrations.adapters import Projection
from moefuse.integrations.peft_layers import is_lora_layer
from moefuse.ir.spec import Operands
from moefuse.loops.layer import check_formats
from moefuse.loops.replica import replicate
from moefuse.ops.quantized import Quantized
from moefuse.quantization.stack import QuantizedStack

STACKS = "quantized_experts"
HAS_LORA = "it has PEFT's layers, which cannot go with a quantised loop: merge or unload them first"
READS_WEIGHTS = "it reads its experts' weights in parts, or outside its loop too"


def is_quantized(module: nn.Module) -> bool:
    return hasattr(module, STACKS)


def has_lora(module: nn.Module) -> bool:
    return any(map(is_lora_layer, module.modules()))


def obstacle(module: nn.Module, plan: str | None) -> str | None:
    """Why its experts cannot be quantised."""
    if has_lora(module):
        return HAS_LORA
    return None if plan else READS_WEIGHTS


def check_stacks(module: nn.Module, plan: str | None, stacks: Mapping[str, Quantized]) -> None:
    if reason := obstacle(module, plan):
        raise ValueError(reason)
    assert plan
    up = stacks.get("gate_up") or stacks["up"]
    check_formats(Operands(None, None, up, stacks["down"], gate=stacks.get("gate")), plan)


def _paths(projections: Mapping[str, Projection]) -> list[str]:
    return [path for projection in projections.values() for path in projection.paths]


def _put(module: nn.Module, path: str, tensor: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    setattr(module.get_submodule(owner), name, nn.Parameter(tensor, requires_grad=False))


def hold(
    module: nn.Module,
    projections: Mapping[str, Projection],
    stacks: Mapping[str, Quantized],
    dtype: torch.dtype,
) -> None:
    held = nn.ModuleDict({role: QuantizedStack(stack, dtype) for role, stack in stacks.items()})
    for path in _paths(projections):
        shape = module.get_parameter(path).shape
        shape = shape if is_quantized(module) else torch.Size((0, *shape))
        _put(module, path, torch.empty(shape, dtype=dtype, device=stacks["down"].codes.device))
    setattr(module, STACKS, held.train(module.training))


def dense_twin(module: nn.Module, projections: Mapping[str, Projection]) -> nn.Module:
    """The module as it was, on the meta device."""
    twin = replicate(module)
    delattr(twin, STACKS)
    for path in _paths(projections):
        empty = twin.get_parameter(path)
        _put(twin, path, empty.new_empty(empty.shape[1:]))
    return twin
