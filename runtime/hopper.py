"""Tiles of Hopper's CUDA grouped GEMM. Their `columns` count weight rows."""

import math
from dataclasses import replace

from moefuse.codegen.cuda.gemm import GROUP_ROWS, LINE, SHARED_BYTES, spare_bytes
from moefuse.ir.device import Device
from moefuse.ir.layout import ALIGNMENT, Layouts
from moefuse.ir.plan import Regime
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Sharing, Target
from moefuse.ir.tactic import MIN_TILE_ROWS, Tactic, Tile

MOST_STAGES = 6
TALLEST = 176  # the registers hold no more sums, and shared memory then still has four stages
TALLEST_STAGED = 144  # the outputs of a whole tile fit beside three stages
MANY_SLOTS = 8192  # past this, a launch to count them pays for itself


def suits_layer(spec: MoeSpec, gpu: Device) -> bool:
    sizes = (spec.hidden, spec.width, spec.out_features)
    return (
        gpu.arch == 90
        and gpu.shared_bytes >= SHARED_BYTES
        and spec.dtype.itemsize == 2
        and all(2 * size % ALIGNMENT == 0 for size in sizes)
    )


def suits_strategy(finalize: Finalize, sharing: Sharing | None) -> bool:
    return finalize is Finalize.SEPARATE and sharing is not Sharing.FOLD


def suits_call(spec: MoeSpec, layouts: Layouts, regime: Regime, gpu: Device) -> bool:
    stacks = [layouts[name] for name in ("gate", "up", "down") if name in layouts]
    return (
        suits_layer(spec, gpu)
        and suits_strategy(regime.finalize, regime.sharing)
        and any(buffer.name == "down_tiles" for buffer in regime.buffers)
        and all(stack.suits_tma(1 if stack.transposed else 2) for stack in stacks)
        and stacks[0].transposed == layouts["up"].transposed
    )


def tile(
    gpu: Device,
    depth: int,
    rows: int,
    groups: int = 2,
    slices: int = 1,
    cluster: int = 1,
    stages: int = MOST_STAGES,
    overlaps: bool = False,
) -> Tile:
    """With as many of `stages` as fit, for a projection of this depth."""
    made = Tile(
        columns=GROUP_ROWS * groups,
        depth=LINE * min(slices, math.ceil(depth / LINE)),
        warps=4 * groups,
        stages=stages,
        persistent=gpu.processors // cluster * cluster,
        rows=rows,
        cluster=cluster,
        overlaps=overlaps,
    )
    while spare_bytes(made) < 2 * MIN_TILE_ROWS * made.columns:
        made = replace(made, stages=made.stages - 1)
    return made


def own_tactic(spec: MoeSpec, gpu: Device, tokens: int) -> Tactic:
    """That of the routed experts."""
    slots = tokens * spec.top_k
    rows = slots / spec.experts
    # While memory is the limit, what counts is to read long runs of each weight row.
    if rows <= 4 or tokens <= MIN_TILE_ROWS:
        up, down = (tile(gpu, depth, 16, groups=1, slices=4) for depth in (spec.hidden, spec.width))
    elif rows <= 40:
        up, down = (tile(gpu, depth, 96, slices=2) for depth in (spec.hidden, spec.width))
    else:
        up = tile(gpu, spec.hidden, TALLEST, overlaps=rows > TALLEST)
        down = tile(gpu, spec.width, TALLEST_STAGED, cluster=2 if rows > TALLEST else 1, stages=3)
    return Tactic(up, down, dependent_launch=True, precount=slots > MANY_SLOTS, target=Target.CUDA)
