"""Choosing a token by its weight."""

from enum import StrEnum

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.ir.decoding.distribution import group_size


class Draw(StrEnum):
    """Either way, a row with no weight gives token 0."""

    UNIFORM = "uniform"  # by `draws`: one number in [0, 1) for the group, and one for the token
    NOISE = "noise"  # the largest quotient of weight and `noise`, which is Exponential(1)


def _invert(weights: Tensor, draw: Tensor) -> Tensor:
    """The first place at which the running sum passes that share of the whole."""
    sums = weights.double().cumsum(-1)
    return (sums > draw[:, None] * sums[:, -1:]).byte().argmax(-1)


def draw_uniformly(weights: Tensor, draws: Tensor) -> Tensor:
    """One fp32 number would be too coarse for the rare tokens of a large vocabulary."""
    rows, vocabulary = weights.shape
    size = group_size(vocabulary)
    groups = functional.pad(weights, (0, -vocabulary % size)).unflatten(1, (-1, size))
    group = _invert(groups.sum(-1), draws[:, 0])
    own = groups[torch.arange(rows, device=weights.device), group]
    return group * size + _invert(own, draws[:, 1])


def draw_by_noise(weights: Tensor, noise: Tensor) -> Tensor:
    least = torch.finfo(torch.float32).tiny
    return (weights / noise.float().nan_to_num(least).clamp(min=least)).argmax(-1)
