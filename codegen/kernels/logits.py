"""The router's projection."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs, below, multiply_add, prefetch


class LogitsShape(NamedTuple):
    hidden: tl.constexpr
    experts: tl.constexpr
    strides: tuple[tl.constexpr, ...]  # of the weight [experts, hidden]
    rows: tl.constexpr  # tokens of one program; with 1 it uses no tensor cores
    columns: tl.constexpr
    depth: tl.constexpr
    splits: tl.constexpr  # programs that share one sum, because the outputs are too few for the GPU
    precision: tl.constexpr


@triton.jit
def project_logits(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    shape: LogitsShape,
    dependent_launch: tl.constexpr,
) -> None:
    """logits[split, token, expert] = that split's part of x[token] @ weight[expert], in fp32."""
    blocks: tl.constexpr = (shape.experts + shape.columns - 1) // shape.columns
    stride: tl.constexpr = shape.splits * shape.depth
    expert = tl.program_id(0) % blocks * shape.columns + tl.arange(0, shape.columns)
    split = tl.program_id(0) // blocks % shape.splits
    first_token = (tl.program_id(0) // (blocks * shape.splits)).to(tl.int64) * shape.rows
    token = first_token + tl.arange(0, shape.rows)[:, None]
    exists = below(expert, shape.experts, shape.columns)
    k = split * shape.depth + tl.arange(0, shape.depth)[None, :]
    matrix = weight + expert[:, None].to(tl.int64) * shape.strides[0]
    if dependent_launch and shape.rows == 1:
        line = tl.arange(0, max(1, shape.depth // 32))[None, :] * 32
        wanted = exists[:, None] & (line < shape.hidden)
        prefetch(tl.where(wanted, matrix + line.to(tl.int64) * shape.strides[1], weight))
    await_inputs(dependent_launch, eager=True)

    sums = tl.zeros([shape.rows, shape.columns], tl.float32)
    for start in range(0, shape.hidden, stride):
        inside = below(start + k, shape.hidden, stride)
        inputs = tl.load(x + token * shape.hidden + start + k, (token < tokens) & inside, 0.0)
        offset = (start + k).to(tl.int64) * shape.strides[1]
        tile = tl.load(matrix + offset, exists[:, None] & inside, 0.0)
        if shape.rows == 1 or inputs.dtype != tile.dtype:
            inputs, tile = inputs.to(tl.float32), tile.to(tl.float32)
        if shape.rows == 1:
            sums += tl.sum(inputs * tile, 1)[None, :]
        else:
            sums = multiply_add(inputs, tile.T, sums, shape.precision)
    cells = logits + (split * tokens.to(tl.int64) + token) * shape.experts + expert[None, :]
    tl.store(cells, sums, (token < tokens) & exists[None, :])
