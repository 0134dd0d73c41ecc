"""Numbers of eight bits and of four. FP8 travels as bytes, because sm_80 has no type for it."""

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import INTERPRETED

WHOLE_NUMBERS = tl.constexpr(1.5 * 2**23)  # fp32's step is 1 here, so a sum with it rounds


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
        return tl.where(value == value, (bits >> 24 & 0x80) | (bits >> 20 & 0x7F), 0x7F).to(
            tl.uint8
        )
    else:
        bits = (nearest_code(value, code) * 2.0**-126).to(tl.uint32, bitcast=True)
        nibbles = (bits >> 28 & 8) | (bits >> 22 & 7)
        low, high = nibbles.reshape(value.shape[0], value.shape[1] // 2, 2).split()
        return (low | high << 4).to(tl.uint8)


@triton.jit
def fp8_values(stored: tl.tensor, has_fp8: tl.constexpr) -> tl.tensor:
    """In fp16, which holds them all."""
    if has_fp8 and not INTERPRETED:
        return stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        values = bits.to(tl.float16, bitcast=True) * 256
        return tl.where(tl.abs(values) > 448, float("nan"), values)
