"""Check the quantised weights of `ops.moe`, and part them into operands and formats."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.ir.codes import Code
from moefuse.ir.formats import FP4_INPUT_BLOCK, OF_WEIGHTS, OPERAND_DTYPES, WHOLE, Format, Rounding
from moefuse.ir.options import check_choice
from moefuse.ir.spec import Operands

# Each format's code, and the depth of its blocks unless `block` gives one.
FORMATS = {
    "int8": ("int8", WHOLE),
    "int4": ("int4", WHOLE),
    "fp8": ("fp8", WHOLE),
    "nvfp4": ("fp4", 16),
    "mxfp4": ("fp4", 32),
}
INPUT_FORMATS = ("int8", "fp8", "nvfp4")
STORAGE = {name: Code(code).dtype for name, (code, _) in FORMATS.items()}
PER_BYTE = {name: Code(code).per_byte for name, (code, _) in FORMATS.items()}
DIMENSIONS = {"scale": 3, "zero": 3, "global_scale": 2, "smoothing": 2, "input_scale": 1}
SHAPES = {
    "global_scale": "[E] or [E, 2]",
    "smoothing": "[depth] or [E, depth]",
    "input_scale": "[] or [E]",
}


class Quantized(NamedTuple):
    """A stack of weights [E, rows, depth]: (code - zero) * scale * global_scale.

    Attributes:
        codes: int8 or float8_e4m3fn; or uint8 [E, rows, depth / 2], with the low nibble first.
        scale: [E, blocks down, blocks along]; or [E, rows] for each row; or [E] for each expert.
            uint8 and float8_e8m0fnu hold powers of two.
        format: "int8", "int4", "fp8", "nvfp4" or "mxfp4".
        block: the depth of a group, or (rows, depth) of a block. -1 is the whole dimension.
        zero: like `scale`. Without it, int4's is 8.
        global_scale: [E]; or [E, 2] for gate and up, in the order of their rows.
        halves: the blocks start anew at the middle row, as where gate and up were stored apart.
        swizzled: `scale` holds tiles of 128 x 4, as Blackwell's tensor cores read them.
        smoothing: [depth] or [E, depth]. It multiplies the input.
        inputs: "int8", "fp8" or "nvfp4", if the input is rounded to that, after smoothing.
        input_scale: [] or [E], if that rounding has a static scale: input = code * input_scale.
        input_block: 128 gives each so many inputs a dynamic scale. By default each token has one.
    """

    codes: Tensor
    scale: Tensor
    format: str
    block: int | tuple[int, int] | None = None
    zero: Tensor | None = None
    global_scale: Tensor | None = None
    halves: bool = False
    swizzled: bool = False
    smoothing: Tensor | None = None
    inputs: str | None = None
    input_scale: Tensor | None = None
    input_block: int | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the weights that it stands for."""
        experts, rows, length = self.codes.shape
        return experts, rows, length * PER_BYTE[self.format]

    def dequantized(self, interleaved: bool = False) -> Tensor:
        """The weights in fp32, without `smoothing`."""
        return read_format(format_fields(self)).dequantized(
            self.codes, operands_of(self), interleaved
        )


def stored(stack: Any) -> Any:
    """The tensor that holds the weights."""
    return stack.codes if isinstance(stack, Quantized) else stack


def _transposed(stack: Quantized) -> Quantized:
    """From [E, depth, rows] to [E, rows, depth]. `block` is always (rows, depth)."""

    def turned(grid: Any) -> Any:
        return grid.mT if isinstance(grid, Tensor) and grid.dim() == 3 else grid

    scale = stack.scale if stack.swizzled else turned(stack.scale)
    return stack._replace(codes=turned(stack.codes), scale=scale, zero=turned(stack.zero))


def _block(stack: Quantized) -> tuple[int, int]:
    block, depth = stack.block, FORMATS[stack.format][1]
    if block is None:
        return WHOLE if stack.scale.dim() == 1 else 1, depth
    sizes = block if isinstance(block, tuple | list) else (1, block)
    if len(sizes) != 2 or not all(isinstance(size, int | torch.SymInt) for size in sizes):
        raise TypeError(f"block must be an int or a pair (rows, depth), got {block!r}")
    return int(guard_scalar(sizes[0])), int(guard_scalar(sizes[1]))


def operands_of(stack: Quantized) -> dict[str, Tensor]:
    """In the shapes and the order of `Format`."""
    found = {}
    for name in OPERAND_DTYPES:
        if (tensor := getattr(stack, name)) is None:
            continue
        dims = 2 if name == "scale" and stack.swizzled else DIMENSIONS[name]
        if tensor.dim() > dims and (name == "input_scale" or dims < DIMENSIONS[name]):
            tensor = tensor.flatten(dims - 1)
        for _ in range(dims - tensor.dim()):
            tensor = tensor.unsqueeze(0 if name == "smoothing" else -1)
        found[name] = tensor
    return found


def format_fields(stack: Quantized) -> tuple[Any, ...]:
    """Plain values, which Dynamo can pass on as a constant."""
    given = operands_of(stack)

    def count(name: str, dim: int) -> int:
        return int(guard_scalar(given[name].shape[dim])) if name in given else 0

    rounding = None
    if stack.inputs is not None:
        block = stack.input_block or (FP4_INPUT_BLOCK if stack.inputs == "nvfp4" else WHOLE)
        rounding = (FORMATS[stack.inputs][0], int(guard_scalar(block)), count("input_scale", 0))
    flags = (bool(stack.halves), bool(stack.swizzled), "zero" in given)
    counts = (count("global_scale", 1), count("smoothing", 0))
    return (FORMATS[stack.format][0], *_block(stack), *flags, *counts, rounding)


def read_format(fields: tuple[Any, ...]) -> Format:
    code, *middle, rounding = fields
    return Format(Code(code), *middle, rounding and Rounding(Code(rounding[0]), *rounding[1:]))  # type: ignore[call-arg]


def check_kinds(name: str, stack: Quantized) -> None:
    """What must hold before anything is read off it. The plan checks the shapes."""
    check_choice(f"{name}.format", stack.format, FORMATS)
    if stack.inputs is not None:
        check_choice(f"{name}.inputs", stack.inputs, INPUT_FORMATS)
    elif stack.input_scale is not None or stack.input_block is not None:
        raise ValueError(f"{name}.input_scale and input_block need `inputs`, which is None")
    for field in ("codes", *OPERAND_DTYPES):
        value = getattr(stack, field)
        if not isinstance(value, Tensor) and (value is not None or field in ("codes", "scale")):
            raise TypeError(f"{name}.{field} must be a tensor, got {type(value).__name__}")
        if field in SHAPES and value is not None and not (value.dim() <= 2 and value.numel()):
            raise ValueError(f"{name}.{field} must be {SHAPES[field]}, got {list(value.shape)}")
    if not isinstance(stack.input_block, int | torch.SymInt | None):
        raise TypeError(f"{name}.input_block must be an int, got {stack.input_block!r}")
    if stack.format == "nvfp4" and stack.scale.dtype is torch.uint8:  # it would mean E8M0
        raise TypeError(
            f"{name}.scale must be a float for nvfp4, got torch.uint8: "
            "if its bytes are E4M3, pass scale.view(torch.float8_e4m3fn)"
        )


class Packing(NamedTuple):
    """A call's quantised stacks by their operands' names, as [E, rows, depth]."""

    stacks: tuple[tuple[str, Quantized], ...] = ()
    x_scale: Tensor | None = None

    def fields(self, name: str) -> tuple[Any, ...] | None:
        found = [format_fields(stack) for own, stack in self.stacks if own == name]
        return found[0] if found else None

    def operands(self) -> dict[str, Tensor]:
        """In the order of `MoeSpec.format_shapes`. A gate's inputs are its up's."""
        found = {
            f"{name}_{field}": tensor
            for name, stack in self.stacks
            for field, tensor in operands_of(stack).items()
            if name != "gate" or field in OF_WEIGHTS
        }
        if (scale := self.x_scale) is not None:
            found["x_scale"] = scale.reshape(-1, scale.shape[-1])
        return found


def packing_of(given: Operands[Any], is_transposed: bool, x_scale: Tensor | None) -> Packing:
    named = (("gate", given.gate), ("up", given.up), ("down", given.down))
    stacks = [
        (name, _transposed(stack) if is_transposed else stack)
        for name, stack in named
        if isinstance(stack, Quantized)
    ]
    return Packing(tuple(stacks), x_scale)


def check_pair(gate: Any, up: Any) -> None:
    kinds = [format_fields(each) if isinstance(each, Quantized) else None for each in (gate, up)]
    if kinds[0] != kinds[1]:
        first, second = (repr(read_format(each)) if each else "dense weights" for each in kinds)
        raise ValueError(f"gate and up must have one format, got {first} and {second}")
    if kinds[0]:
        check_shared_inputs(gate, up)


def check_shared_inputs(gate: Quantized, up: Quantized) -> None:
    if gate.smoothing is not up.smoothing or gate.input_scale is not up.input_scale:
        raise ValueError("gate and up read one input: give both the same smoothing and input_scale")
