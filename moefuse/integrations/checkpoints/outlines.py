"""Give a model on the meta device the packed experts that its checkpoint's config describes."""

from typing import Any

import torch

from moefuse.integrations.checkpoints.scheme import Method
from moefuse.integrations.checkpoints.stacks import experts_in, stack_shape
from moefuse.integrations.experts import check_quantized, install_quantized, stack_names
from moefuse.ops.quantized import Quantized

SCALE_DTYPES = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.uint8, "fp8": torch.float32}


def outline_experts(model: Any, method: Method) -> None:
    """If any cannot be packed, none is."""
    outlines: dict[Any, list[Quantized]] = {}
    for path, module in experts_in(model):
        if method.skips(f"{path}.0.down_proj"):
            continue
        outlines[module] = pair = []
        for name in stack_names(module):
            scheme = method.scheme(f"{path}.0.{name.removeprefix('gate_')}")
            parts = method.EXPERT_PARTS if name == "gate_up_proj" else 1
            scale_dtype = SCALE_DTYPES.get(scheme.format, model.dtype)
            pair.append(scheme.outline(stack_shape(module, name), parts, scale_dtype))
        check_quantized(module, *pair)
    for module, pair in outlines.items():
        install_quantized(module, *pair)
