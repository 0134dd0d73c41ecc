"""Read PEFT's LoRA layers, without importing PEFT."""

import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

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


def wraps_stack(module: Any) -> bool:
    return wraps_parameter(module) and module.num_experts > 1


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward


def is_lora_layer(module: Any) -> bool:
    return wraps_parameter(module) or (_is(module, "Linear") and is_linear(module.base_layer))


def base_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, less those in which LoRA layers keep their adapters."""
    passed_over: set[nn.Module] = set()
    for path, part in module.named_modules(passed_over):
        if is_lora_layer(part):
            passed_over.update(set(part.children()) - {part.base_layer})
        yield path, part


def base_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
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


@functools.cache  # for good, since a captured CUDA graph may still read one
def _on_device(scales: tuple[float, ...], device: torch.device) -> Tensor:
    with outside_any_call():
        return torch.tensor(scales, dtype=torch.float32, device=device)


def scale_tensor(device: torch.device, *scales: Any) -> Tensor:
    """A number would be a constant of the kernels, and each new one would compile them again."""
    return scales[0] if isinstance(scales[0], Tensor) else _on_device(scales, device)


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
    by_inputs = wraps_stack(layer) and not layer._did_swap_in_out_features
    return by_inputs != projection.transposed


def keeps_layout(b: Tensor) -> bool:
    """A CPU gains nothing by columns, and its fused optimizers would misread an earlier state."""
    return b.is_cpu and b.requires_grad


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


class State(NamedTuple):
    """What a layer's forward reads besides its base, by the cheapest way to notice a change."""

    entries: list[tuple[dict[str, Any], str]]  # of tables, which may come to hold another object
    growing: list[Any]  # containers whose lengths may change
    settings: list[Any]  # containers whose contents may


def state_of(layer: Layer) -> State:
    own: dict[str, Any] = layer.__dict__
    children = child_table(layer)
    names = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
    entries = [(children, "base_layer"), *[(own, name) for name in names]]
    for name in applied_adapters(layer):
        entries += [(child_table(children[factor]), name) for factor in ("lora_A", "lora_B")]
        entries.append((layer.scaling, name))
        if hasattr(dropout := layer.lora_dropout[name], "p"):
            entries += [(vars(dropout), "training"), (vars(dropout), "p")]
    settings = [] if isinstance(layer.active_adapter, str) else [layer.active_adapter]
    if not layer.r.keys() >= set(layer.active_adapters):  # it may yet be given the others
        settings.append(layer.r)
    return State(entries, [own, layer.merged_adapters], settings)
