"""What a checkpoint's config says of one weight, and what each method of quantising provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from moefuse.integrations.checkpoints.files import StoredWeight
from moefuse.ir.formats import WHOLE, blocks_in
from moefuse.ops.quantized import PER_BYTE, STORAGE, Quantized

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Scheme:
    """The fields are those of `Quantized`, with a flag for each optional tensor."""

    format: str
    block: tuple[int, int]
    zero: bool = False
    global_scale: bool = False
    inputs: str | None = None
    input_scale: bool = False
    input_block: int | None = None

    @property
    def bits(self) -> int:
        return 8 // PER_BYTE[self.format]

    def grid(self, rows: int, depth: int) -> tuple[int, int]:
        return blocks_in(rows, self.block[0]), blocks_in(depth, self.block[1])

    def splits_block(self, rows: int) -> bool:
        """Whether a block ends early after so many rows."""
        return self.block[0] == WHOLE or rows % self.block[0] != 0

    def stack(self, codes: Tensor, scale: Tensor, **fields: Any) -> Quantized:
        inputs: dict[str, Any] = {"inputs": self.inputs, "input_block": self.input_block}
        return Quantized(codes, scale, self.format, self.block, **inputs, **fields)

    def single(self, codes: Tensor, scale: Tensor, **others: Tensor | None) -> Quantized:
        """A stack of one weight."""
        stacked = {name: each[None] for name, each in others.items() if each is not None}
        return self.stack(codes[None], scale[None], **stacked)

    def outline(
        self, shape: tuple[int, int, int], parts: int, scale_dtype: torch.dtype
    ) -> Quantized:
        """A stack on the meta device, for weights that are stored in so many parts of rows."""
        experts, rows, depth = shape
        high, deep = self.grid(rows // parts, depth)
        grid, storage = (parts * high, deep), STORAGE[self.format]

        def empty(dtype: torch.dtype, *sizes: int) -> Tensor:
            return torch.empty(experts, *sizes, dtype=dtype, device="meta")

        return self.stack(
            empty(storage, rows, depth // PER_BYTE[self.format]),
            empty(scale_dtype, *grid),
            zero=empty(storage, *grid) if self.zero else None,
            global_scale=empty(torch.float32, parts) if self.global_scale else None,
            input_scale=empty(torch.float32) if self.input_scale else None,
            halves=parts == 2 and self.splits_block(rows // 2),
        )


class Method(ABC):
    """One `quant_method` of a config."""

    PARTS: ClassVar[tuple[str, ...]]  # the names of the tensors that may go with a weight's codes
    EXPERT_PARTS: ClassVar[int] = 2  # in which gate and up are usually stored

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    @abstractmethod
    def scheme(self, layer: str) -> Scheme:
        """Of a layer that is quantised, by its name in the checkpoint."""

    @abstractmethod
    def read(self, weight: StoredWeight, scheme: Scheme) -> Quantized:
        """As a stack of one."""

    def skips(self, layer: str) -> bool:
        """Whether the config leaves it dense. Where there are tensors, they tell."""
        lists = (self.config.get(key) or () for key in ("modules_to_not_convert", "ignored_layers"))
        return any(f".{name}." in f".{layer}." for names in lists for name in names)

    def require(self, what: str, value: Any, *supported: Any) -> None:
        if value not in supported:
            raise ValueError(
                f"{self.config['quant_method']} checkpoints are supported with {what} "
                f"{' or '.join(map(repr, supported))}, got {value!r}"
            )
