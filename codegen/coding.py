"""How the kernels decode a stack of quantised weights, as their argument."""

import math
from collections.abc import Callable

import torch

from moefuse.codegen.printer import call, quoted, triton_dtype
from moefuse.ir.codes import E8M0_DTYPES, Code
from moefuse.ir.formats import OF_WEIGHTS, WHOLE, Format, blocks_in
from moefuse.ir.layout import Layout


def _working_dtype(
    code: Code, scale: torch.dtype | None, dtype: torch.dtype, arch: int
) -> torch.dtype:
    """Numbers of 16 bits are decoded in pairs, where they hold the codes and a tile's scales."""
    if dtype is torch.float16:
        return dtype if scale in (None, dtype, Code.FP8.dtype) else torch.float32
    # bf16 has too few bits for INT8, and no instruction converts FP8 to it.
    return torch.float32 if code.per_byte == 1 and code.is_native(arch) else dtype


def coding(
    format: Format,
    size: tuple[int, int],
    step: int,
    dtype: torch.dtype,
    arch: int,
    declare: Callable[[str], tuple[str | None, Layout | None]],
) -> str:
    """For tiles `step` deep, in a layer of `dtype`. `declare` gives the operands beside codes."""
    (rows, depth), operands = size, {name: declare(name) for name in OF_WEIGHTS}

    def grid(name: str) -> str:
        data, layout = operands[name]
        strides, kind = layout and layout.strides, None
        if layout and name == "scale":
            kinds = dict.fromkeys(E8M0_DTYPES, "e8m0") | {Code.FP8.dtype: "e4m3"}
            kind = kinds.get(layout.dtype)
        elif layout and name == "global_scale" and format.global_scales == 1:
            strides = (layout.strides[0], 0)
        swizzled = format.swizzled and name == "scale"
        return call(
            "Grid", data=data, strides=strides, kind=kind and quoted(kind), swizzled=swizzled
        )

    part_rows, blocks = rows // (1 + format.halves), blocks_in(depth, format.block_depth)
    scale = operands["scale"][1]
    assert scale
    working = _working_dtype(format.code, scale.dtype if blocks > 1 else None, dtype, arch)
    return call(
        "Coding",
        decode="decode",
        row_factors="row_factors",
        per_byte=format.code.per_byte,
        code=quoted(format.code),
        **{name: grid(name) for name in OF_WEIGHTS},
        part_rows=part_rows,
        block_rows=part_rows if format.block_rows == WHOLE else format.block_rows,
        block_depth=format.block_depth,
        blocks=blocks,
        run=math.gcd(step, format.block_depth),
        working=triton_dtype(working),
        has_fp8=Code.FP8.is_native(arch),
    )
