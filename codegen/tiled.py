"""The two projections of the thin and wide schedules, as calls of the grouped GEMM."""

from moefuse.codegen.branches import tile_expansion
from moefuse.codegen.layer import Body, Layer, Side
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call
from moefuse.ir.strategy import Schedule
from moefuse.ir.tactic import MAX_THIN_ROWS


def tiled_up(layer: Layer, entry: Entry) -> Body:
    source = call(
        "Source",
        data=layer.tensor(entry, "x"),
        tma=False,
        order=layer.tensor(entry, "order"),
        top_k=layer.spec.top_k,
    )
    sink = call("Sink", data=layer.tensor(entry, "mid"), store="store_sorted")
    return _grouped_gemm(layer, entry, layer.up, source, sink, "mid")


def tiled_down(layer: Layer, entry: Entry) -> Body:
    spec, side, rows = layer.spec, layer.down, layer.tactic.rows
    # A descriptor has one block shape, so a tile with a tail form addresses its rows itself.
    rows_by_tma = side.tile.tma and side.tile.persistent
    if rows_by_tma:
        name, block = layer.name("mid"), [rows, side.tile.depth]
        descriptor = f"TensorDescriptor.from_tensor({name}, {block})"
        mid: str | None = entry.descriptor(name, spec.dtype, block, descriptor)
    else:
        mid = layer.tensor(entry, "mid")
    source = call("Source", data=mid, tma=rows_by_tma, order=None, top_k=spec.top_k)

    result = next(name for name in ("parts", "sums", "out") if layer.holds(name))
    if result != "parts":
        sink = call(
            "ScatterSink",
            data=layer.tensor(entry, result),
            store="scatter_to_tokens",
            order=layer.tensor(entry, "order"),
            weights=layer.output_weights(entry),
            top_k=spec.top_k,
        )
    elif rows_by_tma:
        name, half = layer.name("parts"), [rows, side.tile.columns // 2]
        descriptor = f"create_ragged_descriptor({name}, {half})"
        parts = entry.descriptor(name, spec.dtype, [1, 1, *half], descriptor)
        sink = call("Sink", data=parts, store="store_sorted_tma")
    else:
        sink = call("Sink", data=layer.tensor(entry, "parts"), store="store_sorted")
    return _grouped_gemm(layer, entry, side, source, sink, result)


def _grouped_gemm(
    layer: Layer, entry: Entry, side: Side, source: str, sink: str, result: str
) -> Body:
    tile, rows = side.tile, layer.tactic.rows
    gemm = call(
        "Gemm",
        source=source,
        projection=layer.projection(entry, side),
        lora=tile_expansion(layer, entry, side),
        sink=sink,
        block=side.block,
        precision=layer.precision,
    )
    tiling = call(
        "Tiling",
        tiles=layer.tensor(entry, "tiles"),
        tokens=entry.integer("tokens", "tokens") if layer.is_shared else None,
        rows=rows,
        thin=rows <= MAX_THIN_ROWS if layer.is_shared else layer.regime.schedule is Schedule.THIN,
        tail=tile.tail,
        persistent=bool(tile.persistent),
    )
    jobs = f"{layer.tile_capacity} * {side.column_blocks}"
    grid = f"min({tile.persistent}, {jobs})" if tile.persistent else jobs
    arguments = dict(gemm=gemm, tiling=tiling)
    launch = (grid, layer.name(result), tile.warps, tile.stages)
    return Body("grouped_gemm", arguments, *launch, shares_launch=True)
