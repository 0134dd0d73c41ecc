"""Arithmetic and launch primitives that mean the same on a GPU and in Triton's interpreter."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Programs(NamedTuple):
    """The programs of a launch that run one body, and which of them this is."""

    own: tl.tensor
    total: tl.tensor


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest `dtype`, ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter's own conversion truncates.
        bits = value.to(tl.uint32, bitcast=True)
        nearest = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, sums: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.int8:
        return tl.dot(a, b, sums, out_dtype=tl.int32)
    elif INTERPRETED:
        # The interpreter would multiply the bit patterns of bf16 operands.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), sums)
    elif a.dtype == tl.float8e4nv:
        # Hopper adds these up in about 14 bits, so each step starts from zero.
        return tl.dot(a, b, sums, max_num_imprecise_acc=a.shape[1])
    else:
        return tl.dot(a, b, sums, input_precision=precision)


@triton.jit
def below(index: tl.tensor, limit: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """The mask `index < limit`, which compiles to nothing where blocks divide the limit."""
    if tl.constexpr(limit) % block == 0:
        return tl.full(index.shape, True, tl.int1)
    else:
        return index < limit


@triton.jit
def spread(per_block: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Repeat each number along the last dimension, so that the result goes with the tile."""
    if per_block.shape[-1] == 1:
        return per_block
    else:
        places = tl.arange(0, tile.shape[-1] // per_block.shape[-1])
        return tl.broadcast(tl.expand_dims(per_block, -1), places)[0].reshape(tile.shape)


@triton.jit
def start_next_kernel(dependent_launch: tl.constexpr) -> None:
    if dependent_launch and not INTERPRETED:
        gdc_launch_dependents()


@triton.jit
def await_inputs(dependent_launch: tl.constexpr, eager: tl.constexpr = False) -> None:
    """Wait until the kernel before has finished, then let the next one start.

    Every program calls this before it writes or exits. So ahead of the call a program may read
    anything that is two kernels old. An `eager` kernel lets the next one start first, which takes
    that right from it: the first kernel of an operator reads nothing ahead of the call.
    """
    if dependent_launch and not INTERPRETED:
        if eager:
            gdc_launch_dependents()
        gdc_wait()
        if not eager:
            gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start to bring the data into L2. Unlike a load, this is safe while it is being written."""
    if not INTERPRETED:
        instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(instruction, "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.sum((tl.expand_dims(word, -1) >> tl.arange(0, 32)) & 1, -1)
    else:
        return libdevice.popc(word)


# The interpreter has no libdevice, so it takes these from their definitions, in fp64.


@triton.jit
def exact_exp(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.exp(x.to(tl.float64)).to(tl.float32)
    else:
        return libdevice.exp(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.where(tl.abs(x) < 1e-8, x, (tl.exp(x.to(tl.float64)) - 1).to(tl.float32))
    else:
        return libdevice.expm1(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.where(tl.abs(x) < 1e-8, x, tl.log(x.to(tl.float64) + 1).to(tl.float32))
    else:
        return libdevice.log1p(x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        shrink = expm1(-2 * tl.abs(x))
        return tl.where(x < 0, shrink, -shrink) / (shrink + 2)
    else:
        return libdevice.tanh(x)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        size = tl.exp(exponent.to(tl.float64) * tl.log(tl.abs(base).to(tl.float64))).to(tl.float32)
        odd = tl.floor(exponent / 2) * 2 != exponent
        whole = tl.floor(exponent) == exponent
        signed = tl.where(whole, tl.where(odd, -size, size), float("nan"))
        return tl.where((exponent == 0) | (base == 1), 1.0, tl.where(base < 0, signed, size))
    else:
        return libdevice.pow(base, exponent)
