"""Blocks whose experts only a graph shows, such as Llama 4's, which run every expert.

`generate` calls a model's layers eagerly, so each such block is compiled in place.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from moefuse.inspection import explain
from moefuse.integrations.peft_layers import wraps_stack
from moefuse.loops.discovery import has_loop, required_parameters
from moefuse.loops.replica import replicate
from moefuse.torch_internals import is_compiled_in_place


def _stacks_in(block: Module) -> list[torch.Tensor]:
    """Those of a child that has several, and that neither loops nor asks the experts interface."""
    found: list[torch.Tensor] = []
    for child in block.children():
        stacks = [each for each in child.parameters(recurse=False) if each.dim() == 3]
        if hasattr(child, "is_transposed") or (stacks and has_loop(child)) or wraps_stack(child):
            return []
        found += stacks if len(stacks) > 1 else []
    return found


@torch.no_grad()
def _fuses(block: Module, stack: torch.Tensor) -> bool:
    for width in stack.shape[1:]:
        x = torch.empty(1, 2, width, dtype=stack.dtype, device="meta")
        with contextlib.suppress(Exception):  # the width is a guess
            if explain(replicate(block), x).fused:
                return True
    return False


def compile_blocks(model: Module, options: Mapping[str, Any] | None) -> None:
    """`options` are moefuse's own. None keeps those of an earlier call."""
    known: dict[Any, bool] = {}
    for block in model.modules():
        stacks = _stacks_in(block)
        if not stacks or has_loop(block) or len(required_parameters(block)) != 1:
            continue
        if (kind := (type(block), stacks[0].shape)) not in known:
            known[kind] = _fuses(block, stacks[0])
        if known[kind] and (options is not None or not is_compiled_in_place(block)):
            block.compile(backend="moefuse", options=dict(options or {}))
