"""Reading the router's choices."""

from typing import NamedTuple

import triton
import triton.language as tl


class Routing(NamedTuple):
    ids: tl.tensor  # None for a shared expert
    experts: tl.constexpr
    top_k: tl.constexpr
    ids_below: tl.constexpr  # "drop", "clamp" or "wrap"
    ids_above: tl.constexpr  # "drop" or "clamp"


@triton.jit
def load_experts(routing: Routing, slot: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each slot's expert, always in range, and whether the slot counts."""
    if routing.ids is None:
        expert = slot * 0
    else:
        expert = tl.load(routing.ids + slot, mask, 0).to(tl.int64)
    if routing.ids_below == "wrap":
        expert = tl.where(expert < 0, expert + routing.experts, expert)
    elif routing.ids_below == "clamp":
        expert = tl.maximum(expert, 0)
    if routing.ids_above == "clamp":
        expert = tl.minimum(expert, routing.experts - 1)
    live = mask & (expert >= 0) & (expert < routing.experts)
    return tl.where(live, expert, 0).to(tl.int32), live


@triton.jit
def weigh(values: tl.tensor, weights: tl.tensor, slot: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Scale by the slots' routing weights, if the layer has any."""
    if weights is not None:
        values *= tl.load(weights + slot, live, 0.0).to(tl.float32)
    return values
