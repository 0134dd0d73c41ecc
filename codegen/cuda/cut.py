"""The kernel that finds where top-k and top-p cut each row."""

from collections.abc import Sequence

import sympy
import torch

from moefuse.codegen.cuda.module import CUDA_TYPES, CudaEntry
from moefuse.codegen.cuda.record import Record
from moefuse.codegen.decoding.call import stride_name
from moefuse.codegen.decoding.rows import Rows
from moefuse.codegen.launch import CudaLaunch, Kernel
from moefuse.codegen.printer import enclose, indent
from moefuse.ir.decoding.distribution import Given

THREADS = 512
SCRATCH_BYTES = 86 * 1024
LARGEST_CLUSTER = 8  # that every GPU with clusters has
SHARED_GROUPS = 128  # a block reads so many at once, so a shorter row is never shared


def _cluster(tensors: Sequence[Rows]) -> int:
    gpu = tensors[0].call.gpu
    idle = gpu.processors // sum(rows.expected for rows in tensors)
    if not gpu.has_clusters or tensors[0].groups <= SHARED_GROUPS or not idle:
        return 1
    return min(LARGEST_CLUSTER, 1 << (idle.bit_length() - 1))


def _rules(entry: CudaEntry, rows: Rows, cluster: int) -> Record:
    step, rules = rows.call, rows.distribution
    record, dtype = Record(f"{rows.name.title().replace('_', '')}Rules"), step.dtypes[rows.name]
    record.constants(
        SIZE=rows.size,
        GROUP=rows.group,
        GROUPS=rows.groups,
        PER_REQUEST=rows.per_request,
        BLOCKS=cluster,
        VECTORS=step.is_aligned(rows.name) and rows.size % 4 == 0,
        EXACT_K=rules.exact_k,
        INCLUSIVE_P=rules.inclusive_p,
        HIGH_IDS_FIRST=rules.high_ids_first,
        MIN_TOKENS=rules.min_tokens,
    )
    record.declare(
        f"using Number = {CUDA_TYPES[dtype]};",
        f"using Rounding = {CUDA_TYPES[rules.rounding or torch.float32]};",
    )
    record.pointer("data", entry.pointer(rows.name, dtype), dtype)
    for dim, field in enumerate(("request_stride", "row_stride")):
        record.field(field, "int64", entry.number(stride_name(rows.name, dim), "int64"))

    def setting(field: str, kind: str, default: str) -> str:
        name, index = (
            (rows.floor, "row") if field == "floor" else (rows.setting_name(field), "request")
        )
        if name and rules.settings.get(field) is Given.NUMBER:
            record.field(field, kind, entry.number(name, kind))
            return field
        if name and (field == "floor" or field in rules.settings):
            record.pointer(field, entry.pointer(name, step.dtypes[name]), step.dtypes[name])
            return f"{field}[{index}]" if kind == "int64" else f"widen({field}[{index}])"
        return default

    values = [
        setting("temperature", "float", "1"),
        setting("floor", "float", "minus_infinity()"),
        setting("top_k", "int64", "0"),
        setting("top_p", "float", "1"),
    ]
    body = indent(enclose("return {", values, "};").replace(",\n}", "\n}"))
    record.declare(f"__device__ Settings settings(int row, int request) const {{\n{body}\n}}")
    return record


def cut_kernel(tensors: Sequence[Rows]) -> Kernel:
    entry = CudaEntry("logits_cut", "Where top-k and top-p cut each row.", "cut.cuh")
    cluster, blocks = _cluster(tensors), sympy.Integer(0)
    lines = [f"static_assert(sizeof(Scratch) <= {SCRATCH_BYTES});", "int block = blockIdx.x;"]
    for rows in tensors:
        record, each = _rules(entry, rows, cluster), rows.per_request * cluster
        entry.definitions.append(record.definition)
        buffers = ("maxima", "sums", "masses", "summaries")
        survey = [entry.pointer(f"{rows.name}_{name}", torch.float32) for name in buffers]
        arguments = [record.name + record.value, enclose("{", survey, "}"), "block"]
        run = enclose("cut_row(", arguments, ");").replace(",\n);", "\n);")
        count = f"{entry.number(rows.requests, 'int')} * {each}"
        is_last = rows is tensors[-1]
        lines += [run] if is_last else [f"if (block < {count})", indent(f"return {run}")]
        lines += [] if is_last else [f"block -= {count};"]
        blocks += sympy.Symbol(rows.requests) * each
    dependent_launch = tensors[0].call.gpu.has_dependent_launch
    launch = CudaLaunch((), blocks, THREADS, SCRATCH_BYTES, dependent_launch=dependent_launch)
    return entry.finish("\n".join(lines), launch, cluster=cluster)
