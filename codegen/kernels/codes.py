"""Numbers of eight bits and of four. FP8 travels as bytes, because sm_80 has no type for it."""

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import INTERPRETED, narrow, spread

WHOLE_NUMBERS = tl.constexpr(1.5 * 2**23)  # fp32's step is 1 here, so a sum with it rounds
WHOLE_BITS = tl.constexpr(0x4B400000)  # of that number


@triton.jit
def constant(value: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return narrow(tl.full([1], value, tl.float32), dtype)


@triton.jit
def times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of one dtype. The interpreter has no arithmetic on bf16."""
    return narrow(widen(a) * widen(b), a.dtype) if INTERPRETED else a * b


@triton.jit
def minus(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return narrow(widen(a) - widen(b), a.dtype) if INTERPRETED else a - b


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """To fp32. The interpreter's own conversion loses bf16's subnormals."""
    if INTERPRETED and value.dtype == tl.bfloat16:
        return (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return value.to(tl.float32)


@triton.jit
def nearest_small_float(
    value: tl.tensor, largest: tl.constexpr, least_normal: tl.constexpr, fraction: tl.constexpr
) -> tl.tensor:
    """Ties go to even. `fraction` counts the bits after the point."""
    size = tl.minimum(tl.abs(value), largest, tl.PropagateNan.ALL)
    binade = (size.to(tl.uint32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shift = tl.maximum(binade, least_normal) * (1 << (23 - fraction))
    rounded = ((size + shift) - shift).to(tl.uint32, bitcast=True)
    return (rounded | (value.to(tl.uint32, bitcast=True) >> 31 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def nearest_code(value: tl.tensor, code: tl.constexpr) -> tl.tensor:
    """From fp32 to fp32."""
    if code == "int8":
        clamped = tl.minimum(
            tl.maximum(value, -128.0, tl.PropagateNan.ALL), 127.0, tl.PropagateNan.ALL
        )
        return (clamped + WHOLE_NUMBERS) - WHOLE_NUMBERS
    elif code == "fp8":
        return nearest_small_float(value, 448.0, 2.0**-6, 3)
    else:
        return nearest_small_float(value, 6.0, 1.0, 1)


@triton.jit
def encode(value: tl.tensor, code: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    """The bytes of the nearest codes to a tile of fp32."""
    if code == "int8":
        return (nearest_code(value, code) + WHOLE_NUMBERS).to(tl.int32, bitcast=True).to(tl.int8)
    elif code == "fp8" and has_fp8 and not INTERPRETED:
        return value.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    elif code == "fp8":
        # So scaled, a number has the code's exponent, and its subnormals are fp32's.
        bits = (nearest_code(value, code) * 2.0**-120).to(tl.uint32, bitcast=True)
        byte = (bits >> 24 & 0x80) | (bits >> 20 & 0x7F)
        return tl.where(value == value, byte, 0x7F).to(tl.uint8)
    else:
        bits = (nearest_code(value, code) * 2.0**-126).to(tl.uint32, bitcast=True)
        nibbles = (bits >> 28 & 8) | (bits >> 22 & 7)
        low, high = nibbles.reshape(value.shape[0], value.shape[1] // 2, 2).split()
        return (low | high << 4).to(tl.uint8)


@triton.jit
def fp8_values(stored: tl.tensor, dtype: tl.constexpr, has_fp8: tl.constexpr) -> tl.tensor:
    """Without `has_fp8`, as `fp4_values` does it."""
    if has_fp8 and not INTERPRETED:
        return stored.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)
    else:
        half: tl.constexpr = tl.float16 if dtype == tl.float32 else dtype
        low: tl.constexpr = half.fp_mantissa_width - 3
        bits = stored.to(tl.int8, bitcast=True).to(tl.int16) << low & (-0x8000 | 0x7F << low)
        values = times(bits.to(half, bitcast=True), constant(2.0 ** (half.exponent_bias - 7), half))
        # NaN's code has become 480, which alone overflows here.
        probe = times(values, constant(2.0 ** (half.exponent_bias + 1) / 464, half))
        return minus(values, times(probe, constant(0.0, half))).to(dtype)


@triton.jit
def and_or(words: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Given two constants, the assembler would spend an instruction on each."""
    if INTERPRETED:
        return words & mask | other
    else:
        instruction: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        operands = [words, mask, other]
        return tl.inline_asm_elementwise(instruction, "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.jit
def spaced(stored: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Words with a nibble at the foot of each `dtype`, and the word with a 1 at each foot.

    The bits above a nibble may be set.
    """
    words = stored.to(tl.uint32)
    if dtype == tl.float32:
        return tl.interleave(words, words >> 4), tl.full([], 1, tl.uint32)
    else:
        return words * 0x1001, tl.full([], 0x10001, tl.uint32)


@triton.jit
def as_floats(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype != tl.float32:
        words = tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return words.to(dtype, bitcast=True)


@triton.jit
def fp4_values(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A code's bits go where a wider float has them, and a product mends the exponent's bias."""
    words, ones = spaced(stored, dtype)
    low: tl.constexpr = dtype.fp_mantissa_width - 1
    top: tl.constexpr = dtype.primitive_bitwidth - 4
    bits = and_or(words << low, ones * (7 << low), words << top & ones * (8 << top))
    return times(as_floats(bits, dtype), constant(2.0 ** (dtype.exponent_bias - 1), dtype))


@triton.jit
def integer_values(
    stored: tl.tensor, zero: tl.tensor, code: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """code - zero, with no conversion instruction. `zero` is an int32.

    The code becomes the last bits of a float whose step is 1.
    """
    last: tl.constexpr = dtype.fp_mantissa_width
    exponent: tl.constexpr = (dtype.exponent_bias + last) << last
    if code == "int4":
        words, ones = spaced(stored, dtype)
        shifted = as_floats(and_or(words, ones * 15, ones * exponent), dtype)
    else:
        bits = stored.to(tl.uint8, bitcast=True).to(tl.uint32 if last > 15 else tl.uint16)
        shifted, zero = (bits ^ (exponent | 128)).to(dtype, bitcast=True), zero + 128
    offset = (zero + WHOLE_BITS).to(tl.float32, bitcast=True) - (WHOLE_NUMBERS - (1 << last))
    return minus(shifted, spread(narrow(offset, dtype), shifted))
