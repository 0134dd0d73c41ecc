"""The slot schedule as one cooperative launch, with the layer's router if it has one."""

from dataclasses import replace

import sympy
import torch

from moefuse.codegen.cuda.formats import print_format
from moefuse.codegen.cuda.module import CUDA_TYPES, CudaEntry
from moefuse.codegen.cuda.printer import print_activation, print_function
from moefuse.codegen.cuda.product import Matrices, product_shape
from moefuse.codegen.cuda.record import Record
from moefuse.codegen.cuda.router import print_router
from moefuse.codegen.launch import CudaLaunch, Kernel
from moefuse.codegen.layer import Layer, Side
from moefuse.ir.formula import Formula
from moefuse.ir.layout import ALIGNMENT, Layout
from moefuse.ir.spec import Pairing
from moefuse.ir.tactic import Tile
from moefuse.ir.wiring import Wiring

PLAIN_SUM = Formula((), "routed", inputs=("routed",))


def _experts(layer: Layer, batch: int, entry: CudaEntry) -> Record:
    spec, record = layer.spec, Record("Shared" if layer.is_shared else "Routed")
    separate, interleaved = spec.pairing is Pairing.SEPARATE, spec.pairing is Pairing.INTERLEAVED
    record.constants(count=spec.experts, top_k=spec.top_k, interleaved=interleaved)
    record.declare(
        f"static constexpr IdRule ids_below = IdRule::{spec.ids_below};",
        f"static constexpr IdRule ids_above = IdRule::{spec.ids_above};",
        f"static constexpr Weighing weighing = Weighing::{spec.weighing};",
    )
    pair = 2 if interleaved else 1
    formats = {name: print_format(layer, entry, name) for name in spec.stacks}
    for name in ("gate", "up", "down"):
        format = formats.get(name, formats["up"])
        record.field(f"{name}_format", format.name, format.value)
    record.constants(first_up_row=spec.width if spec.pairing is Pairing.HALVES else 0)

    def matrices(side: Side, count: int, pair: int) -> Matrices:
        stacks = [layer.layouts[layer.name(name)] for name in side.stacks]
        format = spec.format_of(side.stage)
        coding = (formats[side.stage].name, format.code.per_byte if format else 1)
        return Matrices(stacks, count, side.columns * pair, side.depth, spec.dtype, pair, *coding)

    up = matrices(layer.up, spec.pairing.projections // pair, pair)
    down = matrices(layer.down, batch * spec.top_k, 1)
    record.declare(
        product_shape("Up", up, layer.tactic.up),
        product_shape("Down", down, layer.tactic.down),
        print_activation(spec.activation),
    )

    def stack(member: str, tensor: str, first_row: int = 0) -> None:
        if layout := layer.layouts.get(name := layer.name(tensor)):
            record.stack(member, entry.pointer(name, layout.dtype), layout, first_row)
        else:
            record.field(member, "Stack<float>", "{}")

    for suffix in ("", "_bias"):
        stack(f"gate{suffix}", f"{'gate' if separate else 'up'}{suffix}")
        stack(f"up{suffix}", f"up{suffix}", spec.width if spec.pairing is Pairing.HALVES else 0)
        stack(f"down{suffix}", f"down{suffix}")
    for name in ("x", "mid"):
        record.pointer(name, entry.pointer(layer.name(name), spec.dtype), spec.dtype)
    scalars = spec.activation.scalars and entry.pointer(layer.name("scalars"), torch.float32)
    record.pointer("scalars", scalars or "nullptr", torch.float32)
    return record


def _epilogue(layer: Layer, entry: CudaEntry) -> Record:
    spec, record = layer.spec, Record("Epilogue")
    record.declare(f"using Out = {CUDA_TYPES[spec.out_dtype]};")
    record.pointer("out", entry.pointer("out", spec.out_dtype), spec.out_dtype)
    if layer.holds("token_gate"):
        gate = Layout(layer.layouts["token_gate"].dtype, (0, 0, 1))
        tile = Tile(1, 32 * ALIGNMENT // gate.dtype.itemsize, layer.tactic.down.warps, 2)
        matrices = Matrices([gate], layer.tactic.rows, 1, spec.hidden, spec.dtype)
        record.declare(product_shape("GateShape", matrices, tile))
        record.stack("gate", entry.pointer("token_gate", gate.dtype), gate)
        record.pointer("x", entry.pointer("x", spec.dtype), spec.dtype)
    else:
        record.declare("using GateShape = Absent;")

    loads = {}
    for index, addend in enumerate(spec.addends):
        name, width = f"input{index}", spec.out_features if addend.per_column else 1
        dtype = layer.layouts[name].dtype
        record.pointer(name, entry.pointer(name, dtype), dtype)
        terms = [f"token * {width}"] * addend.per_token + ["column"] * addend.per_column
        loads[name] = f"widen({name}[{' + '.join(terms) or 0}])"
    record.declare(
        f"struct Addends {{{''.join(f' float {name};' for name in loads)} }};",
        "__device__ Addends load_addends(int64 token, int column) const {\n"
        f"    return {{{', '.join(loads.values())}}};\n}}",
        print_function(
            "formula(float routed, float shared, float token_gate, Addends addends)",
            spec.epilogue or PLAIN_SUM,
            *(f"const float {name} = addends.{name};" for name in loads),
        ),
    )
    return record


def slot_kernel(layer: Layer, wiring: Wiring | None, tokens: int | None) -> Kernel:
    """For exactly that many tokens, or with None for any number above `layer.tactic.rows`.

    A shared expert is always folded into it.
    """
    if tokens:
        layer = replace(layer, tactic=replace(layer.tactic, rows=tokens))
    summary = f"{'The router and the' if wiring else 'The'} experts, in one cooperative launch."
    entry, tactic = CudaEntry("moe_slot", summary, "slot.cuh"), layer.tactic
    count = entry.tokens()
    parts = {
        "router_part": print_router(layer, wiring, entry),
        "routed_part": _experts(layer, tactic.rows, entry),
        "shared_part": _experts(layer.shared, tactic.rows, entry)
        if layer.spec.shared
        else Record("Absent"),
        "epilogue_part": _epilogue(layer, entry),
    }
    entry.definitions += [part.definition for part in parts.values() if part.members]
    body = [f"const {part.name} {name}{part.value};" for name, part in parts.items()]
    batch = f"Batch<{tactic.rows}, {tactic.up.persistent}>"
    body.append(f"slot_layer<{batch}, {str(bool(tokens)).lower()}>({count}, {', '.join(parts)});")
    launch = CudaLaunch(
        parameters=(),
        blocks=sympy.Integer(tactic.up.persistent),
        threads=32 * tactic.up.warps,
        cooperative=True,
        dependent_launch=tactic.dependent_launch,
    )
    # With room for two blocks, the next layer's can start while this one's still run.
    return entry.finish("\n".join(body), launch, 2 if tactic.dependent_launch else 1)
