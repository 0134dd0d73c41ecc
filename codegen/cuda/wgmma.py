"""Hopper's matrix product, which has an instruction with its own operand list for each height."""

import textwrap

import torch

from moefuse.codegen.module import TRITON_TYPES
from moefuse.codegen.printer import LINE_WIDTH, indent


def print_product(height: int, dtype: torch.dtype) -> str:
    """d = weights [64, 16] times rows [height, 16], plus d if it `adds`."""
    count, number = height // 2, TRITON_TYPES[dtype].replace("fp", "f")
    sums = textwrap.wrap(", ".join(f"%{index}" for index in range(count)), LINE_WIDTH)
    instruction = [
        f"{{ .reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0;",
        f"wgmma.mma_async.sync.aligned.m64n{height}k16.f32.{number}.{number} {{",
        *sums,
        f"}}, %{count}, %{count + 1}, adds, 1, 1, %{count + 3}, 0; }}",
    ]
    lines = [
        *(f'"{line}"' for line in instruction),
        *textwrap.wrap(": " + ", ".join(f'"+f"(d[{i}])' for i in range(count)), LINE_WIDTH),
        ': "l"(weights), "l"(rows), "r"(adds), "n"(int(TRANSPOSED)));',
    ]
    parameters = f"Height<{height}>, float* d, uint64 weights, uint64 rows, int adds"
    body = indent("asm volatile(", indent(*lines))
    return (
        f"template <bool TRANSPOSED>\nstatic __device__ void multiply({parameters}) {{\n{body}\n}}"
    )
