"""A linear layer with low-rank branches: its spec, its plan and its PyTorch definition."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.ir.branch import MAX_BRANCHES
from moefuse.ir.device import Device
from moefuse.ir.options import Options
from moefuse.ir.serial import dtype_name, from_json, to_json
from moefuse.ir.strategy import Target

MOST_ADAPTERS = 1023  # the shrink counts tokens in a bin for each, and one for none


@dataclass(frozen=True)
class LinearBranch:
    rank: int
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    scale: float | None = 1.0  # None if it is an operand, with a number for each adapter
    has_ranks: bool = False  # an operand says how much of the rank each adapter has

    def __post_init__(self) -> None:
        if not math.isfinite(self.scale or 0):
            raise ValueError(f"lora.scale must be finite, got {self.scale}")

    def __str__(self) -> str:
        dtypes = " and ".join(dict.fromkeys(map(dtype_name, (self.a_dtype, self.b_dtype))))
        scale = "a tensor" if self.scale is None else f"{self.scale:g}"
        return f"rank {'up to ' * self.has_ranks}{self.rank} in {dtypes}, scaled by {scale}"


@dataclass(frozen=True)
class LinearSpec:
    """out = gain * (weight @ x) + the sum of scale * (b @ a @ x) over the branches + bias."""

    inputs: int
    outputs: int
    dtype: torch.dtype  # of x
    weight_dtype: torch.dtype
    out_dtype: torch.dtype
    branches: tuple[LinearBranch, ...]
    adapters: int | None = None  # each token names one of so many; None if there are no ids
    has_bias: bool = False
    has_gain: bool = False

    def __post_init__(self) -> None:
        if self.adapters is not None and not 1 <= self.adapters <= MOST_ADAPTERS:
            raise ValueError(
                f"a linear layer takes from 1 to {MOST_ADAPTERS} adapters, got {self.adapters}"
            )
        if len(self.branches) > MAX_BRANCHES:
            raise ValueError(
                f"a layer takes at most {MAX_BRANCHES} LoRA branches, got {len(self.branches)}"
            )

    @property
    def named_branches(self) -> dict[str, LinearBranch]:
        """By the prefix of their operands' names."""
        return {f"lora{number}": branch for number, branch in enumerate(self.branches)}

    def operand_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """In the order that `torch.ops.moefuse.lora_linear` takes them."""
        shapes: dict[str, tuple[int, ...]] = {
            "x": (tokens, self.inputs),
            "weight": (self.outputs, self.inputs),
        }
        shapes |= {"bias": (self.outputs,)} if self.has_bias else {}
        shapes |= {"gain": (self.outputs,)} if self.has_gain else {}
        shapes |= {"ids": (tokens,)} if self.adapters else {}
        stacked = (self.adapters,) if self.adapters else ()
        for name, branch in self.named_branches.items():
            shapes[f"{name}_a"] = (*stacked, branch.rank, self.inputs)
            shapes[f"{name}_b"] = (*stacked, self.outputs, branch.rank)
            shapes |= {f"{name}_scale": (self.adapters or 1,)} if branch.scale is None else {}
            shapes |= {f"{name}_ranks": (self.adapters or 1,)} if branch.has_ranks else {}
        return shapes


class Base(StrEnum):
    """What computes the product with the layer's own weight."""

    SPLIT = "split"  # more programs of the shrink's launch, each for a part of the inputs
    FUSED = "fused"  # the expand's programs, while the shrink runs
    LIBRARY = "library"  # torch's own matrix product


def legal_bases(spec: LinearSpec, options: Options) -> list[Base]:
    if options.target == Target.CUDA:
        raise ValueError(
            "target='cuda' cannot go with LoRA on a linear layer: its kernels have no CUDA form. "
            "Leave target out, or use target='triton'"
        )
    if options.batch_invariant:
        return [Base.FUSED]
    has_library = options.target is None and spec.dtype == spec.weight_dtype
    return [base for base in Base if has_library or base is not Base.LIBRARY]


@dataclass(frozen=True)
class LinearRegime:
    first_token: int
    base: Base


@dataclass(frozen=True)
class LinearPlan:
    spec: LinearSpec
    device: Device
    regimes: tuple[LinearRegime, ...]
    options: Options

    def operand_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        return self.spec.operand_shapes(tokens)

    def regime(self, tokens: int) -> LinearRegime:
        after = bisect.bisect_right(self.regimes, tokens, key=lambda regime: regime.first_token)
        return self.regimes[max(after - 1, 0)]

    def to_json(self, indent: int | None = None) -> str:
        return to_json(self, indent)

    @staticmethod
    def from_json(text: str) -> "LinearPlan":
        return from_json(LinearPlan, text)


@dataclass(frozen=True)
class Cut:
    """How one launch is cut into programs."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3
    splits: int = 1  # programs that share one sum
    thin: bool = False  # the tokens are the narrow matrix operand
    tma: bool = False
    lanes: int = 64  # in a step of the expand; half as many unless its operands are bf16
    window: int = 128  # the shrink gathers an adapter's tokens from among so many


@dataclass(frozen=True)
class LinearTactic:
    base: Base
    shrink: Cut  # and the base, if that is split
    expand: Cut  # and the base, if that is fused
    dependent_launch: bool = False
    tf32: bool = False


def _adapted(spec: LinearSpec, tensors: Mapping[str, Tensor], x: Tensor, adapter: int) -> Tensor:
    """What one adapter's branches add for these rows, in fp32."""
    total = x.new_zeros(len(x), spec.outputs)
    for name, branch in spec.named_branches.items():
        a, b = tensors[f"{name}_a"], tensors[f"{name}_b"]
        a, b = (a[adapter], b[adapter]) if spec.adapters else (a, b)
        rank = max(0, int(tensors[f"{name}_ranks"][adapter])) if branch.has_ranks else branch.rank
        scale = tensors[f"{name}_scale"][adapter] if branch.scale is None else branch.scale
        if rank:
            total = total + (x @ a[:rank].float().T * scale) @ b[:, :rank].float().T
    return total


def linear_definition(spec: LinearSpec, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    x, bias = tensors["x"], tensors.get("bias")
    common = torch.promote_types(spec.dtype, spec.weight_dtype)
    # As torch's own layer adds it, so that a row with no adapter has that layer's bits.
    inner = bias if bias is not None and bias.dtype == common and not spec.has_gain else None
    out = functional.linear(x.to(common), tensors["weight"].to(common), inner).float()
    if spec.has_gain:
        out = out * tensors["gain"]
    if bias is not None and inner is None:
        out = out + bias
    if spec.adapters:
        ids = tensors["ids"].long()
        for adapter in ids[(ids >= 0) & (ids < spec.adapters)].unique().tolist():
            (rows,) = torch.where(ids == adapter)
            out.index_add_(0, rows, _adapted(spec, tensors, x[rows].float(), adapter))
    else:
        out = out + _adapted(spec, tensors, x.float(), 0)
    return [out.to(spec.out_dtype)]
