"""A quantised stack's format and its scales, as the struct that `codes.cuh` calls `F`."""

import torch

from moefuse.codegen.cuda.module import CUDA_TYPES, CudaEntry
from moefuse.codegen.cuda.record import Record
from moefuse.codegen.layer import Layer
from moefuse.ir.codes import Code
from moefuse.ir.formats import OF_WEIGHTS, WHOLE, Format
from moefuse.ir.layout import ALIGNMENT, Layouts
from moefuse.ir.spec import MoeSpec, Pairing

# Hopper adds up products of FP8 in about 14 bits. A deeper sum is moved to fp32 block by block.
DEEPEST_FP8_SUM = 4096


def suits_formats(spec: MoeSpec, layouts: Layouts) -> bool:
    """The CUDA kernels read codes in aligned runs along each row, and integer zero points."""
    for stack in filter(spec.format_of, spec.stacks):
        codes, zero = layouts[stack], layouts.get(f"{stack}_zero")
        if not codes.suits_tma(2) or spec.operand_shapes(0)[stack][2] % ALIGNMENT:
            return False
        if zero and zero.dtype.is_floating_point:
            return False
    gates = [(f"gate_{part}", f"up_{part}") for part in OF_WEIGHTS if f"gate_{part}" in layouts]
    return all(layouts[gate].dtype == layouts[up].dtype for gate, up in gates)


def is_grouped(format: Format, depth: int, multiplies_codes: bool) -> bool:
    """Whether scales apply before a sum is complete."""
    if multiplies_codes and format.code is Code.FP8 and depth > DEEPEST_FP8_SUM:
        return True
    input_block = format.rounding.block if format.rounding and multiplies_codes else WHOLE
    return format.zeros or (format.block_depth, input_block) != (WHOLE, WHOLE)


def print_format(
    layer: Layer, entry: CudaEntry, stack: str, multiplies_codes: bool = False
) -> Record:
    """Gate and up have one definition, and a value each."""
    spec, side = layer.spec, "down" if stack == "down" else "up"
    format, (rows, depth) = spec.format_of(stack), spec.stack_size(stack)
    if format is None:
        return Record("Dense")
    record, rounding = Record(f"{side.capitalize()}Format"), format.rounding
    record.constants(
        PER_BYTE=format.code.per_byte,
        ROWS=rows,
        DEPTH=depth,
        BLOCK_ROWS=rows if format.block_rows == WHOLE else format.block_rows,
        BLOCK_DEPTH=depth if format.block_depth == WHOLE else format.block_depth,
        GROUPED=is_grouped(format, depth, multiplies_codes),
        HALVES=format.halves,
        INTERLEAVED=side == "up" and spec.pairing is Pairing.INTERLEAVED,
        SWIZZLED=format.swizzled,
        ZEROS=format.zeros,
        GLOBAL_SCALES=format.global_scales,
        CHANGES_INPUTS=format.changes_inputs,
        SMOOTHINGS=format.smoothings,
        STATIC_SCALES=rounding.static_scales if rounding else 0,
        INPUT_BLOCK=max(0, rounding.block) if rounding else 0,
    )
    codes = f"CODE = Code::{format.code}, ROUNDING = Code::{rounding.code if rounding else 'none'}"
    record.declare(f"static constexpr Code {codes};")
    for part in (*OF_WEIGHTS, "smoothing", "input_scale"):
        layout = layer.layouts.get(name := f"{stack if part in OF_WEIGHTS else side}_{part}")
        dtype = layout.dtype if layout else torch.float32
        dtype = torch.float8_e8m0fnu if (part, dtype) == ("scale", torch.uint8) else dtype
        record.declare(f"using {part.partition('_')[0].capitalize()} = {CUDA_TYPES[dtype]};")
        data = entry.pointer(name, dtype) if layout else "nullptr"
        if part not in OF_WEIGHTS:
            record.pointer(part, data, dtype)
        elif layout:
            record.stack(part, data, layout._replace(dtype=dtype))
        else:
            record.field(part, "Stack<float>", "{}")
    if record.definition not in entry.definitions:
        entry.definitions.append(record.definition)
    return record
