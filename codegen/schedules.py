"""The kernels of each schedule, in launch order."""

import math

from moefuse.codegen.layer import Layer, Side
from moefuse.codegen.module import Entry, Kernel
from moefuse.codegen.printer import call, quoted
from moefuse.ir.plan import Finalize, Schedule
from moefuse.ir.sizes import power_of_two
from moefuse.ir.tactic import SORT_PROGRAMS, sort_bins

SORT_BLOCK = 64


def generate(layer: Layer) -> list[Kernel]:
    if layer.regime.schedule is Schedule.SLOT:
        return [_slot_up(layer), _slot_down(layer)]
    kernels = [*_sort(layer), _tiled_up(layer), _tiled_down(layer)]
    if layer.regime.finalize is Finalize.SEPARATE:
        kernels.append(_combine(layer))
    return kernels


def _slot_up(layer: Layer) -> Kernel:
    entry, side = Entry("moe_slot_up", "The up projection and activation of each slot."), layer.up
    arguments = dict(
        x=layer.tensor(entry, "x"),
        routing=layer.routing(entry),
        projection=layer.projection(entry, side),
        mid=layer.tensor(entry, "mid"),
        block=side.block,
        unroll=side.tile.stages,
    )
    grid = f"{layer.slots} * {side.column_blocks}"
    return layer.finish(entry, "slot_up", arguments, grid=grid, result="mid", warps=side.tile.warps)


def _slot_down(layer: Layer) -> Kernel:
    entry = Entry("moe_slot_down", "The down projection, summed over each token's slots.")
    side = layer.down
    arguments = dict(
        mid=layer.tensor(entry, "mid"),
        routing=layer.routing(entry),
        weights=layer.output_weights(entry),
        projection=layer.projection(entry, side),
        out=layer.tensor(entry, "out"),
        block=side.block,
        lanes=power_of_two(layer.spec.top_k),
        unroll=side.tile.stages,
    )
    grid, warps = f"tokens * {side.column_blocks}", side.tile.warps
    return layer.finish(entry, "slot_down", arguments, grid=grid, result="out", warps=warps)


def _sort(layer: Layer) -> list[Kernel]:
    bins, precount = sort_bins(layer.spec.experts), layer.tactic.precount
    table_block = max(1, min(32, 4096 // bins))
    shape = call("SortShape", bins=bins, block=SORT_BLOCK, count_block=512, table_block=table_block)
    programs = str(SORT_PROGRAMS)
    if not precount:
        by_slots = f"({layer.slots} - 1) // {SORT_BLOCK}"
        by_tiles = f"({layer.tile_capacity} - 1) // {table_block}"
        programs = f"min({SORT_PROGRAMS}, 1 + max({by_slots}, {by_tiles}))"
    examples = {"counts": f"example_counts(ids, {SORT_PROGRAMS}, {SORT_BLOCK}, {bins})"}

    def kernel(entry: Entry, function: str, result: str, **arguments: object) -> Kernel:
        shared = dict(
            routing=layer.routing(entry),
            slots=entry.integer("slots", layer.slots),
            counts=layer.tensor(entry, "counts") if precount else None,
        )
        arguments = {**shared, **arguments, "shape": shape}
        inputs = examples | {result: f"torch.zeros_like({examples.get(result, 'ids.int()')})"}
        return layer.finish(
            entry, function, arguments, grid=programs, result=result, warps=4, examples=inputs
        )

    count = Entry("moe_count", "How many slots each part of the batch sends to each expert.")
    sort = Entry("moe_sort", "The slots sorted by expert, and the table of expert tiles.")
    tables = {name: layer.tensor(sort, name) for name in ("order", "places", "tiles")}
    capacity = sort.integer("capacity", layer.tile_capacity)
    return [
        *([kernel(count, "count_slots", "counts")] if precount else []),
        kernel(sort, "sort_slots", "order", **tables, capacity=capacity, rows=layer.tactic.rows),
    ]


def _tiled_up(layer: Layer) -> Kernel:
    name = f"moe_{layer.regime.schedule}_up"
    entry = Entry(name, "The up projection and activation, on rows gathered by expert.")
    source = call(
        "Source",
        data=layer.tensor(entry, "x"),
        tma=False,
        order=layer.tensor(entry, "order"),
        top_k=layer.spec.top_k,
    )
    sink = call("Sink", data=layer.tensor(entry, "mid"), store="store_sorted")
    return _grouped_gemm(layer, entry, layer.up, source, sink, "mid")


def _tiled_down(layer: Layer) -> Kernel:
    entry = Entry(f"moe_{layer.regime.schedule}_down", "The down projection of each expert's rows.")
    spec, side, rows = layer.spec, layer.down, layer.tactic.rows
    # A descriptor has one block shape, so a tile with a tail form addresses its rows itself.
    rows_by_tma = side.tile.tma and side.tile.persistent
    if rows_by_tma:
        block = [rows, side.tile.depth]
        descriptor = f"TensorDescriptor.from_tensor(mid, {block})"
        mid: str | None = entry.descriptor("mid", spec.dtype, block, descriptor)
    else:
        mid = layer.tensor(entry, "mid")
    source = call("Source", data=mid, tma=rows_by_tma, order=None, top_k=spec.top_k)

    result = "parts"
    if layer.regime.finalize is Finalize.SCATTER:
        result = layer.tensor(entry, "sums") or entry.pointer("out", spec.out_dtype)
        sink = call(
            "ScatterSink",
            data=result,
            store="scatter_to_tokens",
            order=layer.tensor(entry, "order"),
            weights=layer.output_weights(entry),
            top_k=spec.top_k,
        )
    elif rows_by_tma:
        half = [rows, side.tile.columns // 2]
        descriptor = f"create_ragged_descriptor(parts, {half})"
        parts = entry.descriptor("parts", spec.dtype, [1, 1, *half], descriptor)
        sink = call("Sink", data=parts, store="store_sorted_tma")
    else:
        sink = call("Sink", data=layer.tensor(entry, "parts"), store="store_sorted")
    return _grouped_gemm(layer, entry, side, source, sink, result)


def _grouped_gemm(
    layer: Layer, entry: Entry, side: Side, source: str, sink: str, result: str
) -> Kernel:
    tile = side.tile
    gemm = call(
        "Gemm",
        source=source,
        projection=layer.projection(entry, side),
        sink=sink,
        block=side.block,
        precision=quoted("tf32" if layer.tactic.tf32 else "ieee"),
    )
    tiling = call(
        "Tiling",
        rows=layer.tactic.rows,
        thin=layer.regime.schedule is Schedule.THIN,
        tail=tile.tail,
        persistent=bool(tile.persistent),
    )
    jobs = f"{layer.tile_capacity} * {side.column_blocks}"
    return layer.finish(
        entry,
        "grouped_gemm",
        dict(gemm=gemm, tiles=layer.tensor(entry, "tiles"), tiling=tiling),
        grid=f"min({tile.persistent}, {jobs})" if tile.persistent else jobs,
        result=result,
        warps=tile.warps,
        stages=tile.stages,
    )


def _combine(layer: Layer) -> Kernel:
    entry = Entry("moe_combine", "The weighted sum of each token's expert outputs.")
    columns = layer.spec.out_features
    block = min(1024, power_of_two(columns))
    arguments: dict[str, object] = {
        name: layer.tensor(entry, name) for name in ("parts", "places", "out")
    }
    arguments["weights"] = layer.output_weights(entry)
    arguments |= dict(top_k=layer.spec.top_k, columns=columns, block=block)
    grid = f"tokens * {math.ceil(columns / block)}"
    return layer.finish(entry, "combine", arguments, grid=grid, result="out", warps=4)
