"""An expert projection: how its weights are addressed, and its epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import below


class Dense(NamedTuple):
    """Stands where the `Coding` of quantised weights would."""

    decode: None
    row_factors: None
    per_byte: tl.constexpr


class Weights(NamedTuple):
    """A stack [experts, weight rows, depth], with an optional bias [experts, weight rows]."""

    data: tl.tensor
    strides: tuple[tl.constexpr, ...]
    load: triton.JITFunction  # gives a tile [weight rows, depth] as it is stored
    coding: tl.tuple  # Dense or Coding
    bias: tl.tensor
    bias_strides: tuple[tl.constexpr, ...]


class Projection(NamedTuple):
    stacks: tuple[Weights, ...]  # two where gate and up are separate tensors
    columns: tl.constexpr
    depth: tl.constexpr
    pairing: tl.constexpr
    activation: triton.JITFunction
    scalars: tl.tensor
    weighing: tl.constexpr  # "input" or "activation" if the routing weights apply here
    weights: tl.tensor


class NoLora(NamedTuple):
    """Stands where a projection's branches would."""

    add: None


class Block(NamedTuple):
    """The part of a projection that a program computes in one step."""

    columns: tl.constexpr
    weight_rows: tl.constexpr  # twice the columns where one stack holds both gate and up
    depth: tl.constexpr


@triton.jit
def weight_rows(projection: Projection, column: tl.tensor, block: Block) -> tuple[tl.tensor, ...]:
    """The rows of a stack that feed the block starting at `column`, and which of them exist."""
    lane = tl.arange(0, block.weight_rows)
    if projection.pairing == "halves":
        fed = column + lane % block.columns
        row = fed + lane // block.columns * projection.columns
        return row, below(fed, projection.columns, block.columns)
    elif projection.pairing == "interleaved":
        row = 2 * column + lane
        return row, below(row, 2 * projection.columns, block.weight_rows)
    else:
        row = column + lane
        return row, below(row, projection.columns, block.columns)


@triton.jit
def load_stored(
    stack: Weights,
    depth: tl.constexpr,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    step: tl.constexpr,
    read_once: tl.constexpr,
) -> tl.tensor:
    """`expert`, `row` and `exists` have a last dimension of 1, along which the step goes."""
    length: tl.constexpr = step // stack.coding.per_byte
    k, first = tl.arange(0, length), start // stack.coding.per_byte
    offset = expert.to(tl.int64) * stack.strides[0] + row.to(tl.int64) * stack.strides[1]
    pointers = stack.data + offset + k.to(tl.int64) * stack.strides[2]
    mask = exists & below(first + k, depth // stack.coding.per_byte, length)
    pointers += tl.cast(first, tl.int64) * stack.strides[2]
    return tl.load(pointers, mask, 0, eviction_policy="evict_first" if read_once else "")


@triton.jit
def load_strided(
    stack: Weights,
    projection: Projection,
    expert: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    block: Block,
) -> tl.tensor:
    row, exists = weight_rows(projection, column, block)
    return load_stored(
        stack, projection.depth, expert, row[:, None], exists[:, None], start, block.depth, False
    )


@triton.jit
def load_tma(
    stack: Weights,
    projection: Projection,
    expert: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    block: Block,
) -> tl.tensor:
    """The descriptor orders its dimensions as memory does, and gives the halves one of theirs."""
    row = column * (block.weight_rows // block.columns)
    if stack.strides[2] != 1:
        return stack.data.load([expert, start, row]).reshape(block.depth, block.weight_rows).T
    elif projection.pairing == "halves":
        return stack.data.load([expert, 0, column, start]).reshape(block.weight_rows, block.depth)
    else:
        return stack.data.load([expert, row, start]).reshape(block.weight_rows, block.depth)


@triton.jit
def decoded(
    stack: Weights,
    stored: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
) -> tl.tensor:
    if stack.coding.decode is not None:
        stored = stack.coding.decode(stack.coding, stored, expert, row, exists, start)
    return stored


@triton.jit
def add_bias(
    sums: tl.tensor, stack: Weights, expert: tl.tensor, row: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    if stack.bias is not None:
        offset = expert.to(tl.int64) * stack.bias_strides[0]
        offset += row.to(tl.int64) * stack.bias_strides[1]
        sums += tl.load(stack.bias + offset, mask, 0.0).to(tl.float32)
    return sums


@triton.jit
def activate(
    first: tl.tensor,
    second: tl.tensor,
    projection: Projection,
    expert: tl.tensor,
    column: tl.tensor,
    block: Block,
    factor: tl.tensor,
) -> tl.tensor:
    """From the stacks' products, each [rows, weight rows], to the outputs [rows, columns].

    `factor` holds the rows' routing weights, where the projection applies them.
    """
    if projection.weighing == "input":
        first, second = first * factor, second * factor
    row, exists = weight_rows(projection, column, block)
    first = add_bias(first, projection.stacks[0], expert, row[None, :], exists[None, :])
    if projection.pairing == "halves":
        gate, up = first.reshape(first.shape[0], 2, block.columns).permute(0, 2, 1).split()
    elif projection.pairing == "interleaved":
        gate, up = first.reshape(first.shape[0], block.columns, 2).split()
    elif projection.pairing == "separate":
        gate = first
        up = add_bias(second, projection.stacks[1], expert, row[None, :], exists[None, :])
    else:
        gate, up = first, first
    outputs = projection.activation(gate, up, projection.scalars)
    if projection.weighing == "activation":
        outputs *= factor
    return outputs


@triton.jit
def no_activation(gate: tl.tensor, up: tl.tensor, scalars: tl.tensor) -> tl.tensor:
    return up
