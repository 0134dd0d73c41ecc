"""A projection's LoRA branches, as members of the grouped GEMM's operands."""

import torch

from moefuse.codegen.branches import branches_on, lanes_on
from moefuse.codegen.cuda.module import CUDA_TYPES, CudaEntry
from moefuse.codegen.cuda.record import Record
from moefuse.codegen.layer import Layer, Side
from moefuse.codegen.printer import indent
from moefuse.ir.branch import Adapted, Branch
from moefuse.ir.spec import Pairing


def _row_of(branch: Branch, side: Side, mingled: bool) -> tuple[str, bool]:
    """The factor's row for a panel's `row`, or -1; and whether neighbours stay neighbours."""
    if branch.adapted is Adapted.GATE_UP and not mingled:
        if side.pairing is Pairing.HALVES:
            return f"row + odd * {side.columns}", True
        return "2 * row + odd", False
    if branch.adapted is Adapted.GATE_UP or side.pairing is Pairing.NONE:
        return "row", True
    half = int(branch.adapted is Adapted.UP)
    if mingled:
        return f"row % 2 == {half} ? row / 2 : -1", False
    return f"odd == {half} ? row : -1", True


def declare_branches(
    operands: Record, layer: Layer, entry: CudaEntry, side: Side, mingled: bool
) -> None:
    spec, lanes, visits = layer.spec, lanes_on(layer, side), []
    operands.constants(LANES=lanes)
    if not lanes:
        return
    for name, branch, first_lane in branches_on(layer, side):
        layout, record = layer.layouts[f"{name}_b"], Record(name.capitalize())
        row, keeps_neighbours = _row_of(branch, side, mingled)
        record.constants(FIRST_LANE=first_lane, IN_RUNS=keeps_neighbours and layout.suits_tma(2))
        record.pointer("b", entry.pointer(f"{name}_b", layout.dtype), layout.dtype)
        rank = str(branch.rank)
        if branch.ranked:
            record.pointer("ranks", entry.pointer(f"{name}_ranks", torch.int32), torch.int32)
            rank = f"min(__ldg(ranks + adapter), {rank})"
        strides = zip(("ADAPTER", "EXPERT", "ROW", "RANK"), layout.strides, strict=True)
        record.declare(
            f"using Stored = {CUDA_TYPES[layout.dtype]};",
            f"static constexpr int64 {', '.join(f'BY_{dim} = {step}' for dim, step in strides)};",
            f"__device__ int rank(int adapter) const {{ return {rank}; }}",
            f"static __device__ int row_of(int odd, int row) {{ return {row}; }}",
        )
        entry.definitions.append(record.definition)
        operands.field(name, record.name, record.value)
        visits.append(f"visit({name});")
    operands.constants(ADAPTERS=spec.adapters or 1)
    operands.pointer("shrunk", entry.pointer(f"{side.stage}_shrunk", spec.dtype), spec.dtype)
    operands.pointer("row_adapters", entry.pointer("row_adapters", torch.int32), torch.int32)
    signature = "template <class Visit> __device__ void each_branch(Visit visit) const"
    operands.declare(f"{signature} {{\n{indent(*visits)}\n}}")
