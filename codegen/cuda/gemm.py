"""A projection of the thin and wide schedules, as a call of Hopper's grouped GEMM."""

from typing import NamedTuple

import sympy
import torch

from moefuse.codegen.branches import lanes_on
from moefuse.codegen.cuda.branches import declare_branches
from moefuse.codegen.cuda.formats import print_format
from moefuse.codegen.cuda.geometry import GROUP_ROWS, LINE_BYTES, SHARED_BYTES, Geometry
from moefuse.codegen.cuda.module import CUDA_TYPES, CudaEntry
from moefuse.codegen.cuda.printer import print_activation
from moefuse.codegen.cuda.record import Record
from moefuse.codegen.cuda.wgmma import print_code_product, print_held_product, print_product
from moefuse.codegen.inputs import multiplied, rounds_in_epilogue, slots_per_row
from moefuse.codegen.launch import CudaLaunch, Kernel, TensorMap
from moefuse.codegen.layer import Layer, Side
from moefuse.codegen.printer import enclose, indent
from moefuse.ir.formats import blocks_in
from moefuse.ir.plan import Stage
from moefuse.ir.spec import MAX_SLOTS, Pairing, Weighing
from moefuse.ir.tactic import MIN_TILE_ROWS

LINE = 64  # numbers of 16 bits in a line, and weight rows in a panel


class Panel(NamedTuple):
    """The rows of a stack that feed the even or the odd panels."""

    stack: str
    first: int = 0
    step: int = 1


def _panels(side: Side, mingled: bool) -> tuple[Panel, Panel]:
    if side.pairing is Pairing.HALVES:
        return Panel("up"), Panel("up", side.columns)
    if side.pairing is Pairing.INTERLEAVED and not mingled:
        return Panel("up", 0, 2), Panel("up", 1, 2)
    return Panel(side.stacks[0]), Panel(side.stacks[-1])


def _weight_map(layer: Layer, panel: Panel, rows: int, row_bytes: int, box_bytes: int) -> TensorMap:
    layout = layer.layouts[panel.stack]
    by_expert, by_row, by_depth = (each * layout.dtype.itemsize // 2 for each in layout.strides)
    if layout.transposed:
        shape, stride = (rows, row_bytes // 2, layer.spec.experts), by_depth
    else:
        shape, stride = (row_bytes // 2, rows, layer.spec.experts), panel.step * by_row
    box, offset = (box_bytes // 2, LINE, 1), panel.first * by_row
    return TensorMap(panel.stack, shape, (stride, by_expert), box, offset, swizzle_bytes=box_bytes)


def _ragged_map(tensor: str, columns: int, rows: int) -> TensorMap:
    """See `TmaSink`."""
    shape = (columns, rows, MAX_SLOTS + rows)
    return TensorMap(tensor, shape, (columns, columns), (LINE, rows, 1), -rows * columns)


def _method(signature: str, *lines: str) -> str:
    return f"__device__ {signature} const {{\n{indent(*lines)}\n}}"


def _projection(layer: Layer, entry: CudaEntry, side: Side, panels: tuple[Panel, Panel]) -> Record:
    """The tensors that the outputs depend on besides the sums, and the members that read them."""
    spec, activates, record = layer.spec, side.stage is Stage.UP, Record("Projection")

    def field(name: str) -> str:
        if name not in record.values:
            dtype = torch.int32 if name == "order" else layer.layouts[name].dtype
            record.pointer(name, entry.pointer(name, dtype), dtype)
        return name

    def bias(panel: Panel) -> str:
        if (layout := layer.layouts.get(name := f"{panel.stack}_bias")) is None:
            return "0"
        by_expert, by_row = layout.strides
        cell = f"expert * {by_expert} + ({panel.first} + {panel.step} * row) * {by_row}"
        return f"widen({field(name)}[{cell}])"

    weighs = activates and spec.weighted and spec.weighing is not Weighing.OUTPUT
    weight = f"widen({field('weights')}[{field('order')}[row]])" if weighs else "1"
    scalars = field("scalars") if activates and spec.activation.scalars else "nullptr"
    activated = f"activation(gate, up, {scalars})" if activates else "up"
    even, odd = map(bias, panels)
    biases = [f"if (odd) return {odd};"] * (odd != even) + [f"return {even};"]
    record.declare(
        _method("float bias(bool odd, int64 expert, int64 row)", *biases),
        _method("float weight(int row)", f"return {weight};"),
        *([print_activation(spec.activation)] if activates else []),
        _method("float activate(float gate, float up)", f"return {activated};"),
    )
    record.constants(
        BIASED=(even, odd) != ("0", "0"),
        WEIGHS_INPUT=weighs and spec.weighing is Weighing.INPUT,
        WEIGHS_ACTIVATION=weighs and spec.weighing is Weighing.ACTIVATION,
    )
    return record


def _declare_format(
    record: Record, layer: Layer, entry: CudaEntry, side: Side, panels: tuple[Panel, Panel]
) -> None:
    """How the weights reach the tensor cores, and which scales go with them."""
    spec, tile, geometry = layer.spec, side.tile, _geometry(layer, side)
    format, as_codes = geometry.format, geometry.multiplies_codes
    even, odd = (print_format(layer, entry, each.stack, as_codes) for each in panels)
    record.declare(
        f"using Number = {CUDA_TYPES[spec.dtype]};",
        f"using Input = {'unsigned char' if as_codes else 'Number'};",
        f"using Format = {even.name};",
    )
    for height in range(MIN_TILE_ROWS, tile.rows + 1, MIN_TILE_ROWS):
        if format is None or lanes_on(layer, side):
            record.declare(print_product(height, spec.dtype))
        if format and as_codes:
            record.declare(print_code_product(height, format.code))
        elif format:
            record.declare(print_held_product(height, spec.dtype))
    record.constants(
        DECODES=geometry.decodes,
        MULTIPLIES_CODES=as_codes,
        STAGE_GROUPS=geometry.groups(tile),
        SCALES_SUMS=geometry.scales_sums,
    )
    if format is None:
        return
    record.field("even", "Format", even.value)
    record.field("odd", "Format", odd.value)
    rows = [f"{each.first} + {each.step} * row" for each in panels]
    record.declare(
        _method("Format format(bool is_odd)", "return is_odd ? Format(odd) : Format(even);"),
        _method("int stack_row(bool odd, int row)", f"return odd ? {rows[1]} : {rows[0]};"),
    )
    if as_codes and format.rounding:
        scales = entry.pointer(f"{side.stage}_row_scales", torch.float32)
        record.pointer("row_scales", scales, torch.float32)
        # A thread's two rows of a panel are eight apart, within sixteen.
        starts_agree = format.halves or all(each.first % 32 == 0 for each in panels)
        record.constants(
            INPUT_BLOCKS=blocks_in(side.depth, format.rounding.block),
            ROWS_SHARE_SCALES=format.block_rows % 32 == 0 and starts_agree,
        )


def _geometry(layer: Layer, side: Side) -> Geometry:
    return Geometry.of(layer.spec, side.stage, layer.regime)


def _inputs(layer: Layer, entry: CudaEntry, side: Side) -> str:
    as_codes = _geometry(layer, side).multiplies_codes
    return entry.pointer(multiplied(layer, side), torch.uint8 if as_codes else layer.spec.dtype)


def _cells(layer: Layer, entry: CudaEntry) -> str:
    """Where the up projection's outputs go."""
    if not rounds_in_epilogue(layer):
        return f"PlainCells<Projection>{{{entry.pointer('mid', layer.spec.dtype)}}}"
    format, cell, scales = print_format(layer, entry, "down"), "Projection::Number", "nullptr"
    if _geometry(layer, layer.down).multiplies_codes:
        cell, scales = "unsigned char", entry.pointer("down_row_scales", torch.float32)
    fields = [format.value, _inputs(layer, entry, layer.down), scales]
    return enclose(f"RoundedCells<Projection, {format.name}, {cell}>{{", fields, "}")


def gemm_kernel(layer: Layer, side: Side, summary: str) -> Kernel:
    tile, is_up = side.tile, side.stage is Stage.UP
    entry = CudaEntry(f"moe_{layer.regime.schedule}_{side.stage}", summary, "gemm.cuh")
    transposed, geometry = layer.layouts[side.stacks[0]].transposed, _geometry(layer, side)
    mingled = transposed and side.pairing is Pairing.INTERLEAVED  # no map can part those
    panels = _panels(side, mingled)
    piece_rows, staging_bytes = geometry.staging(tile)
    shared_bytes = SHARED_BYTES - geometry.spare_bytes(tile) + staging_bytes
    box_bytes = min(LINE_BYTES, geometry.weight_bytes(tile.depth))

    def mapped(name: str, description: TensorMap) -> str:
        return f"&{entry.tensor_map(name, description)}"

    sizes = (side.columns * (1 + mingled), geometry.weight_bytes(side.depth), box_bytes)
    maps = [_weight_map(layer, each, *sizes) for each in panels]
    loader = [
        *(mapped(f"weights{maps.index(each)}", each) for each in maps),
        _inputs(layer, entry, side),
        entry.pointer("order", torch.int32) if is_up else "nullptr",
        f"(JobTable*){entry.pointer('tiles' if is_up else 'down_tiles', torch.int32)}",
    ]
    if is_up:
        statements = [f"const auto cells = {_cells(layer, entry)};"]
        sink = "warp_sink<Projection>(cells)"
    else:
        parts = mapped("parts", _ragged_map("parts", side.columns, piece_rows))
        statements, sink = [], f"TmaSink<Projection>{{{parts}}}"

    projection = _projection(layer, entry, side, panels)
    declare_branches(projection, layer, entry, side, mingled)
    _declare_format(projection, layer, entry, side, panels)
    projection.constants(
        COLUMNS=side.columns,
        DEPTH=side.depth,
        SLOTS_PER_ROW=slots_per_row(layer) if is_up else 1,
        GATHERS=is_up,
        GATED=side.pairing is not Pairing.NONE,
        TRANSPOSED=transposed,
        MINGLED=mingled,
        GROUPS=tile.columns // GROUP_ROWS,
        ROWS=tile.rows,
        SLICES=tile.depth // geometry.slice_depth,
        BOX_BYTES=box_bytes,
        BOXES=geometry.weight_bytes(tile.depth) // box_bytes,
        STAGES=tile.stages,
        READ_ONCE=tile.read_once,
        PIECE_ROWS=piece_rows,
        STAGING_BYTES=staging_bytes,
        SHARED_BYTES=shared_bytes,
    )
    entry.definitions.append(projection.definition)
    body = [
        *statements,
        f"const Projection operands{projection.value};",
        f"const Loader<Projection> loader = {{{', '.join(loader)}}};",
        f"grouped_gemm(operands, loader, {sink});",
    ]
    launch = CudaLaunch(
        parameters=(),
        blocks=sympy.S(tile.persistent),
        threads=32 * (4 + tile.warps),
        shared_bytes=shared_bytes,
        dependent_launch=layer.tactic.dependent_launch,
    )
    return entry.finish("\n".join(body), launch)
