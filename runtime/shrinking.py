"""Tiles of the kernel that applies LoRA's first factors in the thin and wide schedules."""

from dataclasses import replace

from moefuse.ir.device import Device
from moefuse.ir.layout import Layouts
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import MoeSpec
from moefuse.ir.tactic import MAX_SHRINK_LANES, Shrink

# While rows are few, a program's time is its chain of loads, so its steps are deep.
FEW_ROWS = Shrink(rows=16, depth=256, stages=4)
MANY_ROWS = Shrink(rows=64, depth=128, stages=4, parted=True)
SHAPES = [
    *(FEW_ROWS, MANY_ROWS),
    Shrink(rows=16, depth=512, stages=3),
    Shrink(rows=32, depth=256, stages=3, parted=True),
    Shrink(rows=64, depth=128, stages=4),
    Shrink(rows=64, depth=64, stages=4, parted=True),
]
MOST_TEAMS = 4


def _step_bytes(rows: int, spec: MoeSpec, layouts: Layouts, down: bool) -> int:
    """For each unit of depth. Each branch's tile is staged apart, in its own dtype."""
    lanes = min(MAX_SHRINK_LANES, power_of_two(spec.lora_lanes(down)))
    factors = sum(layouts[f"{name}_a"].dtype.itemsize for name in spec.branches_of(down))
    return rows * spec.dtype.itemsize + lanes * factors


def fit(tile: Shrink, spec: MoeSpec, layouts: Layouts, gpu: Device, tokens: int) -> Shrink:
    step = max(_step_bytes(tile.rows, spec, layouts, down) for down in (False, True))
    while tile.stages > 1 and (tile.stages + 1) * tile.depth * step > gpu.shared_bytes:
        smaller = {"depth": tile.depth // 2} if tile.depth > 16 else {"stages": 1}
        tile = replace(tile, **smaller)  # type: ignore[arg-type]
    # In a long prefill the neighbours of a row belong to its own request.
    mixed = tokens * spec.top_k <= 128 * spec.experts
    return replace(tile, teams=min(spec.adapters or 1, MOST_TEAMS) if mixed else 1)


def preferred(spec: MoeSpec, tokens: int) -> Shrink:
    return FEW_ROWS if tokens * spec.top_k <= 8 * spec.experts else MANY_ROWS
