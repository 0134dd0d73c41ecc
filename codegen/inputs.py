"""The kernel that smooths and rounds a projection's inputs, and the operands that it fills."""

import math

from moefuse.codegen.cuda.geometry import may_round_outputs
from moefuse.codegen.launch import Kernel
from moefuse.codegen.layer import Body, Layer, Side
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call, quoted, triton_dtype
from moefuse.ir.codes import Code
from moefuse.ir.formats import SMALLEST_SCALE, WHOLE
from moefuse.ir.plan import Stage
from moefuse.ir.sizes import power_of_two
from moefuse.ir.strategy import Schedule, Target

PATCH_COLUMNS = 1024  # unless a scale spans more
STREAMED_PATCH = 4096  # inputs of one program, where rows are many


def rounds_in_epilogue(layer: Layer) -> bool:
    """Whether the up projection writes the down projection's inputs itself, in place of `mid`."""
    format = layer.spec.down_format
    if not (format and format.changes_inputs) or layer.spec.lora_lanes(down=True):
        return False
    if layer.tactic.target is Target.CUDA:
        return may_round_outputs(layer, format.rounding)
    if layer.regime.schedule is Schedule.SLOT and layer.spec.branches:
        return False  # a later kernel activates
    rounding, tile = format.rounding, layer.tactic.up
    if not rounding or rounding.is_static or tile.columns >= layer.spec.width:
        return True
    return rounding.block != WHOLE and tile.columns % rounding.block == 0


def multiplied(layer: Layer, side: Side) -> str:
    """The tensor whose rows the side's weights multiply."""
    given = "x" if side.stage is Stage.UP else "mid"
    if layer.holds(f"{side.stage}_row_scales"):
        return f"{side.stage}_codes" if layer.holds(f"{side.stage}_codes") else given
    return f"{side.stage}_values" if layer.holds(f"{side.stage}_values") else given


def slots_per_row(layer: Layer) -> int:
    """Of what the up projection multiplies."""
    format = layer.spec.up_format
    return 1 if format and format.inputs_differ_by_expert else layer.spec.top_k


def activation_sink(layer: Layer, entry: Entry) -> tuple[str, str]:
    """Where the up projection puts its outputs, and the name of a tensor that it writes."""
    if not rounds_in_epilogue(layer):
        return call("Sink", data=layer.tensor(entry, "mid"), store="store_sorted"), "mid"
    how, dtype = _preparation(layer, entry, layer.down), triton_dtype(layer.spec.dtype)
    sink = call("PreparedSink", how=how, store="store_prepared", dtype=dtype)
    return sink, multiplied(layer, layer.down)


def _preparation(layer: Layer, entry: Entry, side: Side) -> str:
    format, stage = layer.spec.format_of(side.stage), side.stage
    assert format
    rounding = format.rounding
    return call(
        "Preparation",
        depth=side.depth,
        smoothing=layer.tensor(entry, f"{stage}_smoothing"),
        smoothing_stride=side.depth * (format.smoothings > 1),
        code=rounding and quoted(rounding.code),
        largest=rounding and rounding.code.largest,
        block=rounding and (side.depth if rounding.block == WHOLE else rounding.block),
        static=layer.tensor(entry, f"{stage}_input_scale"),
        static_stride=int(bool(rounding and rounding.static_scales > 1)),
        smallest_scale=SMALLEST_SCALE,
        codes=layer.tensor(entry, f"{stage}_codes"),
        row_scales=layer.tensor(entry, f"{stage}_row_scales"),
        decoded=layer.tensor(entry, f"{stage}_values"),
        has_fp8=Code.FP8.is_native(layer.arch),
    )


def input_kernels(layer: Layer, side: Side) -> list[Kernel]:
    """One that fills the side's buffers of inputs, if it has any and nothing else fills them."""
    spec, is_up, schedule = layer.spec, side.stage is Stage.UP, layer.regime.schedule
    format = spec.format_of(side.stage)
    if not (format and format.changes_inputs) or (not is_up and rounds_in_epilogue(layer)):
        return []
    entry = Entry(f"moe_{side.stage}_inputs", f"What the {side.stage} projection multiplies.")
    by_slot = format.inputs_differ_by_expert or not is_up
    rows, rounding = layer.slots if by_slot else "tokens", format.rounding

    columns = power_of_two(side.depth)
    if not rounding or rounding.is_static or rounding.block != WHOLE:
        columns = min(columns, PATCH_COLUMNS)
    streams, in_triton = schedule is Schedule.WIDE, layer.tactic.target is Target.TRITON
    height = max(1, STREAMED_PATCH // columns) if streams else 1
    warps = min(16, max(1, height * columns // (1024 if streams else 256)))
    arguments = dict(
        rows=entry.integer("rows", rows),
        how=_preparation(layer, entry, side),
        patch=call("Patch", rows=height, columns=columns),
    )
    if is_up and spec.x_is_rounded:
        function = "adopt_inputs"
        given: dict[str, object] = {name: layer.tensor(entry, name) for name in ("x", "x_scale")}
    else:
        function = "prepare_inputs"
        given = dict(
            source=layer.tensor(entry, "x" if is_up else "mid"),
            copies=spec.top_k // slots_per_row(layer) if is_up else 1,
            routing=layer.routing(entry),
            order=None if is_up else layer.tensor(entry, "order"),
            # While the sort runs. CUDA's is eager, and so takes that right away.
            reads_ahead=is_up and schedule is not Schedule.SLOT and in_triton,
        )
    grid = f"(({rows} - 1) // {height} + 1) * {math.ceil(side.depth / columns)}"
    result = next(filter(layer.holds, (f"{side.stage}_{n}" for n in ("values", "row_scales"))))
    return [layer.finish(entry, Body(function, given | arguments, grid, result, warps))]
