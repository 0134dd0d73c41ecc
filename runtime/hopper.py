"""Tiles of Hopper's CUDA grouped GEMM. Their `columns` count weight rows."""

import math
from dataclasses import replace
from typing import NamedTuple

from moefuse.codegen.cuda.gemm import GROUP_ROWS, LINE, SHARED_BYTES, spare_bytes
from moefuse.ir.device import Device
from moefuse.ir.layout import ALIGNMENT, Layouts
from moefuse.ir.plan import Regime
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Sharing, Target
from moefuse.ir.tactic import MIN_TILE_ROWS, Tactic, Tile

MANY_SLOTS = 8192  # past this, a launch to count them pays for itself
TALLEST = 176  # the registers hold the sums of no more rows


class Shape(NamedTuple):
    rows: int
    groups: int  # of warps, with 128 weight rows each
    slices: int  # of 64 deep, in each stage
    read_once: bool = False
    stages: int = 6  # or as many as fit


# While memory is the limit, it pays to read longer runs of each weight row, and in smaller jobs.
FEW_ROWS = Shape(64, groups=1, slices=2, read_once=True)
STREAMING = Shape(TALLEST, groups=2, slices=2, read_once=True)
ONE_TILE = Shape(TALLEST, groups=2, slices=2)
MANY_TILES = Shape(TALLEST, groups=2, slices=1)
MANY_OUTPUTS = MANY_TILES._replace(stages=3)  # the fourth stage's room holds outputs as they drain
SHAPES = [
    *(FEW_ROWS, STREAMING, ONE_TILE, MANY_TILES, MANY_OUTPUTS),
    Shape(16, groups=1, slices=4, read_once=True),
    Shape(96, groups=2, slices=2, read_once=True),
    Shape(144, groups=2, slices=1, stages=3),
]


def suits_layer(spec: MoeSpec, gpu: Device) -> bool:
    sizes = (spec.hidden, spec.width, spec.out_features)
    return (
        gpu.arch == 90
        and gpu.shared_bytes >= SHARED_BYTES
        and spec.dtype.itemsize == 2
        and not spec.is_quantized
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


def tile(shape: Shape, depth: int, gpu: Device) -> Tile:
    """For a projection of this depth."""
    made = Tile(
        columns=GROUP_ROWS * shape.groups,
        depth=LINE * min(shape.slices, math.ceil(depth / LINE)),
        warps=4 * shape.groups,
        stages=shape.stages,
        persistent=gpu.processors,
        rows=shape.rows,
        read_once=shape.read_once,
    )
    while spare_bytes(made) < 2 * MIN_TILE_ROWS * made.columns:  # one piece of the outputs
        made = replace(made, stages=made.stages - 1)
    return made


def own_tactic(spec: MoeSpec, gpu: Device, tokens: int) -> Tactic:
    """That of the routed experts. Tiles are far taller than the mean, for the popular ones."""
    slots = tokens * spec.top_k
    if (rows := slots / spec.experts) <= 14:
        up = down = FEW_ROWS
    elif rows <= 64:
        up = down = STREAMING
    elif rows <= 160:
        up = down = ONE_TILE
    else:
        up, down = MANY_TILES, MANY_OUTPUTS
    tiles = tile(up, spec.hidden, gpu), tile(down, spec.width, gpu)
    return Tactic(*tiles, dependent_launch=True, precount=slots > MANY_SLOTS, target=Target.CUDA)
