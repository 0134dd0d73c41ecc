"""Read the parameters of transformers' `FP8Experts` as quantised stacks, where they lie."""

from typing import Any

import torch

from moefuse.integrations.checkpoints.floats import FP8_CODES, fp8_scheme
from moefuse.ir.formats import WHOLE
from moefuse.ops.planning import CannotFuse
from moefuse.ops.quantized import STORAGE, Quantized

USE_OUR_LOADER = "load the checkpoint with moefuse.from_pretrained"


def is_fp8_experts(module: Any) -> bool:
    return hasattr(module, "down_proj_scale_inv")


def fp8_stack(module: Any, name: str) -> Quantized:
    """Views, made on each call, so that the module keeps its `state_dict`."""
    codes, scale = getattr(module, name), getattr(module, f"{name}_scale_inv")
    if codes.dtype not in FP8_CODES.values():
        raise CannotFuse(f"its weights must be FP8 or packed FP4, got {codes.dtype}")
    is_static = module.activation_scheme == "static"
    scheme = fp8_scheme(module.block_size, is_static, codes.dtype == torch.int8)
    rows, halves = codes.shape[1], False
    if name == "gate_up_proj" and scheme.splits_block(rows // 2):
        halves = scale.shape[1] != scheme.grid(rows, 1)[0]
        if not halves and scheme.block[0] != WHOLE and scale.shape[1] % 2 == 0:
            raise CannotFuse(
                f"its scales do not show whether a block spans gate and up: {USE_OUR_LOADER}"
            )
    static = getattr(module, f"{name}_activation_scale").detach() if is_static else None
    codes = codes.detach().view(STORAGE[scheme.format])
    return scheme.stack(codes, scale.detach(), halves=halves, input_scale=static)
