"""The choices that a plan makes for each range of token counts."""

from enum import StrEnum
from typing import NamedTuple


class Schedule(StrEnum):
    SLOT = "slot"  # a matrix-vector product for each slot; no sort
    THIN = "thin"  # expert tiles, with the weights as the wide matrix operand
    WIDE = "wide"  # expert tiles, with the tokens as the wide matrix operand


class Finalize(StrEnum):
    """How a token's expert outputs are summed."""

    OWNED = "owned"  # one program walks the token's slots
    SCATTER = "scatter"  # atomic adds in the epilogue of the down projection
    SEPARATE = "separate"  # a combine kernel


class Sharing(StrEnum):
    """Where a shared expert runs."""

    FOLD = "fold"  # as more programs in the launches of the routed experts
    OVERLAP = "overlap"  # in launches of its own, on a side stream


class Target(StrEnum):
    """The language of a layer's kernels."""

    TRITON = "triton"
    CUDA = "cuda"


class Strategy(NamedTuple):
    schedule: Schedule
    finalize: Finalize
    sharing: Sharing | None = None
