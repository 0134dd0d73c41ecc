"""Read PEFT's LoRA layers, without importing PEFT."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.integrations.adapters import Projection
from moefuse.ops.lowrank import LowRank
from moefuse.torch_internals import child_table, outside_any_call

Layer = Any  # a `lora.Linear` or a `lora.ParamWrapper`


def _is(module: nn.Module, name: str) -> bool:
    """A subclass may compute something else."""
    return type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), name, None)


def wraps_parameter(module: nn.Module) -> bool:
    return _is(module, "ParamWrapper")


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward


def is_lora_layer(module: Any) -> bool:
    return wraps_parameter(module) or (_is(module, "Linear") and is_linear(module.base_layer))


def base_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, less those in which LoRA layers keep their adapters."""
    yield path, module
    children = child_table(module)
    for name in ["base_layer"] if is_lora_layer(module) else children:
        if children[name] is not None:
            yield from base_modules(children[name], f"{path}.{name}".removeprefix("."))


def base_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """A tied parameter comes once for each of its paths."""
    for path, part in base_modules(module):
        yield from part.named_parameters(path, recurse=False, remove_duplicate=False)


def layers_by_parameter(module: nn.Module) -> dict[str, list[str]]:
    """By the path of a parameter, those of the LoRA layers that adapt it, outermost first."""
    found: dict[str, list[str]] = {}
    for path, layer in base_modules(module):
        if is_lora_layer(layer):
            found.setdefault(f"{path}.{parameter_path(layer)}", []).append(path)
    return found


def parameter_path(layer: Layer) -> str:
    """Layers nest, one for each parameter of their base."""
    names, inner = [], layer
    while hasattr(inner, "base_layer"):
        names.append("base_layer")
        inner = inner.base_layer
    return ".".join([*names, getattr(layer, "parameter_name", "weight")])


def applied_adapters(layer: Layer) -> list[str]:
    """Those that its forward adds to its base."""
    if layer.disable_adapters or layer.merged:
        return []
    known = layer.lora_A
    return [name for name in layer.active_adapters if name in known]


def applied_factors(layer: Layer) -> list[nn.Module]:
    return [each[name] for name in applied_adapters(layer) for each in (layer.lora_A, layer.lora_B)]


def unmerge_if_disabled(layer: Layer) -> None:
    """As its own forward would, first of all."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()


def scale_tensor(scale: float | Tensor, device: torch.device) -> Tensor:
    """A number would be a constant of the kernels, and each new one would compile them again."""
    if isinstance(scale, Tensor):
        return scale
    with outside_any_call():  # CUDA graphs read a parameter in place
        return nn.Parameter(torch.tensor([scale], dtype=torch.float32, device=device), False)


def variant_of(layer: Layer, name: str) -> str | None:
    """What makes an adapter more than scale * b @ a."""
    if name in layer.lora_variant:
        return type(layer.lora_variant[name]).__name__
    if layer.lora_B[name].bias is not None:
        return "lora_bias=True"
    dropout = layer.lora_dropout[name]
    return "dropout, in training mode" if dropout.training and getattr(dropout, "p", 0) else None


def is_flipped(layer: Layer, projection: Projection) -> bool:
    """Whether the layer takes the projection's inputs for its outputs. Shapes cannot tell."""
    by_inputs = getattr(layer, "num_experts", 1) > 1 and not layer._did_swap_in_out_features
    return by_inputs != projection.transposed


def stacked_branch(layer: Layer, name: str, experts: int, flipped: bool, scale: Tensor) -> LowRank:
    """Views of the factors of a parameter that holds all the experts."""
    a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
    if layer.num_experts > 1:  # a is [experts * rank, inputs], but b is [outputs, rank * experts]
        a, b = a.view(experts, -1, a.shape[1]), b.view(b.shape[0], -1, experts).permute(2, 0, 1)
    else:  # the experts lie one below another in a matrix, and share a
        a, b = a.expand(experts, -1, -1), b.view(experts, -1, b.shape[1])
    return LowRank(b.mT, a.mT, scale) if flipped else LowRank(a, b, scale)


def adapted_matrix(layer: Layer, matrix: Tensor) -> Tensor:
    """For a small parameter whose use we cannot see, such as a router's or the experts' biases."""
    for name in applied_adapters(layer):
        a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
        with torch.autocast(matrix.device.type, enabled=False):
            matrix = matrix + (b @ a * layer.scaling[name]).to(matrix.dtype)
    return matrix


def is_being_adapted(module: Any) -> bool:
    """Whether PEFT's own forward has put a merged copy in the place of one of its parameters."""
    chains = child_table(module).get("parametrizations", {}).values()
    return any(type(step).__module__.startswith("peft.") for chain in chains for step in chain)


def state_of(layer: Layer) -> tuple[list[tuple[dict[str, Any], str]], list[Any]]:
    """What its forward reads besides its base: entries of tables, and containers of names."""
    own: dict[str, Any] = layer.__dict__
    children = child_table(layer)
    entries = [(own, name) for name in ("_active_adapter", "_disable_adapters", "merged_adapters")]
    entries += [(own, "scaling"), *[(children, name) for name in ("base_layer", "lora_A")]]
    for name in applied_adapters(layer):
        entries += [(child_table(children[factor]), name) for factor in ("lora_A", "lora_B")]
        entries.append((layer.scaling, name))
        if hasattr(dropout := layer.lora_dropout[name], "p"):
            entries += [(vars(dropout), "training"), (vars(dropout), "p")]
    active = [] if isinstance(layer.active_adapter, str) else [layer.active_adapter]
    return entries, [layer.merged_adapters, layer.r, *active]
