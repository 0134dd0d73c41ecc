"""Fine-grained FP8, as DeepSeek and Qwen3 have it, and the MXFP4 of gpt-oss."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from moefuse.integrations.checkpoints.files import StoredWeight
from moefuse.integrations.checkpoints.scheme import FLOATS, Method, Scheme
from moefuse.ir.codes import E8M0_DTYPES
from moefuse.ir.formats import WHOLE
from moefuse.ops.quantized import PER_BYTE, STORAGE, Quantized

MXFP4 = Scheme("mxfp4", (1, 32))
SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")  # each multiplies
INPUT_SCALE_NAMES = ("activation_scale", "input_scale")
FP8_CODES = {"fp8": torch.float8_e4m3fn, "mxfp4": torch.int8}  # as DeepSeek-V4 stores its experts


def fp8_scheme(block: Sequence[int] | None, is_static: bool, is_fp4: bool) -> Scheme:
    """With no block, a weight has one scale, and so has a token."""
    rows, depth = block or (WHOLE, WHOLE)
    input_block = None if is_static or not block else depth
    weights = MXFP4 if is_fp4 else Scheme("fp8", (rows, depth))
    return replace(weights, inputs="fp8", input_scale=is_static, input_block=input_block)


class FineGrainedFp8(Method):
    PARTS = (*SCALE_NAMES, *INPUT_SCALE_NAMES)

    def scheme(self, layer: str) -> Scheme:
        activations = str(self.config.get("activation_scheme", "dynamic")).lower()
        self.require("the activation_scheme", activations, "dynamic", "static")
        is_fp4 = self.config.get("expert_dtype") == "fp4" and ".experts." in layer
        return fp8_scheme(self.config.get("weight_block_size"), activations == "static", is_fp4)

    def read(self, weight: StoredWeight, scheme: Scheme) -> Quantized:
        codes = weight.read("weight", [FP8_CODES[scheme.format]], None, None)
        grid = scheme.grid(len(codes), codes.shape[1] * PER_BYTE[scheme.format])
        scale = weight.read(weight.first(*SCALE_NAMES), (*FLOATS, *E8M0_DTYPES), *grid)
        static = None
        if scheme.input_scale:
            static = weight.read(weight.first(*INPUT_SCALE_NAMES), FLOATS, 1)
        return scheme.single(codes.view(STORAGE[scheme.format]), scale, input_scale=static)


class Mxfp4(Method):
    PARTS = ("weight_scales",)
    EXPERT_PARTS = 1

    def scheme(self, layer: str) -> Scheme:
        return MXFP4

    def read(self, weight: StoredWeight, scheme: Scheme) -> Quantized:
        blocks = weight.read("weight_blocks", [torch.uint8], None, None, scheme.block[1] // 2)
        scale = weight.read("weight_scales", E8M0_DTYPES, *blocks.shape[:2])
        return scheme.single(blocks.flatten(1), scale)
