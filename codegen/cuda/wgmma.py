"""Hopper's matrix product, which has an instruction with its own operand list for each height.

Each makes d = weights [64, depth] times rows [height, depth], plus d if it `adds`.
"""

import textwrap

import torch

from moefuse.codegen.module import TRITON_TYPES
from moefuse.codegen.printer import LINE_WIDTH, indent
from moefuse.ir.codes import Code


def _print(name: str, height: int, kind: str, tail: str, held: bool = False) -> str:
    """`kind` follows the height in the mnemonic, and `tail` ends the operands."""
    count, output = height // 2, '"+r"((int&)d[{}])' if ".s32" in kind else '"+f"(d[{}])'
    sums = textwrap.wrap(", ".join(f"%{index}" for index in range(count)), LINE_WIDTH)
    inputs = ['"l"(rows)', '"r"(adds)']
    inputs += [f'"r"(weights[{i}])' for i in range(4)] if held else ['"l"(weights)']
    left = ", ".join(f"%{count + index}" for index in range(2, len(inputs)))
    if "TRANSPOSED" in tail:
        tail = tail.replace("TRANSPOSED", f"%{count + len(inputs)}")
        inputs.append('"n"(int(TRANSPOSED))')
    instruction = [
        f"{{ .reg .pred adds; setp.ne.b32 adds, %{count + 1}, 0;",
        f"wgmma.mma_async.sync.aligned.m64n{height}{kind} {{",
        *sums,
        f"}}, {f'{{{left}}}' if held else left}, %{count}, adds{tail}; }}",
    ]
    outputs = ", ".join(map(output.format, range(count)))
    lines = [
        *(f'"{line}"' for line in instruction),
        *textwrap.wrap(f": {outputs}", LINE_WIDTH),
        f": {', '.join(inputs)});",
    ]
    weights = "const uint32* weights" if held else "uint64 weights"
    parameters = f"Height<{height}>, float* d, {weights}, uint64 rows, int adds"
    body = indent("asm volatile(", indent(*lines))
    return f"static __device__ void {name}({parameters}) {{\n{body}\n}}"


def _of_halves(dtype: torch.dtype) -> str:
    number = TRITON_TYPES[dtype].replace("fp", "f")
    return f"k16.f32.{number}.{number}"


def print_product(height: int, dtype: torch.dtype) -> str:
    text = _print("multiply", height, _of_halves(dtype), ", 1, 1, TRANSPOSED, 0")
    return f"template <bool TRANSPOSED>\n{text}"


def print_held_product(height: int, dtype: torch.dtype) -> str:
    """The weights are in registers."""
    return _print("multiply_held", height, _of_halves(dtype), ", 1, 1, 0", held=True)


def print_code_product(height: int, code: Code) -> str:
    kind, tail = ("k32.s32.s8.s8", "") if code is Code.INT8 else ("k32.f32.e4m3.e4m3", ", 1, 1")
    return _print("multiply_codes", height, kind, tail)
