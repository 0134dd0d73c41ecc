"""Handwritten ways to dequantise a stack, or the experts that were chosen from one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from moefuse.ir.codes import Code
from moefuse.ir.formats import Format

EXPERTS = 5
FP8 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def integers(low, high, dtype, *shape):
    return torch.randint(low, high, (EXPERTS, *shape)).to(dtype)


def scales(size, *shape):
    return ((torch.rand(EXPERTS, *shape) + 0.5) * size).bfloat16().float()


def int8(rows, depth):
    return integers(-128, 128, torch.int8, rows, depth)


def fp8(rows, depth):
    return (torch.randn(EXPERTS, rows, depth) * 70).to(FP8)


def pairs(rows, depth):
    return integers(0, 256, torch.uint8, rows, depth // 2)


def words(rows, depth):
    return integers(-(2**31), 2**31, torch.int32, rows, depth // 8)


def stacked(low, high):
    return torch.stack([low, high], -1).flatten(-2)


def nibbles(packed):
    return stacked(packed & 15, packed >> 4)


def shifted(packed, order=None):
    shifts = torch.arange(0, 8 * packed.itemsize, 4, dtype=packed.dtype, device=packed.device)
    if order:
        shifts = torch.tensor(order, dtype=packed.dtype, device=packed.device) * 4
    return (packed[..., None] >> shifts & 15).flatten(-2)


def in_groups(values, scale, zero=None):
    groups = values.unflatten(-1, (scale.shape[-1], -1))
    groups = groups if zero is None else groups - zero[..., None]
    return (groups * scale[..., None]).flatten(-2)


def repeated(scale, block, like):
    rows, depth = like.shape[-2:]
    return scale.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :rows, :depth]


def padded_blocks(codes, scale, dtype):
    rows, depth = codes.shape[-2:]
    padded = functional.pad(codes.float(), (0, -depth % 128, 0, -rows % 128))
    blocks = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128)) * scale[..., None, :, None]
    return blocks.flatten(-2).flatten(-3, -2)[..., :rows, :depth].to(dtype)


def indexed_blocks(codes, scale, dtype):
    down, along = (torch.arange(size, device=codes.device) // 32 for size in codes.shape[-2:])
    return codes.to(dtype) * scale[..., down, :][..., along].to(dtype)


def looked_up(codes, dtype, table=E2M1):
    return torch.tensor(table, dtype=dtype, device=codes.device)[codes.long()]


def nvfp4(codes, scale, overall, dtype, table=E2M1):
    values = looked_up(nibbles(codes), torch.float32, table)
    return in_groups(values, scale.float() / overall[..., None, None]).to(dtype)


def sign_and_size(codes, scale, overall, dtype):
    both = stacked(codes & 0x0F, (codes & 0xF0) >> 4)
    values = looked_up(both & 7, dtype, E2M1[:8]) * torch.where(both & 8 > 0, -1.0, 1.0)
    values = in_groups(values, scale.view(FP8).float())
    return (values * overall[..., None, None]).to(dtype)


def mxfp4(blocks, exponents, dtype):
    values = blocks.new_empty(*blocks.shape[:-1], 32, dtype=dtype)
    values[..., 0::2] = looked_up(blocks & 15, dtype)
    values[..., 1::2] = looked_up(blocks >> 4, dtype)
    return torch.ldexp(values, exponents[..., None].int() - 127).flatten(-2).to(dtype)


def exponents(rows, depth):
    return integers(121, 124, torch.uint8, rows, depth // 32)


def nvfp4_tensors(rows, depth):
    return pairs(rows, depth), scales(2, rows, depth // 16).to(FP8), scales(40)


def grouped(codes, zero=None, size=0.03):
    def tensors(rows, depth):
        grid = (rows, depth // 16)
        return codes(rows, depth), scales(size, *grid), *([zero(*grid)] if zero else [])

    return tensors


def zero_points(*grid):
    return integers(5, 11, torch.uint8, *grid)


def in_blocks(block):
    return lambda r, d: (fp8(r, d), scales(2e-3, -(-r // block), -(-d // block)))


def per_channel(rows, depth):
    return int8(rows, depth), scales(2e-3, rows, 1)


class Spelling(NamedTuple):
    tensors: Callable  # of the rows and the depth
    weights: Callable  # of those tensors and a dtype
    outcome: Format | str  # or a part of the reason for which it is refused


GROUPS, ZEROS = Format(Code.INT4, 1, 16), Format(Code.INT4, 1, 16, zeros=True)
NVFP4 = Format(Code.FP4, 1, 16, global_scales=1)
SPELLINGS = {
    "int8 per channel": Spelling(
        per_channel, lambda q, s, dtype: q.to(dtype) * s.to(dtype), Format(Code.INT8)
    ),
    "fp8 per tensor": Spelling(
        lambda r, d: (fp8(r, d), scales(500)),
        lambda q, s, dtype: (q.float() / s[..., None, None]).to(dtype),
        Format(Code.FP8, -1),
    ),
    "int8 stored by column": Spelling(
        lambda r, d: (int8(d, r), scales(0.2, d // 16, r)),
        lambda q, s, dtype: (q * (s / 127).repeat_interleave(16, -2)).to(dtype).mT,
        Format(Code.INT8, 1, 16, global_scales=1),
    ),
    "int8 with zero points": Spelling(
        grouped(int8, lambda *grid: integers(-30, 30, torch.int8, *grid), 2e-3),
        lambda q, s, z, dtype: in_groups(q.int(), s, z).to(dtype),
        Format(Code.INT8, 1, 16, zeros=True),
    ),
    "fp8 blocks, repeated": Spelling(
        in_blocks(128),
        lambda q, s, dtype: (q.float() * repeated(s, 128, q)).to(dtype),
        Format(Code.FP8, 128, 128),
    ),
    "fp8 blocks, padded": Spelling(in_blocks(128), padded_blocks, Format(Code.FP8, 128, 128)),
    "fp8 blocks, indexed": Spelling(in_blocks(32), indexed_blocks, Format(Code.FP8, 32, 32)),
    "int4 stacked": Spelling(
        grouped(pairs),
        lambda q, s, dtype: in_groups(nibbles(q).to(dtype) - 8, s.to(dtype)),
        GROUPS,
    ),
    "int4 shifted, with float zeros": Spelling(
        grouped(pairs, lambda *grid: scales(8, *grid)),
        lambda q, s, z, dtype: in_groups(shifted(q), s, z).to(dtype),
        ZEROS,
    ),
    "int4 in words": Spelling(
        grouped(words), lambda q, s, dtype: in_groups(shifted(q) - 8, s).to(dtype), GROUPS
    ),
    "int4 in words, with zeros less one": Spelling(
        grouped(words, zero_points),
        lambda q, s, z, dtype: in_groups(shifted(q), s, z.int() + 1).to(dtype),
        ZEROS,
    ),
    "int4 less seven": Spelling(
        grouped(pairs), lambda q, s, dtype: in_groups(nibbles(q) - 7.0, s).to(dtype), ZEROS
    ),
    "nvfp4": Spelling(nvfp4_tensors, nvfp4, NVFP4),
    "nvfp4 by sign and size": Spelling(
        lambda r, d: (pairs(r, d), nvfp4_tensors(r, d)[1].view(torch.uint8), scales(0.02)),
        sign_and_size,
        NVFP4,
    ),
    "mxfp4": Spelling(
        lambda r, d: (pairs(r, d).unflatten(-1, (-1, 16)), exponents(r, d)),
        mxfp4,
        Format(Code.FP4, 1, 32),
    ),
    "mxfp4 by exp2": Spelling(
        lambda r, d: (pairs(r, d), exponents(r, d)),
        lambda q, s, dtype: in_groups(looked_up(nibbles(q), dtype), (s - 127.0).exp2().to(dtype)),
        Format(Code.FP4, 1, 32),
    ),
}


def int4(unpack, reason, codes=pairs):
    return Spelling(
        grouped(codes), lambda q, s, dtype: in_groups(unpack(q).float(), s).to(dtype), reason
    )


LOOK_ALIKES = {
    "high nibble first": int4(lambda q: stacked(q >> 4, q & 15) - 8.0, "another order"),
    "interleaved words": int4(
        lambda q: shifted(q, [0, 4, 1, 5, 2, 6, 3, 7]) - 8, "another order", words
    ),
    "bytes swapped in words": int4(
        lambda q: shifted(q, [2, 3, 0, 1, 4, 5, 6, 7]) - 8, "another order", words
    ),
    "halves of a row": int4(lambda q: torch.cat([q & 15, q >> 4], -1) - 8.0, "aten::cat"),
    "two's complement": int4(lambda q: (nibbles(q) ^ 8) - 8.0, "not decoded as"),
    "wraps below zero": int4(lambda q: (nibbles(q) - 8) / 64, "not decoded as"),
    "another offset in every other column": int4(
        lambda q: stacked((q & 15) - 8.0, (q >> 4) - 7.0), "dequantised differently"
    ),
    "zero points wrap": Spelling(
        grouped(pairs, zero_points, 1e-3),
        lambda q, s, z, dtype: in_groups(nibbles(q), s, z).to(dtype),
        "may wrap around",
    ),
    "words down a column": Spelling(
        lambda r, d: (words(r, d).mT.contiguous(), scales(0.03, r, 1)),
        lambda q, s, dtype: ((shifted(q.mT) - 8) * s).to(dtype),
        "another order",
    ),
    "another table": Spelling(
        nvfp4_tensors, lambda *given: nvfp4(*given, [*E2M1[:15], -8]), "not decoded as"
    ),
    "a table that is an input": Spelling(
        lambda r, d: (pairs(r, d), scales(0.05, r, 1), torch.tensor(E2M1)),
        lambda q, s, table, dtype: (table[nibbles(q).long()] * s).to(dtype),
        "may change between calls",
    ),
    "another bias of the exponent": Spelling(
        lambda r, d: (pairs(r, d), exponents(r, d)),
        lambda q, s, dtype: in_groups(looked_up(nibbles(q), dtype), (s - 126.0).exp2().to(dtype)),
        "neither E4M3 nor a power of two",
    ),
    "tiled scales": Spelling(
        grouped(int8, size=2e-3),
        lambda q, s, dtype: (q * s.repeat(1, 1, 16)).to(dtype),
        "dequantised differently",
    ),
    "groups of eight": Spelling(
        lambda r, d: (int8(r, d), scales(2e-3, r, d // 8)),
        lambda q, s, dtype: in_groups(q, s).to(dtype),
        "multiple of 16, got 8",
    ),
    "a minimum is added": Spelling(
        per_channel, lambda q, s, dtype: (q * s + 9 * s).to(dtype), "aten::add"
    ),
    "a clamp that no sample reaches": Spelling(
        per_channel, lambda q, s, dtype: (q * s).clamp(max=1e4).to(dtype), "aten::clamp_max"
    ),
    "rounded more than the layer": Spelling(
        per_channel, lambda q, s, dtype: (q * s).bfloat16().to(dtype), "in torch.bfloat16"
    ),
}
