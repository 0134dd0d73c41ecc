"""A projection of the thin and wide schedules, as a call of Hopper's grouped GEMM."""

from typing import NamedTuple

import sympy
import torch

from moefuse.codegen.cuda.branches import declare_branches
from moefuse.codegen.cuda.module import CUDA_TYPES, CudaEntry
from moefuse.codegen.cuda.printer import print_activation
from moefuse.codegen.cuda.record import Record
from moefuse.codegen.cuda.wgmma import print_product
from moefuse.codegen.launch import CudaLaunch, Kernel, TensorMap
from moefuse.codegen.layer import Layer, Side
from moefuse.codegen.printer import indent
from moefuse.ir.device import REFERENCE_DEVICES
from moefuse.ir.plan import Stage
from moefuse.ir.spec import MAX_SLOTS, Pairing, Weighing
from moefuse.ir.tactic import MIN_TILE_ROWS, Tile

LINE = 64  # numbers in the 128 bytes that shared memory swizzles
GROUP_ROWS = 128  # weight rows that four warps multiply
CONTROL_BYTES = 512
SHARED_BYTES = REFERENCE_DEVICES["sm_90"].shared_bytes


def spare_bytes(tile: Tile) -> int:
    """The shared memory that the stages leave for outputs."""
    ring = 2 * tile.stages * tile.depth * (tile.columns + tile.rows)
    return SHARED_BYTES - CONTROL_BYTES - ring


def _staging(tile: Tile, by_tma: bool) -> tuple[int, int]:
    """The rows in one piece of the outputs, and the bytes of all the pieces."""
    if not by_tma:
        return MIN_TILE_ROWS, 512 * tile.warps
    room = spare_bytes(tile) // (2 * tile.columns)
    rows = tile.rows if room >= tile.rows else 32 if room >= 64 else MIN_TILE_ROWS
    return rows, 2 * tile.columns * rows * min(room // rows, max(2, tile.rows // rows))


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


def _weight_map(layer: Layer, panel: Panel, rows: int, depth: int) -> TensorMap:
    layout = layer.layouts[panel.stack]
    by_expert, by_row, by_depth = layout.strides
    if layout.transposed:
        shape, stride = (rows, depth, layer.spec.experts), by_depth
    else:
        shape, stride = (depth, rows, layer.spec.experts), panel.step * by_row
    return TensorMap(panel.stack, shape, (stride, by_expert), (LINE, LINE, 1), panel.first * by_row)


def _ragged_map(tensor: str, columns: int, rows: int) -> TensorMap:
    """See `TmaSink`."""
    shape = (columns, rows, MAX_SLOTS + rows)
    return TensorMap(tensor, shape, (columns, columns), (LINE, rows, 1), -rows * columns)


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

    def method(signature: str, *lines: str) -> str:
        return f"__device__ float {signature} const {{\n{indent(*lines)}\n}}"

    weighs = activates and spec.weighted and spec.weighing is not Weighing.OUTPUT
    weight = f"widen({field('weights')}[{field('order')}[row]])" if weighs else "1"
    scalars = field("scalars") if activates and spec.activation.scalars else "nullptr"
    activated = f"activation(gate, up, {scalars})" if activates else "up"
    even, odd = map(bias, panels)
    biases = [f"if (odd) return {odd};"] * (odd != even) + [f"return {even};"]
    record.declare(
        method("bias(bool odd, int64 expert, int64 row)", *biases),
        method("weight(int row)", f"return {weight};"),
        *([print_activation(spec.activation)] if activates else []),
        method("activate(float gate, float up)", f"return {activated};"),
    )
    record.constants(
        BIASED=(even, odd) != ("0", "0"),
        WEIGHS_INPUT=weighs and spec.weighing is Weighing.INPUT,
        WEIGHS_ACTIVATION=weighs and spec.weighing is Weighing.ACTIVATION,
    )
    return record


def gemm_kernel(layer: Layer, side: Side, summary: str) -> Kernel:
    spec, tile, is_up = layer.spec, side.tile, side.stage is Stage.UP
    entry = CudaEntry(f"moe_{layer.regime.schedule}_{side.stage}", summary, "gemm.cuh")
    transposed = layer.layouts[side.stacks[0]].transposed
    mingled = transposed and side.pairing is Pairing.INTERLEAVED  # no map can part those
    panels = _panels(side, mingled)
    piece_rows, staging_bytes = _staging(tile, by_tma=not is_up)
    shared_bytes = SHARED_BYTES - spare_bytes(tile) + staging_bytes

    def mapped(name: str, description: TensorMap) -> str:
        return f"&{entry.tensor_map(name, description)}"

    maps = [_weight_map(layer, each, side.columns * (1 + mingled), side.depth) for each in panels]
    loader = [
        *(mapped(f"weights{maps.index(each)}", each) for each in maps),
        entry.pointer("x" if is_up else "mid", spec.dtype),
        entry.pointer("order", torch.int32) if is_up else "nullptr",
        f"(JobTable*){entry.pointer('tiles' if is_up else 'down_tiles', torch.int32)}",
    ]
    if is_up:
        sink = f"WarpSink<Projection>{{{entry.pointer('mid', spec.dtype)}}}"
    else:
        parts = mapped("parts", _ragged_map("parts", side.columns, piece_rows))
        sink = f"TmaSink<Projection>{{{parts}}}"

    projection = _projection(layer, entry, side, panels)
    declare_branches(projection, layer, entry, side, mingled)
    heights = range(MIN_TILE_ROWS, tile.rows + 1, MIN_TILE_ROWS)
    projection.declare(
        f"using Number = {CUDA_TYPES[spec.dtype]};",
        *(print_product(height, spec.dtype) for height in heights),
    )
    projection.constants(
        COLUMNS=side.columns,
        DEPTH=side.depth,
        TOP_K=spec.top_k,
        GATHERS=is_up,
        GATED=side.pairing is not Pairing.NONE,
        TRANSPOSED=transposed,
        MINGLED=mingled,
        GROUPS=tile.columns // GROUP_ROWS,
        ROWS=tile.rows,
        SLICES=tile.depth // LINE,
        STAGES=tile.stages,
        READ_ONCE=tile.read_once,
        PIECE_ROWS=piece_rows,
        STAGING_BYTES=staging_bytes,
        SHARED_BYTES=shared_bytes,
    )
    entry.definitions.append(projection.definition)
    body = [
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
