"""What the finalize step does with a token's sum over its slots, before it stores that."""

from typing import NamedTuple

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import below, narrow


class Addend(NamedTuple):
    """A tensor that broadcasts to the result, such as the residual."""

    data: tl.tensor
    load: triton.JITFunction
    strides: tuple[tl.constexpr, ...]


class TokenGate(NamedTuple):
    """x @ data: one number for each token, such as the gate of a shared expert."""

    data: tl.tensor
    load: triton.JITFunction
    x: tl.tensor
    hidden: tl.constexpr


class Epilogue(NamedTuple):
    out: tl.tensor
    columns: tl.constexpr
    formula: triton.JITFunction  # of the sum, the shared expert's output, and the inputs
    inputs: tuple[Addend | TokenGate, ...]
    shared_parts: tl.tensor  # None unless an earlier kernel has run a shared expert


@triton.jit
def load_addend(addend: Addend, token: tl.tensor, n: tl.tensor, exists: tl.tensor) -> tl.tensor:
    cells = addend.data + token * addend.strides[0] + n * addend.strides[1]
    return tl.load(cells, exists, 0.0).to(tl.float32)


@triton.jit
def load_token_gate(
    gate: TokenGate, token: tl.tensor, n: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    step: tl.constexpr = min(2048, triton.next_power_of_2(gate.hidden))
    products = tl.zeros([step], tl.float32)
    for start in tl.static_range(0, gate.hidden, step):
        k = start + tl.arange(0, step)
        row = tl.load(gate.x + token * gate.hidden + k, below(k, gate.hidden, step), 0.0)
        weight = tl.load(gate.data + k, below(k, gate.hidden, step), 0.0)
        products += row.to(tl.float32) * weight.to(tl.float32)
    return tl.full(n.shape, tl.sum(products), tl.float32)


@triton.jit
def load_inputs(epilogue: Epilogue, token: tl.tensor, n: tl.tensor, exists: tl.tensor) -> tl.tuple:
    return [each.load(each, token, n, exists) for each in epilogue.inputs]


@triton.jit
def finish(
    epilogue: Epilogue,
    routed: tl.tensor,
    shared: tl.tensor,
    inputs: tl.tuple,
    token: tl.tensor,
    n: tl.tensor,
    exists: tl.tensor,
) -> None:
    """Write out[token, n]."""
    cell = token * epilogue.columns + n
    if epilogue.shared_parts is not None:
        shared = tl.load(epilogue.shared_parts + cell, exists, 0.0).to(tl.float32)
    result = epilogue.formula(routed, shared, inputs)
    tl.store(epilogue.out + cell, narrow(result, epilogue.out.dtype.element_ty), exists)


@triton.jit
def no_epilogue(routed: tl.tensor, shared: tl.tensor, inputs: tl.tuple) -> tl.tensor:
    return routed
