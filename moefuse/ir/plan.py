"""How a layer runs at each token count."""

import bisect
import math
import os
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import sympy
import torch

from moefuse.ir import files
from moefuse.ir.chunks import split
from moefuse.ir.device import Device
from moefuse.ir.options import Options
from moefuse.ir.serial import FORMAT_VERSION, from_json, to_json
from moefuse.ir.sizes import T
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Schedule, Sharing
from moefuse.ir.wiring import Wiring


class Stage(StrEnum):
    COUNT = "count"  # and the router, ahead of it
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
    sharing: Sharing | None = None

    def has_buffer(self, name: str) -> bool:
        return any(buffer.name == name for buffer in self.buffers)


@dataclass(frozen=True)
class Plan:
    spec: MoeSpec
    device: Device
    regimes: tuple[Regime, ...]
    options: Options = field(default_factory=Options)  # what it was planned under
    wiring: Wiring | None = None  # the router, if it runs in the same call
    chunk_tokens: int | None = None  # a call with more tokens runs in chunks

    def operand_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """Of the whole call, in the order that `torch.ops.moefuse.routed_moe` takes them."""
        shapes = self.spec.operand_shapes(tokens)
        if self.wiring is None:
            return shapes
        made = self.wiring.outputs(tokens)
        given = {name: shape for name, shape in shapes.items() if name not in made}
        return given | self.wiring.operand_shapes(tokens)

    def results(self, tokens: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        """The shape and dtype of `out`, then of what the graph reads of the router."""
        results = {"out": ((tokens, self.spec.out_features), self.spec.out_dtype)}
        if self.wiring:
            made = self.wiring.outputs(tokens)
            results |= {name: made[name] for name in self.wiring.result_names}
        return results

    @property
    def reachable_regimes(self) -> list[Regime]:
        """No chunk is large enough for the others."""
        return [r for r in self.regimes if r.first_token <= (self.chunk_tokens or math.inf)]

    def regime(self, tokens: int) -> Regime:
        after = bisect.bisect_right(self.regimes, tokens, key=lambda regime: regime.first_token)
        return self.regimes[max(after - 1, 0)]

    def at_once(self, tokens: int) -> int:
        """How many of a call's tokens run in its first chunk."""
        return len(split(tokens, self.chunk_tokens)[0]) if tokens else 0

    def workspace_bytes(self, tokens: int) -> int:
        """The memory that one call takes besides its results."""
        sizes = set(map(len, split(tokens, self.chunk_tokens)))
        return max((int(self.regime(n).workspace_bytes.subs(T, n)) for n in sizes), default=0)

    def to_json(self, indent: int | None = None) -> str:
        return to_json(self, indent)

    @staticmethod
    def from_json(text: str) -> "Plan":
        return from_json(Plan, text)

    def save(self, path: str | os.PathLike[str]) -> None:
        files.write(Path(path).expanduser(), self.to_json(indent=2), FORMAT_VERSION)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        return from_json(Plan, Path(path).expanduser().read_bytes(), os.fspath(path))

    def as_options(self) -> dict[str, Any]:
        """The options under which a layer runs by these regimes, whatever the planner prefers."""
        regimes = (
            " ".join(filter(None, [str(r.first_token), r.schedule, r.finalize, r.sharing]))
            for r in self.regimes
        )
        unforced = replace(self.options, schedule=None, finalize=None, sharing=None)
        return unforced.changed() | {"regimes": ", ".join(regimes)}
