"""Tiles of Hopper's CUDA grouped GEMM. Their `columns` count weight rows."""

import bisect
import math
from dataclasses import replace
from typing import NamedTuple

from moefuse.codegen.cuda.formats import suits_formats
from moefuse.codegen.cuda.geometry import GROUP_ROWS, SHARED_BYTES, Geometry
from moefuse.ir.codes import Code
from moefuse.ir.device import Device
from moefuse.ir.layout import ALIGNMENT, Layouts
from moefuse.ir.plan import Regime, Stage
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Sharing, Target
from moefuse.ir.tactic import Tactic, Tile

MANY_SLOTS = 8192  # past this, a launch to count them pays for itself
MEAN_ROWS = (14, 64, 160)  # for each expert, up to which the default shapes serve
TALLEST = 176  # the registers hold the sums of no more rows


class Shape(NamedTuple):
    rows: int
    groups: int  # of warps, with 128 weight rows each
    slices: int  # in each stage; a slice is 128 bytes of each input row
    read_once: bool = False
    stages: int = 6  # or as many as fit


# While memory is the limit, it pays to read longer runs of each weight row, and in smaller jobs.
FEW_ROWS = Shape(64, groups=1, slices=2, read_once=True)
STREAMING = Shape(TALLEST, groups=2, slices=2, read_once=True)
ONE_TILE = Shape(TALLEST, groups=2, slices=2)
MANY_TILES = Shape(TALLEST, groups=2, slices=1)
MANY_OUTPUTS = MANY_TILES._replace(stages=3)
SHAPES = [
    *(FEW_ROWS, STREAMING, ONE_TILE, MANY_TILES, MANY_OUTPUTS),
    Shape(16, groups=1, slices=4, read_once=True),
    Shape(96, groups=2, slices=2, read_once=True),
    Shape(144, groups=2, slices=1, stages=3),
]


def shapes_for(geometry: Geometry) -> list[Shape]:
    """The first four are the defaults, from the fewest rows for each expert to the most."""
    if geometry.format is None:
        return SHAPES
    if geometry.decodes:  # its registers hold weights too
        line = 2 * geometry.format.code.per_byte  # the slices in 128 bytes of codes
        return [
            Shape(32, groups=2, slices=line, read_once=True),
            Shape(96, groups=2, slices=2, read_once=True),
            Shape(144, groups=2, slices=2),
            Shape(144, groups=2, slices=1),
            Shape(16, groups=2, slices=line, read_once=True),
            Shape(32, groups=2, slices=2 * line, read_once=True),
            Shape(32, groups=1, slices=line, read_once=True),
        ]
    tallest = 128 if geometry.is_grouped else TALLEST  # a block's sums take registers of their own
    return [shape._replace(rows=min(shape.rows, tallest)) for shape in SHAPES]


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
    # A plan for a later GPU may multiply FP4 codes.
    sides = [Geometry.of(spec, stage, regime) for stage in (Stage.UP, Stage.DOWN)]
    return (
        suits_layer(spec, gpu)
        and suits_strategy(regime.finalize, regime.sharing)
        and regime.has_buffer("down_tiles")
        and all(stack.suits_tma(1 if stack.transposed else 2) for stack in stacks)
        and stacks[0].transposed == layouts["up"].transposed
        and suits_formats(spec, layouts)
        and not any(
            each.multiplies_codes and each.format and each.format.code is Code.FP4 for each in sides
        )
    )


def tile(shape: Shape, geometry: Geometry, gpu: Device) -> Tile:
    needed = math.ceil(geometry.depth / geometry.slice_depth)
    made = Tile(
        columns=GROUP_ROWS * shape.groups,
        depth=geometry.slice_depth
        * min(shape.slices, power_of_two(needed) if geometry.format else needed),
        warps=4 * shape.groups,
        stages=shape.stages,
        persistent=gpu.processors,
        rows=shape.rows,
        read_once=shape.read_once,
    )
    while not geometry.fits(made):
        made = replace(made, stages=made.stages - 1)
    return made


def tiles(spec: MoeSpec, regime: Regime, stage: Stage, gpu: Device) -> list[Tile]:
    geometry = Geometry.of(spec, stage, regime)
    return [tile(shape, geometry, gpu) for shape in shapes_for(geometry)]


def own_tactic(spec: MoeSpec, regime: Regime, gpu: Device, tokens: int) -> Tactic:
    """That of the routed experts. Tiles are far taller than the mean, for the popular ones."""
    slots = tokens * spec.top_k
    choice = bisect.bisect_left(MEAN_ROWS, slots / spec.experts)
    up, down = (tiles(spec, regime, stage, gpu)[choice] for stage in (Stage.UP, Stage.DOWN))
    if choice == len(MEAN_ROWS):  # the last stage's room holds outputs as they drain
        down = replace(down, stages=max(3, down.stages - 1))
    return Tactic(up, down, dependent_launch=True, precount=slots > MANY_SLOTS, target=Target.CUDA)
