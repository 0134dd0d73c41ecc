"""A LoRA branch on one projection of a layer of experts."""

import math
from dataclasses import dataclass
from enum import StrEnum

MAX_RANK = 1024
MAX_BRANCHES = 24  # kernels are unrolled over them
MAX_ADAPTERS = 2**16
RANK_STEP = 16  # the depth of the smallest matrix product


class Adapted(StrEnum):
    """The rows that a branch adds to. As in `Pairing`, `gate` names the lower ones."""

    GATE_UP = "gate_up"  # both, in the order of the tensor that holds them
    GATE = "gate"
    UP = "up"
    DOWN = "down"


@dataclass(frozen=True)
class Branch:
    """Adds scale * b[s, e] @ a[s, e] @ input, for a slot of expert e and adapter s."""

    adapted: Adapted
    rank: int
    scale: float | None = 1.0  # None takes each adapter's from an operand
    ranked: bool = False  # an operand gives each adapter's own rank, which may be lower

    def __post_init__(self) -> None:
        if not 1 <= self.rank <= MAX_RANK:
            raise ValueError(f"a LoRA rank must be from 1 to {MAX_RANK}, got {self.rank}")
        if self.scale is not None and not math.isfinite(self.scale):
            raise ValueError(f"a LoRA scale must be finite, got {self.scale}")

    @property
    def lanes(self) -> int:
        """Its columns in a row of shrunk inputs."""
        return -(-self.rank // RANK_STEP) * RANK_STEP

    def operand_shapes(
        self, adapters: int, experts: int, outputs: int, inputs: int
    ) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {
            "a": (adapters, experts, self.rank, inputs),
            "b": (adapters, experts, outputs, self.rank),
        }
        if self.scale is None:
            shapes["scale"] = (adapters,)
        if self.ranked:
            shapes["ranks"] = (adapters,)
        return shapes

    def __str__(self) -> str:
        return f"{self.adapted} of rank {'up to ' * self.ranked}{self.rank}"
