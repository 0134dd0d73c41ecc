"""The two projections of the thin and wide schedules, as calls of the grouped GEMM."""

from moefuse.codegen.branches import tile_expansion
from moefuse.codegen.inputs import activation_sink, multiplied, slots_per_row
from moefuse.codegen.layer import Body, Layer, Side
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call, triton_dtype
from moefuse.ir.codes import Code
from moefuse.ir.formats import FP4_INPUT_BLOCK, WHOLE, blocks_in
from moefuse.ir.strategy import Schedule
from moefuse.ir.tactic import MAX_THIN_ROWS


def tiled_up(layer: Layer, entry: Entry) -> Body:
    source = call(
        "Source",
        data=layer.tensor(entry, multiplied(layer, layer.up)),
        tma=False,
        order=layer.tensor(entry, "order"),
        top_k=slots_per_row(layer),
    )
    return _grouped_gemm(layer, entry, layer.up, source, *activation_sink(layer, entry))


def tiled_down(layer: Layer, entry: Entry) -> Body:
    spec, side, rows = layer.spec, layer.down, layer.tactic.rows
    # A descriptor has one block shape, so a tile with a tail form addresses its rows itself.
    rows_by_tma = side.tile.tma and side.tile.persistent
    if rows_by_tma:
        name, block = layer.name("mid"), [rows, side.tile.depth]
        descriptor = f"TensorDescriptor.from_tensor({name}, {block})"
        mid: str | None = entry.descriptor(name, spec.dtype, block, descriptor)
    else:
        mid = layer.tensor(entry, multiplied(layer, side))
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


def _is_thin(layer: Layer) -> bool:
    if layer.is_shared:
        return layer.tactic.rows <= MAX_THIN_ROWS
    return layer.regime.schedule is Schedule.THIN


def _suits_scaled_dot(layer: Layer, side: Side) -> bool:
    """Blackwell's takes scales in FP8, and a left operand of at least 128 rows."""
    left = side.weight_rows if _is_thin(layer) else layer.tactic.rows
    scales = {layer.layouts[f"{stack}_scale"].dtype for stack in side.stacks}
    return scales == {Code.FP8.dtype} and left >= 128 and side.depth > FP4_INPUT_BLOCK


def _product(layer: Layer, entry: Entry, side: Side) -> str:
    format, of_values = layer.spec.format_of(side.stage), {"per_byte": 1, "sums": "tl.float32"}
    if format is None:
        return call("Product", add="add_products", finish=None, **of_values)
    if not (format.rounding and layer.holds(row_scales := f"{side.stage}_row_scales")):
        return call("Product", add="add_products", finish="scale_rows", **of_values)
    code, rounding = format.code, format.rounding
    blocks, is_fp4 = blocks_in(side.depth, rounding.block), code is Code.FP4
    has_one_scale = blocks * blocks_in(side.depth, format.block_depth) == 1
    return call(
        "CodeProduct",
        add="add_fp4_products" if is_fp4 else "add_byte_products",
        finish="scale_codes",
        per_byte=code.per_byte,
        sums="tl.int32" if code is Code.INT8 and has_one_scale else "tl.float32",
        row_scales=layer.tensor(entry, row_scales),
        block=side.depth if rounding.block == WHOLE else rounding.block,
        blocks=blocks,
        unit=layer.tensor(entry, f"{side.stage}_input_scale") if is_fp4 else None,
        unit_stride=int(rounding.static_scales > 1),
        is_native=code.is_native(layer.arch) and (not is_fp4 or _suits_scaled_dot(layer, side)),
        dtype=triton_dtype(layer.spec.dtype),
    )


def _grouped_gemm(
    layer: Layer, entry: Entry, side: Side, source: str, sink: str, result: str
) -> Body:
    tile, rows = side.tile, layer.tactic.rows
    gemm = call(
        "Gemm",
        source=source,
        product=_product(layer, entry, side),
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
        thin=_is_thin(layer),
        tail=tile.tail,
        persistent=bool(tile.persistent),
    )
    jobs = f"{layer.tile_capacity} * {side.column_blocks}"
    grid = f"min({tile.persistent}, {jobs})" if tile.persistent else jobs
    arguments = dict(gemm=gemm, tiling=tiling)
    launch = (grid, layer.name(result), tile.warps, tile.stages)
    return Body("grouped_gemm", arguments, *launch, shares_launch=True)
