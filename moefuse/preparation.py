"""`prepare`, `compile` and `from_pretrained`: get a model whose experts are fused."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from moefuse.backend import split_options
from moefuse.integrations.peft import prepare_wrappers
from moefuse.ir.options import Options
from moefuse.loops import replace_loops
from moefuse.loops.forward import fused_forward
from moefuse.ops.planning import warn_unfused


def _uses_transformers(model: Module) -> bool:
    if sys.modules.get("transformers") is None:
        return False
    configs = (vars(module).get("config") for module in model.modules())
    marks = ("_attn_implementation", "_experts_implementation")
    return any(hasattr(config, mark) for config in configs for mark in marks)


def _prepare(model: Module, keywords: Mapping[str, Any] | None) -> None:
    """`keywords` are those of `torch.compile`. None keeps those of an earlier call."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    options = None
    if keywords is not None:
        ours, _ = split_options(keywords.get("options") or {}, keywords.get("mode"))
        options = ours.changed()
    if options is not None or not hasattr(model, "moefuse_options"):
        model.moefuse_options = options or {}  # type: ignore[assignment]  # a pool's layers read it
    refused = {}
    if _uses_transformers(model):
        from moefuse.integrations import blocks, transformers

        refused = transformers.fuse_experts(model, options)
        transformers.compile_decode(model, keywords)
        blocks.compile_blocks(model, options)
    replace_loops(model, options)
    prepare_wrappers(model)
    for module, reason in refused.items():
        if not fused_forward(module):  # its own loop may have been replaced instead
            warn_unfused(type(module).__name__, reason)


def prepare[Model: Module](model: Model, **options: Any) -> Model:
    """Make the model's experts call the fused operator, in eager code and in `generate` too.

    The model is changed in place. `options` are moefuse's own, such as `deterministic`.
    """
    Options.parse(options)
    _prepare(model, {"options": options} if options else None)
    return model


def compile(model: Module, **keywords: Any) -> Any:
    """`prepare`, then `torch.compile` with this backend. `generate` gets the keywords too."""
    compiled = torch.compile(model, backend="moefuse", **keywords)  # checks them, and is lazy
    _prepare(model, keywords)
    return compiled


def from_pretrained(name: str | os.PathLike[str], auto_class: Any = None, **keywords: Any) -> Any:
    """Load and prepare a transformers model. If it is quantised, its experts stay packed.

    `name` is a model id or a folder. `auto_class` is `AutoModelForCausalLM` by default, and gets
    the keywords, such as `device_map` and `dtype`.
    """
    from moefuse.integrations.checkpoints.loading import load

    return prepare(load(os.path.expanduser(name), auto_class, keywords))
