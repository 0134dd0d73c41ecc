"""How a projection's weights are quantised, and what is done to its inputs on their way in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse.ir.codes import E8M0_DTYPES, INT4_OFFSET, Code, scale_values

WHOLE = -1  # a block that spans its dimension
GROUP_STEP = 16  # the depth of the smallest matrix product
FP4_INPUT_BLOCK = 16
BYTE_PRODUCT_BLOCK = 128  # a product of bytes can take a new scale after this depth
SWIZZLE_ROWS, SWIZZLE_GROUPS = 128, 4
SMALLEST_SCALE = 2.0**-100  # of inputs; it has a reciprocal, where a block is all zeros

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
OPERAND_DTYPES = {
    "scale": (*_FLOATS, torch.float8_e4m3fn, *E8M0_DTYPES),
    "zero": (torch.uint8, torch.int8, *_FLOATS),
    "global_scale": _FLOATS,
    "smoothing": _FLOATS,
    "input_scale": _FLOATS,
}
OF_WEIGHTS = ("scale", "zero", "global_scale")  # each stack has its own, and is read in place


def blocks_in(size: int, block: int) -> int:
    return 1 if block == WHOLE else math.ceil(size / block)


def _check_block(what: str, block: int) -> None:
    if block != WHOLE and (block < 1 or block % GROUP_STEP):
        raise ValueError(f"{what} must be -1 or a multiple of {GROUP_STEP}, got {block}")


@dataclass(frozen=True)
class Rounding:
    """input = code * scale, with code = nearest(input * (1 / scale)).

    A static scale is given. Any other is a block's largest size over the largest code. FP4 has
    both: the block's is stored as FP8, in units of the static one.
    """

    code: Code
    block: int = WHOLE
    static_scales: int = 0  # none, one for all experts, or one for each

    def __post_init__(self) -> None:
        allowed = [WHOLE] if self.static_scales else [WHOLE, BYTE_PRODUCT_BLOCK]
        if self.block not in (allowed := [FP4_INPUT_BLOCK] if self.code is Code.FP4 else allowed):
            raise ValueError(
                f"{self.code} inputs with {'a' if self.static_scales else 'no'} static scale take "
                f"a block of {' or '.join(map(str, allowed))}, got {self.block}"
            )

    @property
    def is_static(self) -> bool:
        return bool(self.static_scales) and self.code is not Code.FP4

    def __call__(self, rows: Tensor, static: Tensor | None) -> Tensor:
        """`rows` are fp32 [n, depth], and `static` is [n or 1, 1]."""
        depth = rows.shape[1]
        block = depth if self.block == WHOLE else self.block
        scale = rows.new_ones(1, 1, 1) if static is None else static.float()[..., None]
        blocks = torch.nn.functional.pad(rows.detach(), (0, -depth % block))
        blocks = blocks.unflatten(1, (-1, block))
        if not self.is_static:
            own = blocks.abs().amax(2, keepdim=True) * (1 / self.code.largest)
            is_stored = self.code is Code.FP4
            scale = Code.FP8.nearest(own * scale.reciprocal()) * scale if is_stored else own
        scale = scale.detach().clamp(min=SMALLEST_SCALE)
        rounded = (self.code.nearest(blocks * scale.reciprocal()) * scale).flatten(1)[:, :depth]
        return rounded + (rows - rows.detach()) if rows.requires_grad else rounded


@dataclass(frozen=True)
class Format:
    """weight = (code - zero) * scale * global_scale. Each scale serves a block of the weights.

    The weights multiply rounding(input * smoothing). LoRA reads the input as it came.
    """

    code: Code
    block_rows: int = 1
    block_depth: int = WHOLE
    halves: bool = False  # the blocks start anew at the middle row, where up follows gate
    swizzled: bool = False  # the scales lie in tiles of 128 x 4
    zeros: bool = False
    global_scales: int = 0  # for each expert: none, one, or one each for gate and up
    smoothings: int = 0  # none, one vector for all experts, or one for each
    rounding: Rounding | None = None

    def __post_init__(self) -> None:
        _check_block("a group size", self.block_depth)
        if self.block_rows != 1:
            _check_block("a block's height, unless it is 1,", self.block_rows)
        if self.zeros and not self.code.is_integer:
            raise ValueError(f"zero points go with int8 or int4 weights, got {self.code}")

    def __str__(self) -> str:
        block = " x ".join("all" if n == WHOLE else str(n) for n in self.block)
        extras = ["zero points"] * self.zeros + ["smoothing"] * bool(self.smoothings)
        if rounding := self.rounding:
            per = "token" if rounding.block == WHOLE else rounding.block
            extras.append(
                f"{rounding.code} inputs {'static' if rounding.is_static else f'per {per}'}"
            )
        return ", ".join([f"{self.code} in blocks of {block}", *extras])

    @property
    def block(self) -> tuple[int, int]:
        return self.block_rows, self.block_depth

    @property
    def changes_inputs(self) -> bool:
        return bool(self.smoothings or self.rounding)

    @property
    def inputs_differ_by_expert(self) -> bool:
        return max(self.smoothings, self.rounding.static_scales if self.rounding else 0) > 1

    def multiplies_codes(self, arch: int) -> bool:
        """Whether tensor cores can take both operands as they are stored."""
        if self.rounding is None or self.rounding.code is not self.code or self.zeros:
            return False
        if self.code is Code.FP4:
            return self.code.is_native(arch) and self.block == (1, FP4_INPUT_BLOCK)
        return self.code.is_native(arch) and self.block_depth in (WHOLE, BYTE_PRODUCT_BLOCK)

    def scale_grid(self, rows: int, depth: int) -> tuple[int, int]:
        parts = 1 + self.halves
        return parts * blocks_in(rows // parts, self.block_rows), blocks_in(depth, self.block_depth)

    def stored_bytes(self, rows: int, depth: int) -> int:
        """Of one expert. A scale counts as one byte with FP4, and as two otherwise."""
        per_block = (1 if self.code is Code.FP4 else 2) + self.zeros
        return rows * depth // self.code.per_byte + per_block * math.prod(
            self.scale_grid(rows, depth)
        )

    def weight_operands(self, experts: int, rows: int, depth: int) -> dict[str, tuple[int, ...]]:
        """The shapes of what goes with each stack of codes."""
        high, deep = grid = self.scale_grid(rows, depth)
        padded = ((high + -high % SWIZZLE_ROWS) * (deep + -deep % SWIZZLE_GROUPS),)
        shapes: dict[str, tuple[int, ...]] = {
            "scale": (experts, *(padded if self.swizzled else grid))
        }
        if self.zeros:
            shapes["zero"] = (experts, *grid)
        if self.global_scales:
            shapes["global_scale"] = (experts, self.global_scales)
        return shapes

    def input_operands(self, depth: int) -> dict[str, tuple[int, ...]]:
        """The shapes of what the projection's stacks share."""
        shapes: dict[str, tuple[int, ...]] = {}
        if self.smoothings:
            shapes["smoothing"] = (self.smoothings, depth)
        if self.rounding and self.rounding.static_scales:
            shapes["input_scale"] = (self.rounding.static_scales,)
        return shapes

    def dequantized(
        self, codes: Tensor, operands: Mapping[str, Tensor], interleaved: bool = False
    ) -> Tensor:
        """In fp32. The tensors may be those of one expert, or of a stack."""
        values = self.code.unpack(codes)
        rows, depth = values.shape[-2:]
        high, deep = self.scale_grid(rows, depth)

        def spread(grid: Tensor) -> Tensor:
            if self.block_rows != 1:
                grid = _repeated(
                    grid.unflatten(-2, (1 + self.halves, -1)),
                    -2,
                    self.block_rows,
                    rows // (1 + self.halves),
                ).flatten(-3, -2)
            return _repeated(grid, -1, self.block_depth, depth)

        if self.zeros:
            values -= spread(operands["zero"].float() - INT4_OFFSET * (self.code is Code.INT4))
        scale = scale_values(operands["scale"])
        if self.swizzled:
            tiles = scale.unflatten(
                -1, (-1, blocks_in(deep, SWIZZLE_GROUPS), 32, 4, SWIZZLE_GROUPS)
            )
            scale = tiles.transpose(-4, -2).flatten(-2).flatten(-4, -2)[..., :high, :deep]
        values = values * spread(scale)
        if self.global_scales:
            row = torch.arange(rows, device=codes.device)
            part = row % self.global_scales if interleaved else row * self.global_scales // rows
            values = values * operands["global_scale"].float()[..., part, None]
        return values

    def prepared(self, rows: Tensor, operands: Mapping[str, Tensor], experts: Tensor) -> Tensor:
        """What the weights multiply, in fp32. `experts` holds each row's."""

        def own(name: str) -> Tensor:
            given = operands[name].float()
            return given[experts] if len(given) > 1 else given

        rows = rows.float() * own("smoothing") if self.smoothings else rows.float()
        if self.rounding is None:
            return rows
        static = own("input_scale")[:, None] if self.rounding.static_scales else None
        return self.rounding(rows, static)


def _repeated(grid: Tensor, dim: int, block: int, size: int) -> Tensor:
    """Each entry once for each place in its block."""
    return grid.repeat_interleave(size if block == WHOLE else block, dim).narrow(dim, 0, size)
