"""What `batch_invariant=True` may leave free, and how a PyTorch definition keeps the promise."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moefuse.ir.device import Device
from moefuse.ir.spec import MoeSpec

DEEPEST_STEP = 256


def tensor_cores_agree(dtype: torch.dtype, gpu: Device) -> bool:
    """Whether a product has the same bits in tiles of any shape, with either operand on the left.

    No manual says so. The GPU tests require it of every candidate, for 16-bit numbers on Hopper.
    """
    return gpu.arch == 90 and dtype.itemsize == 2


def tiles_agree(spec: MoeSpec, gpu: Device) -> bool:
    # Where one step covers the whole depth, Triton may start the sum from the bias.
    may_fold_bias = any(
        part.biases and min(part.hidden, part.width) <= DEEPEST_STEP
        for part in (spec, spec.shared)
        if part
    )
    # With quantised weights, a tile's depth decides where sums are scaled and rounded.
    return tensor_cores_agree(spec.dtype, gpu) and not (may_fold_bias or spec.is_quantized)


def token_by_token(
    definition: Callable[[Mapping[str, Tensor]], list[Tensor]],
    operands: Mapping[str, Tensor],
    shapes: Callable[[int], Mapping[str, tuple[int, ...]]],
) -> list[Tensor]:
    """torch's products, sums and even `exp` round by a number's place in its tensor."""
    per_token = [name for name, shape in shapes(0).items() if shape[0] == 0]

    def alone(token: int) -> list[Tensor]:
        # A copy is aligned, and BLAS chooses its path by alignment.
        fresh = torch.contiguous_format
        rows = {name: operands[name][token, None].clone(memory_format=fresh) for name in per_token}
        return definition({**operands, **rows})

    results = [alone(token) for token in range(len(operands[per_token[0]]))]
    return list(map(torch.cat, zip(*results, strict=True))) if results else definition(operands)
