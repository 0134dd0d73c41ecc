"""What both launches of LoRA on a linear layer know of the layer and of its adapters."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.strips import Matrix


class Linear(NamedTuple):
    x: Matrix
    weight: Matrix
    ids: tl.tensor  # None gives every token the only adapter
    tokens: tl.tensor
    inputs: tl.constexpr
    outputs: tl.constexpr
    adapters: tl.constexpr
    branches: tl.constexpr


class LinearFactor(NamedTuple):
    data: tl.tensor
    strides: tuple[tl.constexpr, ...]  # of [adapters, rank, inputs or outputs]
    rank: tl.constexpr
    ranks: tl.tensor  # each adapter's own, or None
    shrunk: tl.tensor  # [splits, tokens, width]: scale * a @ x, and zeros past the token's rank
    splits: tl.constexpr
    width: tl.constexpr


@triton.jit
def adapters_of(layer: Linear, token: tl.tensor) -> tl.tensor:
    """`layer.adapters` stands for none."""
    if layer.ids is None:
        return tl.where(token < layer.tokens, 0, 1)
    else:
        ids = tl.load(layer.ids + token, token < layer.tokens, 0).to(tl.int64)
        named = (token < layer.tokens) & (ids >= 0) & (ids < layer.adapters)
        return tl.where(named, ids, layer.adapters).to(tl.int32)


@triton.jit
def ranks_of(layer: Linear, factor: LinearFactor, adapter: tl.tensor) -> tl.tensor:
    if factor.ranks is None:
        return tl.where(adapter < layer.adapters, factor.rank, 0)
    else:
        return tl.minimum(tl.load(factor.ranks + adapter, adapter < layer.adapters, 0), factor.rank)


@triton.jit
def rows_of_factor(factor: LinearFactor, adapter: tl.tensor, rank: tl.tensor) -> tl.tensor:
    offset = adapter.to(tl.int64) * factor.strides[0] + rank.to(tl.int64) * factor.strides[1]
    return factor.data + offset
