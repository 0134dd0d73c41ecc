"""Tiles of the kernels that multiply by LoRA's first factors."""

from dataclasses import replace

from moefuse.ir.device import Device
from moefuse.ir.layout import Layouts
from moefuse.ir.plan import Regime
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Schedule
from moefuse.ir.tactic import MAX_SHRINK_LANES, Shrink, lanes_in_program

# While rows are few, a program's time is its chain of loads, so its steps are deep.
BY_SLOT = Shrink(rows=1, depth=1024)
FEW_ROWS = Shrink(rows=16, depth=256, stages=4)
ONE_TILE = Shrink(rows=64, depth=128, stages=4)
MANY_TILES = Shrink(rows=64, depth=64, stages=4, parted=True)
WIDE_FACTORS = Shrink(rows=128, depth=64, parted=True)  # fp32 ones are worth reading less often
TILED = [FEW_ROWS, ONE_TILE, MANY_TILES, WIDE_FACTORS, Shrink(rows=64, depth=256)]
MOST_TEAMS = 4


def legal(regime: Regime) -> list[Shrink]:
    if regime.schedule is Schedule.SLOT:
        return [BY_SLOT]
    # To take a slot alone it must find the slot's row, as the combine does.
    return [BY_SLOT, *TILED] if regime.finalize is Finalize.SEPARATE else TILED


def preferred(spec: MoeSpec, layouts: Layouts, regime: Regime, tokens: int) -> Shrink:
    rows, allowed = tokens * spec.top_k / spec.experts, legal(regime)
    if allowed == [BY_SLOT] or (BY_SLOT in allowed and rows <= (8 if spec.adapters else 4)):
        return BY_SLOT
    if rows <= 64:
        return FEW_ROWS if rows <= 8 else ONE_TILE
    is_wide = layouts["lora0_a"].dtype.itemsize > spec.dtype.itemsize
    return WIDE_FACTORS if is_wide and not spec.adapters else MANY_TILES


def _lanes(spec: MoeSpec, down: bool) -> int:
    return lanes_in_program(spec.lora_lanes(down))


def _staged_bytes(tile: Shrink, spec: MoeSpec, layouts: Layouts, down: bool) -> int:
    """Each branch's factor is staged apart, in its own dtype."""
    factors = sum(layouts[f"{name}_a"].dtype.itemsize for name in spec.branches_of(down))
    line = tile.rows * spec.dtype.itemsize + tile.together * _lanes(spec, down) * factors
    return (tile.stages + 1) * tile.depth * line


def fit(tile: Shrink, spec: MoeSpec, layouts: Layouts, gpu: Device) -> Shrink:
    if tile.rows == 1:
        return tile
    if adapters := spec.adapters:
        room = MAX_SHRINK_LANES // max(_lanes(spec, down) for down in (False, True))
        together = min(room, power_of_two(adapters))
        # In a long prefill a tile holds the rows of only a few requests.
        teams = 1 if tile.parted else min(-(-adapters // together), MOST_TEAMS)
        tile = replace(tile, together=together, teams=teams)
    while (
        max(_staged_bytes(tile, spec, layouts, down) for down in (False, True)) > gpu.shared_bytes
    ):
        if tile.depth == 16:
            return replace(tile, stages=1)
        tile = replace(tile, depth=tile.depth // 2)
    return tile
