"""The factors of a LoRA branch, as the operators take them."""

from typing import NamedTuple

from torch import Tensor


class LowRank(NamedTuple):
    """Adds scale * b @ a @ x to a projection of x.

    With `adapter_ids`, both factors start with a dimension of adapters. For a layer of experts, a
    dimension of experts comes next.
    """

    a: Tensor  # [..., rank, inputs]
    b: Tensor  # [..., outputs, rank]; quickest where its outputs are contiguous
    scale: float | Tensor = 1.0  # a tensor is fp32, with one number for each adapter
    ranks: Tensor | None = None  # int32 [adapters]: the factors past an adapter's own are not read
