"""Round a matrix block by block, each with the scale that gives the least error."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.ir.codes import INT4_OFFSET, Code, scale_values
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
    size = scale.abs().clamp(max(limits.tiny * limits.eps, SMALLEST_SCALE), limits.max)
    return (size.copysign(scale) if dtype.itemsize > 1 else size).to(dtype)


def _total(blocks: Tensor) -> Tensor:
    return blocks.sum(_WITHIN_BLOCK, keepdim=True)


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
    """`matrix` is fp32. `importance` weighs the errors of each column."""
    code, (rows, depth) = format.code, matrix.shape
    high, deep = (n if b == WHOLE else b for n, b in zip(matrix.shape, format.block, strict=True))
    blocks = _in_blocks(matrix, high, deep)
    least = blocks.amin(_WITHIN_BLOCK, keepdim=True).clamp(max=0)
    greatest = blocks.amax(_WITHIN_BLOCK, keepdim=True).clamp(min=0)
    weights = None if importance is None else _in_blocks(importance[None], 1, deep)

    def grid(clip: float | Tensor) -> tuple[Tensor, Tensor | None]:
        if format.zeros:
            scale = _stored_scale((greatest - least) * clip / (2 * code.largest + 1), scale_dtype)
            return scale, code.nearest(-least * clip / scale_values(scale) - code.largest - 1)
        if code is Code.INT4:  # it has one more code below 0, so the sign turns the peak that way
            peak = torch.where(greatest > -least, greatest, least)
            return _stored_scale(-peak * clip / (code.largest + 1), scale_dtype), None
        return _stored_scale(greatest.maximum(-least) * clip / code.largest, scale_dtype), None

    def steps_on(scale: Tensor, zero: Tensor | None) -> Tensor:
        """Codes less the zero point."""
        steps = blocks / scale_values(scale)
        return code.nearest(steps) if zero is None else code.nearest(steps.add_(zero)).sub_(zero)

    def error_with(clip: float) -> Tensor:
        """Cubes spare the large weights, on which a model leans more than squares would say."""
        scale, zero = grid(clip)
        errors = steps_on(scale, zero).mul_(scale_values(scale)).sub_(blocks).abs_()
        return _total((errors if weights is None else errors.mul_(weights)).pow_(3))

    best: float | Tensor = clips[0]
    if len(clips) > 1:
        best = matrix.new_tensor(clips)[torch.stack([*map(error_with, clips)], -1).argmin(-1)]
    scale, zero = grid(best)
    steps = steps_on(scale, zero)
    if code is Code.INT4:  # clipping shrinks a block, and that would add up over the layers
        unshrunk = _total(blocks.square()) / _total(blocks * steps)
        scale = _stored_scale(unshrunk.nan_to_num(0, 0, 0), scale_dtype)
    if zero is not None:
        steps, zero = steps + zero, zero.squeeze(_WITHIN_BLOCK) + INT4_OFFSET
    codes = code.pack(steps.flatten(2).flatten(0, 1)[:rows, :depth])
    return Rounded(codes, scale.squeeze(_WITHIN_BLOCK), zero)
