"""The router of the slot kernel: lifted steps on a warp's rows, or the loads of ids and weights."""

import math

import torch

from moefuse.codegen.cuda.module import CUDA_TYPES, CudaEntry
from moefuse.codegen.cuda.printer import TEMPLATES, print_operand
from moefuse.codegen.cuda.product import Matrices, product_shape
from moefuse.codegen.cuda.record import Record
from moefuse.codegen.layer import Layer
from moefuse.codegen.printer import indent
from moefuse.ir.formula import Operand, Step
from moefuse.ir.layout import ALIGNMENT
from moefuse.ir.router import ROW_OPERATORS, Router
from moefuse.ir.tactic import Tile
from moefuse.ir.wiring import Wiring

# A router's last bit can decide between two experts, so it rounds as torch's own kernels do. The
# compiler fuses no product with a sum that is spelled in this way.
EXACT_TEMPLATES = TEMPLATES | {
    "add": "__fadd_rn({}, {})",
    "sub": "__fsub_rn({}, {})",
    "div": "__fdiv_rn({}, {})",
    "exp": "expf({})",
    "sigmoid": "exact_sigmoid({})",
}


def _print_step(step: Step, router: Router) -> str:
    def row(value: Operand) -> str:
        return value if isinstance(value, str) else f"Row<1>{{{print_operand(value)}}}"

    def number(value: Operand) -> str:
        return f"{value}[part]" if isinstance(value, str) else print_operand(value)

    if step.operator in ROW_OPERATORS:
        sizes = f"<{', '.join(map(str, step.sizes))}>" if step.sizes else ""
        value = f"row_{step.operator}{sizes}({', '.join(map(row, step.operands))})"
    else:
        expression = EXACT_TEMPLATES[step.operator].format(*map(number, step.operands))
        value = f"Row<{router.widths[step.name]}>::of([&](int part) {{ return {expression}; }})"
    return f"const auto {step.name} = {value};"


def _projection(layer: Layer, wiring: Wiring, entry: CudaEntry) -> Record:
    router, names, record = wiring.router, wiring.names, Record("RouterProjection")
    x, weight = (layer.layouts[names[name]] for name in ("x", "weight"))
    weight = weight._replace(strides=(0, *weight.strides))
    tile, vector = layer.tactic.up, ALIGNMENT // weight.dtype.itemsize
    columns = math.ceil(router.experts / max(1, tile.persistent // layer.tactic.rows))
    if weight.transposed:
        columns = math.ceil(columns / vector) * vector
    tile = Tile(min(columns, 32 * tile.warps), 32 * vector, tile.warps, tile.stages)
    matrices = Matrices([weight], 1, router.experts, router.hidden, x.dtype)
    record.declare(product_shape("Shape", matrices, tile))
    record.pointer("x", entry.pointer(names["x"], x.dtype), x.dtype)
    record.stack("weight", entry.pointer(names["weight"], weight.dtype), weight)
    record.pointer("logits", entry.pointer("logits", torch.float32), torch.float32)
    return record


def print_router(layer: Layer, wiring: Wiring | None, entry: CudaEntry) -> Record:
    record, lines, top_k = Record("Router"), [], layer.spec.top_k

    def row_of(tensor: str, width: int, per_token: bool = True) -> str:
        dtype = layer.layouts[tensor].dtype
        record.pointer(tensor, entry.pointer(tensor, dtype), dtype)
        return f"{tensor} + token * {width}" if per_token else tensor

    if wiring and wiring.router.experts:
        projection, experts = _projection(layer, wiring, entry), wiring.router.experts
        entry.definitions.append(projection.definition)
        record.declare(f"using Projection = {projection.name};")
        record.field("projection", "Projection", projection.value)
        loaded = f"load_row<{experts}>(projection.logits + token * {experts})"
        lines.append(f"const auto logits = {loaded};")
    else:
        record.declare("using Projection = Absent;")

    made, prefetches = {}, []
    if wiring:
        router, names = wiring.router, wiring.names
        for index, each in enumerate(router.inputs):
            row = row_of(names[f"input{index}"], each.width, each.per_token)
            lines.append(f"const auto input{index} = load_row<{each.width}>({row});")
            prefetches += [] if each.per_token else [f"prefetch_row<{each.width}>({row});"]
        lines += [_print_step(step, router) for step in router.steps]
        made = {names[f"output{n}"]: output.value for n, output in enumerate(router.outputs)}
        for name in wiring.result_names:
            lines.append(f"store_row({row_of(name, router.widths[made[name]])}, {made[name]});")

    def chosen(name: str) -> str:
        if name not in layer.layouts:
            return f"Row<{top_k}>::of([](int) {{ return 1.0f; }})"
        return made.get(name) or f"load_row<{top_k}>({row_of(name, top_k)})"

    lines.append(f"choose({chosen('ids')}, {chosen('weights')});")
    weights = layer.layouts["weights"].dtype if "weights" in made else torch.float32
    record.declare(f"using Weight = {CUDA_TYPES[weights]};")
    record.declare(f"__device__ void prefetch() const {{ {' '.join(prefetches)} }}")
    signature = "template <class Choose> __device__ void route(int64 token, Choose choose) const"
    record.declare(f"{signature} {{\n{indent(*lines)}\n}}")
    return record
