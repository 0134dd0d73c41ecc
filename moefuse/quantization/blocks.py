"""Round a matrix block by block, each with the scale that gives the least squared error."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.ir.codes import INT4_OFFSET, scale_values
from moefuse.ir.formats import SMALLEST_SCALE, WHOLE, Format

_E8M0_BIAS = 127
_WITHIN_BLOCK = (1, 3)


class Rounded(NamedTuple):
    """As they are stored."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None


def _stored_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Never zero, so that a block of zeros can be divided by it."""
    if dtype is torch.uint8:
        return (scale.clamp(min=SMALLEST_SCALE).log2().ceil() + _E8M0_BIAS).to(dtype)
    limits = torch.finfo(dtype)
    return scale.clamp(max(limits.tiny * limits.eps, SMALLEST_SCALE), limits.max).to(dtype)


def _in_blocks(matrix: Tensor, high: int, deep: int) -> Tensor:
    """[blocks down, high, blocks along, deep], with zeros to fill the last ones."""
    rows, depth = matrix.shape
    padded = functional.pad(matrix, (0, -depth % deep, 0, -rows % high))
    return padded.unflatten(1, (-1, deep)).unflatten(0, (-1, high))


def round_matrix(
    matrix: Tensor,
    format: Format,
    scale_dtype: torch.dtype,
    clips: Sequence[float],
    importance: Tensor | None,
) -> Rounded:
    """`matrix` is fp32. `importance` weighs the squared errors of each column."""
    code, (rows, depth) = format.code, matrix.shape
    high, deep = (n if b == WHOLE else b for n, b in zip(matrix.shape, format.block, strict=True))
    blocks = _in_blocks(matrix, high, deep)
    least = blocks.amin(_WITHIN_BLOCK, keepdim=True).clamp(max=0)
    greatest = blocks.amax(_WITHIN_BLOCK, keepdim=True).clamp(min=0)
    weights = None if importance is None else _in_blocks(importance[None], 1, deep)

    def grid(clip: float | Tensor) -> tuple[Tensor, Tensor | None]:
        if not format.zeros:
            return _stored_scale(greatest.maximum(-least) * clip / code.largest, scale_dtype), None
        scale = _stored_scale((greatest - least) * clip / (2 * code.largest + 1), scale_dtype)
        return scale, code.nearest(-least * clip / scale_values(scale) - code.largest - 1)

    def codes_on(scale: Tensor, zero: Tensor | None) -> Tensor:
        steps = blocks / scale_values(scale)
        return code.nearest(steps if zero is None else steps.add_(zero))

    def error_with(clip: float) -> Tensor:
        scale, zero = grid(clip)
        steps = codes_on(scale, zero)
        steps = steps if zero is None else steps.sub_(zero)
        squares = steps.mul_(scale_values(scale)).sub_(blocks).square_()
        squares = squares if weights is None else squares.mul_(weights)
        return squares.sum(_WITHIN_BLOCK, keepdim=True)

    best: float | Tensor = clips[0]
    if len(clips) > 1:
        best = matrix.new_tensor(clips)[torch.stack([*map(error_with, clips)], -1).argmin(-1)]
    scale, zero = grid(best)
    codes = code.pack(codes_on(scale, zero).flatten(2).flatten(0, 1)[:rows, :depth])
    zero = None if zero is None else zero.squeeze(_WITHIN_BLOCK) + INT4_OFFSET
    return Rounded(codes, scale.squeeze(_WITHIN_BLOCK), zero)
