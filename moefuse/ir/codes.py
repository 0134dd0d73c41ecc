"""The narrow numbers in which weights are stored, and to which activations are rounded."""

from enum import StrEnum

import torch
from torch import Tensor

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
INT4_OFFSET = 8  # a nibble is unsigned, and this one means 0 unless a zero point says otherwise
E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)  # the bits are the exponent of a power of two
FP4_ARCHS = (100, 103, 120)  # Triton 3.6 fails to compile scaled dots for sm_110 and sm_121


class Code(StrEnum):
    """Codes of four bits lie in pairs along a row, the earlier one in a byte's low half."""

    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"  # E4M3
    FP4 = "fp4"  # E2M1

    @property
    def per_byte(self) -> int:
        return 2 if self in (Code.INT4, Code.FP4) else 1

    @property
    def is_integer(self) -> bool:
        return self in (Code.INT8, Code.INT4)

    @property
    def dtype(self) -> torch.dtype:
        return {Code.INT8: torch.int8, Code.FP8: torch.float8_e4m3fn}.get(self, torch.uint8)

    @property
    def largest(self) -> float:
        return {Code.INT8: 127.0, Code.INT4: 7.0, Code.FP8: 448.0, Code.FP4: 6.0}[self]

    def is_native(self, arch: int) -> bool:
        """Whether kernels for that GPU can use instructions for it."""
        if self is Code.FP4:
            return arch in FP4_ARCHS
        return self is Code.INT8 or (self is Code.FP8 and arch >= 89)

    def nearest(self, values: Tensor) -> Tensor:
        """Round to the numbers that it can hold, with ties to even. The dtype stays."""
        if self.is_integer:
            return values.round().clamp(-self.largest - 1, self.largest)
        values = values.clamp(-self.largest, self.largest)
        if self is Code.FP8:
            return values.to(self.dtype).to(values.dtype)
        step = (values.abs() / 2).floor().clamp(0.5, 2)  # it doubles at 2 and at 4
        return (values / step).round() * step

    def pack(self, values: Tensor) -> Tensor:
        """Store numbers that it can hold."""
        if self.per_byte == 1:
            return values.to(self.dtype)
        if self is Code.INT4:
            nibbles = values + INT4_OFFSET
        else:
            sizes = torch.bucketize(values.abs(), values.new_tensor(E2M1_VALUES))
            nibbles = sizes + 8 * values.signbit()
        nibbles = nibbles.to(torch.uint8)
        return nibbles[..., ::2] | nibbles[..., 1::2] << 4

    def unpack(self, stored: Tensor) -> Tensor:
        """The numbers in fp32."""
        if self.per_byte == 1:
            return stored.float()
        nibbles = nibbles_of(stored)
        if self is Code.INT4:
            return nibbles.float() - INT4_OFFSET
        signed = [*E2M1_VALUES, *(-value for value in E2M1_VALUES)]
        return torch.tensor(signed, dtype=torch.float32, device=stored.device)[nibbles.int()]


def nibbles_of(stored: Tensor) -> Tensor:
    """Each in a byte of its own."""
    return torch.stack([stored & 15, stored >> 4], -1).flatten(-2)


def scale_values(scale: Tensor) -> Tensor:
    """In fp32."""
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype is torch.uint8 else scale).float()
