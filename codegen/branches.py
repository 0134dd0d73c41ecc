"""A layer's LoRA branches, as arguments and calls of the Triton bodies."""

import itertools
import math
from collections.abc import Iterator

from moefuse.codegen.layer import Body, Layer, Side
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call, tuple_of
from moefuse.ir.branch import RANK_STEP, Adapted, Branch
from moefuse.ir.plan import Stage
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import Pairing
from moefuse.ir.strategy import Target
from moefuse.ir.tactic import SLOT_COLUMNS, Shrink, Tile, lanes_in_program


def branches_on(layer: Layer, side: Side) -> Iterator[tuple[str, Branch, int]]:
    """Each with the prefix of its operands, and its first lane."""
    named = layer.spec.branches_of(side.stage is Stage.DOWN)
    firsts = itertools.accumulate((each.lanes for each in named.values()), initial=0)
    return zip(named, named.values(), firsts, strict=False)


def lanes_on(layer: Layer, side: Side) -> int:
    return layer.spec.lora_lanes(side.stage is Stage.DOWN)


def _input_of(layer: Layer, entry: Entry, side: Side) -> str | None:
    """A branch reads a projection's input as it came."""
    if side.stage is Stage.DOWN:
        return layer.tensor(entry, "mid")
    return layer.tensor(entry, "up_values" if layer.spec.x_is_rounded else "x")


def _factor(layer: Layer, entry: Entry, name: str, factor: str, rank: int, first_lane: int) -> str:
    return call(
        "ExpertFactor",
        data=layer.tensor(entry, f"{name}_{factor}"),
        strides=layer.layouts[f"{name}_{factor}"].strides,
        rank=rank,
        ranks=layer.tensor(entry, f"{name}_ranks"),
        first_lane=first_lane,
    )


def _fields(layer: Layer, entry: Entry, side: Side, branches: list[str]) -> dict[str, object]:
    return dict(
        branches=tuple_of(branches),
        count=len(branches),
        shrunk=layer.tensor(entry, f"{side.stage}_shrunk"),
        lanes=lanes_on(layer, side),
    )


def _shrinking(layer: Layer, entry: Entry, side: Side) -> str:
    shrinkers = [
        call(
            "Shrinker",
            a=_factor(layer, entry, name, "a", branch.rank, first_lane),
            scales=layer.tensor(entry, f"{name}_scale"),
            scale=branch.scale,
        )
        for name, branch, first_lane in branches_on(layer, side)
    ]
    return call("Shrinking", **_fields(layer, entry, side, shrinkers))


def _expanding(layer: Layer, entry: Entry, side: Side) -> dict[str, object]:
    def expander(name: str, branch: Branch, first_lane: int) -> str:
        half = {Adapted.GATE: 0, Adapted.UP: 1}.get(branch.adapted)
        return call(
            "Expander",
            b=_factor(layer, entry, name, "b", branch.rank, first_lane),
            stack=half if side.pairing is Pairing.SEPARATE else 0,
            half=half if side.pairing.rows_per_column == 2 else None,
        )

    return _fields(layer, entry, side, [expander(*each) for each in branches_on(layer, side)])


def _assignment(layer: Layer, entry: Entry) -> str:
    ids = layer.tensor(entry, "adapter_ids")
    return call("Assignment", ids=ids, adapters=layer.spec.adapters or 1)


def tile_expansion(layer: Layer, entry: Entry, side: Side) -> str:
    if not lanes_on(layer, side):
        return call("NoLora", add=None)
    return call(
        "TileExpansion",
        add="expand_tile",
        **_expanding(layer, entry, side),
        row_adapters=layer.tensor(entry, "row_adapters"),
        adapters=layer.spec.adapters or 1,
    )


def _tile_shrink(layer: Layer, entry: Entry, side: Side, tile: Shrink) -> Body:
    spec, is_up = layer.spec, side.stage is Stage.UP
    order, lanes = layer.tensor(entry, "order"), lanes_on(layer, side)
    block = lanes_in_program(lanes)
    source = call(
        "Source",
        data=_input_of(layer, entry, side),
        tma=False,
        order=order if is_up else None,
        top_k=spec.top_k,
    )
    work = call(
        "TileShrink",
        source=source,
        depth=side.depth,
        lora=_shrinking(layer, entry, side),
        assignment=_assignment(layer, entry),
        order=order,
        row_adapters=layer.tensor(entry, "row_adapters"),
        rows=tile.rows,
        lanes=block,
        together=tile.together,
        step=max(16, min(tile.depth, power_of_two(side.depth))),
        precision=layer.precision,
    )
    in_cuda = layer.tactic.target is Target.CUDA
    tile_rows = side.tile.rows if in_cuda else layer.tactic.rows
    bands = f"(({layer.most_tiles(tile_rows)} - 1) // {spec.experts} + 1)"
    parts = math.ceil(tile_rows / tile.rows) if tile.parted else 1
    jobs = call(
        "ShrinkJobs",
        tiles=layer.tensor(entry, "down_tiles" if in_cuda and not is_up else "tiles"),
        most_rows=tile_rows if in_cuda else None,
        experts=spec.experts,
        bands=entry.integer("bands", bands),
        parts=parts,
        teams=tile.teams,
    )
    grid = f"{bands} * {spec.experts * parts * tile.teams * math.ceil(lanes / block)}"
    launch = (grid, f"{side.stage}_shrunk", tile.warps, tile.stages)
    return Body("shrink_tiles", dict(shrink=work, jobs=jobs), *launch)


def slot_expansion(layer: Layer, entry: Entry, side: Side) -> str:
    is_down = side.stage is Stage.DOWN
    if is_down and not lanes_on(layer, side):
        return call("NoLora", add=None)
    return call(
        "SlotExpansion",
        add="expand_down" if is_down else None,
        **_expanding(layer, entry, side),
        parts=math.ceil(layer.spec.width / SLOT_COLUMNS) if is_down else 1,
        assignment=_assignment(layer, entry),
    )


def _slot_shrink(layer: Layer, entry: Entry, side: Side, tile: Shrink) -> Body:
    is_up, step = side.stage is Stage.UP, min(tile.depth, power_of_two(side.depth))
    lanes = min(RANK_STEP, 2048 // step)
    work = call(
        "SlotShrink",
        inputs=_input_of(layer, entry, side),
        depth=side.depth,
        by_token=is_up,
        lora=_shrinking(layer, entry, side),
        assignment=_assignment(layer, entry),
        places=layer.tensor(entry, "places"),
        row_adapters=layer.tensor(entry, "row_adapters"),
        lanes=lanes,
        step=step,
    )
    arguments = dict(shrink=work, routing=layer.routing(entry))
    grid = f"{layer.slots} * {lanes_on(layer, side) // lanes}"
    return Body("slot_shrink", arguments, grid, f"{side.stage}_shrunk", shares_launch=True)


def shrink(layer: Layer, entry: Entry, side: Side) -> Body:
    tile = layer.tactic.shrink
    assert tile
    return (_slot_shrink if tile.rows == 1 else _tile_shrink)(layer, entry, side, tile)


def slot_adapt(layer: Layer, entry: Entry) -> Body:
    side = layer.up._replace(tile=Tile(min(SLOT_COLUMNS, power_of_two(layer.spec.width)), 1))
    arguments = dict(
        products=layer.tensor(entry, "products"),
        routing=layer.routing(entry),
        projection=layer.projection(entry, side),
        up=slot_expansion(layer, entry, side),
        down=_shrinking(layer, entry, layer.down),
        mid=layer.tensor(entry, "mid"),
        block=side.block,
    )
    return Body("slot_adapt", arguments, f"{layer.slots} * {side.column_blocks}", "mid")
