"""`save_quantized` and `load_quantized`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.ops.quantized import Quantized
from moefuse.quantization import archive
from moefuse.quantization.layers import Layer, layers_in, quantizable_layers
from moefuse.quantization.pretrained import build_model, describe_model, refuse_save_pretrained
from moefuse.quantization.stack import QuantizedStack
from moefuse.torch_internals import uncompiled


def _unwrapped(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return uncompiled(model)


def _stack_key(path: str, role: str, field: str) -> str:
    return f"{path}.{role}:{field}".removeprefix(".")


def _other_tensors(model: nn.Module, layers: Sequence[Layer]) -> dict[str, Tensor]:
    """All but these layers' weights. A model built on meta lacks even the buffers of no state."""
    weights = {name for layer in layers for name in layer.weight_names()}
    found: dict[str, Tensor] = {}
    for path, module in model.named_modules():
        if not isinstance(module, QuantizedStack):
            for listed in (module.named_parameters, module.named_buffers):
                found.update(listed(path, recurse=False, remove_duplicate=False))
    return {name: tensor for name, tensor in found.items() if name not in weights}


def save_quantized(model: nn.Module, path: str | os.PathLike[str]) -> Path:
    """Write the whole model to one safetensors file, atomically, and give that file's path.

    `path` is a folder, or the file itself if it ends in `.safetensors`.
    """
    model = _unwrapped(model)
    if not (layers := [layer for layer in layers_in(model) if layer.held()]):
        raise ValueError("model has no quantised experts: call moefuse.quantize first")
    tensors: dict[str, Tensor] = {}
    first_names: dict[int, str] = {}
    tied = {}
    for name, tensor in _other_tensors(model, layers).items():
        if (first := first_names.setdefault(id(tensor), name)) == name:
            tensors[name] = tensor
        else:
            tied[name] = first
    for layer in layers:
        for role, held in layer.held().items():
            tensors |= {_stack_key(layer.path, role, k): t for k, t in held.named_buffers()}
        # A loader of dense weights stops at these, where it would make up missing ones.
        tensors |= {name: torch.empty(0) for name in layer.weight_names()}
    if missing := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"`{missing[0]}` is on the meta device, so it has no values to save")
    settings = {
        layer.path: {role: held.settings for role, held in layer.held().items()} for layer in layers
    }
    dtypes = {layer.path: str(layer.held()["down"].dtype) for layer in layers}
    manifest = {"layers": settings, "dtypes": dtypes, "tied": tied, "model": describe_model(model)}
    archive.write(file := archive.locate(path), tensors, manifest)
    return file


def _take_stacks(
    tensors: dict[str, Tensor], path: str, roles: Mapping[str, dict[str, Any]]
) -> dict[str, Quantized]:
    stacks = {}
    for role, settings in roles.items():
        fields = dict(settings)
        if isinstance(fields["block"], list):
            fields["block"] = tuple(fields["block"])
        for field in set(Quantized._fields) - set(settings):
            fields[field] = tensors.pop(_stack_key(path, role, field))
        stacks[role] = Quantized(**fields)
    return stacks


def _check_match(file: Path, saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    for name in sorted({*saved, *own}):
        shapes = [list(each[name].shape) if name in each else "absent" for each in (own, saved)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{file} is of another model: `{name}` is {shapes[0]} in the model, and "
                f"{shapes[1]} in the file"
            )


def _assign(model: nn.Module, own: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    parameters: dict[int, nn.Parameter] = {}  # so that tied ones are one again
    for name, tensor in saved.items():
        if isinstance(old := own[name], nn.Parameter):
            tensor = parameters.setdefault(id(tensor), nn.Parameter(tensor, old.requires_grad))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


def load_quantized(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
) -> Any:
    """Read what `save_quantized` wrote. The model is returned prepared, in the file's dtypes.

    Args:
        path: as `save_quantized` was given it.
        model: one of the same shape, which may be on the meta device, to fill in place. A model of
            transformers needs none, since the file holds its config.
        device: by default the model's, or the CPU if that has none.
    """
    tensors, manifest = archive.read(file := archive.locate(path))
    if model is None:
        if manifest["model"] is None:
            raise ValueError(f"{file} is not of a model of transformers: pass `model` to be filled")
        model = build_model(manifest["model"])
    inner = _unwrapped(model)
    if device is None:
        device = next((each.device for each in inner.parameters() if not each.is_meta), "cpu")
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    stacks = {at: _take_stacks(tensors, at, roles) for at, roles in manifest["layers"].items()}

    layers = [each for each in quantizable_layers(inner) if each.path in stacks or each.held()]
    if unmatched := sorted(stacks.keys() ^ {layer.path for layer in layers}):
        raise ValueError(f"{file} is of another model: only one has quantised `{unmatched[0]}`")
    for layer in layers:
        layer.check(stacks[layer.path])
        for name in layer.weight_names():
            tensors.pop(name, None)
    tensors |= {name: tensors[first] for name, first in manifest["tied"].items()}
    _check_match(file, tensors, own := _other_tensors(inner, layers))

    _assign(inner, own, tensors)
    for layer in layers:
        dtype = getattr(torch, manifest["dtypes"][layer.path].removeprefix("torch."))
        layer.install(stacks[layer.path], dtype)
    refuse_save_pretrained(inner)
    return model.eval()
