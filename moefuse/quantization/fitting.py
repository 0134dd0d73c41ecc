"""Fill a quantised stack from dense weights, a few rows of one expert at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moefuse.ir.codes import Code
from moefuse.ir.formats import SMALLEST_SCALE, WHOLE, Format, Rounding
from moefuse.ops.quantized import Quantized, format_fields, read_format
from moefuse.quantization.blocks import round_matrix
from moefuse.quantization.calibration import Inputs

_MOST_SMOOTHING = 16.0
_HEADROOM = 2.0  # of a static scale, for inputs beyond calibration's; it costs floats no precision
_NVFP4_RANGE = Code.FP4.largest * Code.FP8.largest
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**17, 2**24  # weights at a time: to stay in cache, to fill a launch


def _smoothing(matrices: Sequence[Tensor], mean_squares: Tensor) -> Tensor:
    """Rounding's error grows as |input * m| * |weight / m|, which is least at this m."""
    columns = torch.stack([matrix.float().square().mean(0) for matrix in matrices]).sum(0)
    logs = ((columns + SMALLEST_SCALE).log() - (mean_squares + SMALLEST_SCALE).log()) / 4
    return (logs - logs.median()).exp().clamp(1 / _MOST_SMOOTHING, _MOST_SMOOTHING)


def _static_scales(peaks: Tensor, rounding: Rounding) -> Tensor:
    """An expert that few tokens reached, or none, gets at least the usual range of the others."""
    peaks = peaks.amax(1)
    usual = peaks[peaks > 0].median().nan_to_num(1.0)
    largest = _NVFP4_RANGE if rounding.code is Code.FP4 else rounding.code.largest
    return peaks.maximum(usual) * _HEADROOM / largest


def fit_inputs(stack: Quantized, parts: Sequence[Sequence[Tensor]], seen: Inputs) -> None:
    """`parts` are the matrices of all the stacks that read these inputs."""
    peaks, rounding = seen.peaks, read_format(format_fields(stack)).rounding
    if stack.smoothing is not None:
        for index, mean_squares in enumerate(seen.mean_squares()):
            own = slice(None) if len(stack.smoothing) == 1 else slice(index, index + 1)
            matrices = [matrix for part in parts for matrix in part[own]]
            stack.smoothing[index] = _smoothing(matrices, mean_squares)
        peaks = peaks * stack.smoothing
    if stack.input_scale is not None and rounding:
        stack.input_scale.copy_(_static_scales(peaks, rounding))


def _chunks(matrix: Tensor, format: Format) -> Sequence[Tensor]:
    """Whole blocks of rows."""
    high = len(matrix) if format.block_rows == WHOLE else format.block_rows
    size = _CHUNK_ON_CPU if matrix.is_cpu else _CHUNK_ON_GPU
    return matrix.split(high * max(1, size // (high * matrix.shape[1])))


def fit_weights(
    stack: Quantized, matrices: Sequence[Tensor], clips: Sequence[float], seen: Inputs | None
) -> None:
    """After `fit_inputs`."""
    format, (experts, _, depth) = read_format(format_fields(stack)), stack.shape
    smoothing = matrices[0].new_ones(1, dtype=torch.float32)
    smoothing = (smoothing if stack.smoothing is None else stack.smoothing).expand(experts, depth)
    importance = None if seen is None else seen.mean_squares().sqrt() * smoothing
    for expert, matrix in enumerate(matrices):
        divisor = smoothing[expert]
        if stack.global_scale is not None:
            peak = (matrix.abs().amax(0) / divisor).max() * max(clips)
            stack.global_scale[expert] = (peak / _NVFP4_RANGE).clamp(min=SMALLEST_SCALE)
            divisor = divisor * stack.global_scale[expert]
        own = None if importance is None else importance[expert]
        pieces = [
            round_matrix(rows.contiguous() / divisor, format, stack.scale.dtype, clips, own)
            for rows in _chunks(matrix, format)
        ]
        for name in ("codes", "scale", "zero"):
            if (whole := getattr(stack, name)) is not None:
                whole[expert] = torch.cat([getattr(piece, name) for piece in pieces])
