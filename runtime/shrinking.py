"""Tiles of the kernels that multiply by LoRA's first factors."""

from dataclasses import replace

from moefuse.ir.device import Device
from moefuse.ir.layout import Layouts
from moefuse.ir.plan import Regime
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Schedule
from moefuse.ir.tactic import MAX_SHRINK_LANES, Shrink

# While rows are few, a program's time is its chain of loads, so its steps are deep.
BY_SLOT = Shrink(rows=1, depth=1024)
FEW_ROWS = Shrink(rows=16, depth=256, stages=4)
ONE_TILE = Shrink(rows=64, depth=128, stages=4)
MANY_TILES = Shrink(rows=64, depth=64, stages=4, parted=True)
TILED = [
    *(FEW_ROWS, ONE_TILE, MANY_TILES),
    Shrink(rows=64, depth=256, stages=3),
    Shrink(rows=128, depth=64, warps=8, stages=4, parted=True),
]
MOST_TEAMS = 4


def legal(regime: Regime) -> list[Shrink]:
    if regime.schedule is Schedule.SLOT:
        return [BY_SLOT]
    # To take a slot alone it must find the slot's row, as the combine does.
    return [BY_SLOT, *TILED] if regime.finalize is Finalize.SEPARATE else TILED


def preferred(spec: MoeSpec, regime: Regime, tokens: int) -> Shrink:
    rows, allowed = tokens * spec.top_k / spec.experts, legal(regime)
    limits = {BY_SLOT: 2 * min(spec.adapters or 1, 4), FEW_ROWS: 8, ONE_TILE: 64}
    return next((each for each in allowed if rows <= limits.get(each, rows)), BY_SLOT)


def _lanes(spec: MoeSpec, down: bool) -> int:
    return min(MAX_SHRINK_LANES, power_of_two(spec.lora_lanes(down)))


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
        # In a long prefill a tile holds the rows of one request or two.
        together = min(room, power_of_two(adapters), 2 if tile.parted or adapters <= 4 else 4)
        teams = 1 if tile.parted else min(-(-adapters // together), MOST_TEAMS)
        tile = replace(tile, together=together, teams=teams)
    while (
        max(_staged_bytes(tile, spec, layouts, down) for down in (False, True)) > gpu.shared_bytes
    ):
        if tile.depth == 16:
            return replace(tile, stages=1)
        tile = replace(tile, depth=tile.depth // 2)
    return tile
