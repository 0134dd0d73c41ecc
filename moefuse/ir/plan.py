"""How a layer runs at each token count."""

import bisect
import json
import math
from dataclasses import dataclass
from enum import StrEnum

import sympy
import torch

from moefuse.ir.device import Device
from moefuse.ir.serial import from_data, to_data
from moefuse.ir.sizes import T
from moefuse.ir.spec import MoeSpec

FORMAT_VERSION = 1


class Schedule(StrEnum):
    SLOT = "slot"  # a matrix-vector product for each slot; no sort
    THIN = "thin"  # expert tiles, with the weights as the wide matrix operand
    WIDE = "wide"  # expert tiles, with the tokens as the wide matrix operand


class Finalize(StrEnum):
    """How a token's expert outputs are summed."""

    OWNED = "owned"  # one program walks the token's slots
    SCATTER = "scatter"  # atomic adds in the epilogue of the down projection
    SEPARATE = "separate"  # a combine kernel


class Stage(StrEnum):
    COUNT = "count"
    SORT = "sort"
    UP = "up"
    DOWN = "down"
    FINISH = "finish"


@dataclass(frozen=True)
class Buffer:
    """A contiguous tensor in the workspace, live from stage `born` through stage `last_read`."""

    name: str
    dtype: torch.dtype
    shape: tuple[sympy.Expr, ...]
    born: Stage
    last_read: Stage
    offset: sympy.Expr = sympy.S.Zero

    @property
    def size(self) -> sympy.Expr:
        return sympy.Integer(self.dtype.itemsize) * math.prod(self.shape)

    @property
    def live_stages(self) -> set[Stage]:
        stages = list(Stage)
        return set(stages[stages.index(self.born) : stages.index(self.last_read) + 1])


@dataclass(frozen=True)
class Regime:
    """What runs from `first_token` tokens up to the start of the next regime."""

    first_token: int
    schedule: Schedule
    finalize: Finalize
    buffers: tuple[Buffer, ...]
    workspace_bytes: sympy.Expr


@dataclass(frozen=True)
class Plan:
    spec: MoeSpec
    device: Device
    regimes: tuple[Regime, ...]

    def regime(self, tokens: int) -> Regime:
        after = bisect.bisect_right(self.regimes, tokens, key=lambda regime: regime.first_token)
        return self.regimes[max(after - 1, 0)]

    def workspace_bytes(self, tokens: int) -> int:
        """The memory that one call takes besides its result."""
        return int(self.regime(tokens).workspace_bytes.subs(T, tokens)) if tokens else 0

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps({"format": FORMAT_VERSION, **to_data(self)}, indent=indent)

    @staticmethod
    def from_json(text: str) -> "Plan":
        data = json.loads(text)
        if (version := data.pop("format", None)) != FORMAT_VERSION:
            raise ValueError(
                f"this plan has format {version}, and this moefuse reads format {FORMAT_VERSION}: "
                "upgrade moefuse, or compile the model again"
            )
        return from_data(Plan, data)
