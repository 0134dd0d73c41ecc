"""Point a transformers model's experts, and its compiled decode, at moefuse."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.nn import Module
from transformers import CompileConfig, PretrainedConfig, PreTrainedModel

from moefuse.ops.planning import CannotFuse


class _OurCompileConfig(CompileConfig):
    """A class of its own, to tell it from one that the user chose."""


def _decode_config(keywords: Mapping[str, Any]) -> CompileConfig:
    fields = {field.name for field in dataclasses.fields(CompileConfig)}
    config: Any = _OurCompileConfig(
        backend="moefuse", **{key: value for key, value in keywords.items() if key in fields}
    )
    if config.options is not None:  # `torch.compile` takes a mode or options
        config.options = {"mode": config.mode or CompileConfig().mode, **config.options}
        config.mode = None
    return config


def compile_decode(model: Module, keywords: Mapping[str, Any] | None) -> None:
    """`keywords` are those of `torch.compile`. None keeps those of an earlier call."""
    for module in model.modules():
        generation = vars(module).get("generation_config")
        if generation is None or not hasattr(generation, "compile_config"):
            continue
        chosen = generation.compile_config
        if chosen is None or (keywords is not None and isinstance(chosen, _OurCompileConfig)):
            module.generation_config = generation = copy.copy(generation)  # it may be shared
            generation.compile_config = _decode_config(keywords or {})


def _switch_configs(model: Module, chosen: list[Module], kept: list[Module], name: str) -> None:
    """The implementation is a field of the config, which another model may share: so copy it."""
    holders = set(chosen)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and not holders.isdisjoint(part.modules()):
            holders.update(part.modules())
    copies: dict[int, Any] = {}  # one memo, so that sub-configs stay those of their parents
    for holder in holders.difference(kept):
        for key, value in list(vars(holder).items()):
            if isinstance(value, PretrainedConfig) or (key == "config" and holder in chosen):
                setattr(holder, key, config := copy.deepcopy(value, copies))
                # `set_experts_implementation` passes over bare blocks and nested sub-configs.
                config._experts_implementation = name


def fuse_experts(model: Module, options: dict[str, Any] | None) -> dict[Module, str]:
    """Gives the experts that were left as they are, each with the reason.

    `options` are moefuse's own. None keeps those of an earlier call.
    """
    candidates: list[Any] = [
        module
        for module in model.modules()
        if hasattr(module, "has_gate")
        and hasattr(vars(module).get("config"), "_experts_implementation")
    ]
    kept = {
        module: "its MXFP4 weights are laid out for other kernels: use moefuse.from_pretrained"
        for module in model.modules()
        if hasattr(module, "down_proj_precision_config")
    }
    if not candidates:  # as in transformers 4, which has no experts interface
        return kept
    from moefuse.integrations import experts

    chosen = []
    for module in candidates:
        origin, current = experts.origin_of(module), module.config._experts_implementation
        origin = dataclasses.replace(
            origin,
            implementation=origin.implementation if current == experts.NAME else current or "eager",
            owner=experts.dispatching_class(module),
            options=origin.options if options is None else options,
        )
        try:
            if current != experts.NAME:
                if origin.owner is None:
                    raise CannotFuse("it has implementations of its own")
                experts.check_fusable(module, origin)
                chosen.append(module)
            module.moefuse_origin = origin
        except CannotFuse as refusal:
            kept[module] = str(refusal)
    _switch_configs(model, chosen, list(kept), experts.NAME)
    return kept
