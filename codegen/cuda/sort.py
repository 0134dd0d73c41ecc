"""The sort ahead of Hopper's grouped GEMMs."""

import sympy
import torch

from moefuse.codegen.cuda.module import CUDA_TYPES, CudaEntry, constants
from moefuse.codegen.launch import CudaLaunch, Kernel
from moefuse.codegen.layer import Layer
from moefuse.ir.sizes import T
from moefuse.ir.spec import IdRule
from moefuse.ir.tactic import SORT_PROGRAMS

SORT_THREADS = 1024
SORT_SLOTS = 512  # the least that earn a block of their own


def sort_kernels(layer: Layer) -> list[Kernel]:
    spec, precount = layer.spec, layer.tactic.precount
    below = {IdRule.DROP: "-1", IdRule.CLAMP: "0", IdRule.WRAP: "max(id + EXPERTS, -1ll)"}
    above = "EXPERTS - 1" if spec.ids_above is IdRule.CLAMP else "-1"
    expert = f"id < 0 ? {below[spec.ids_below]} : id < EXPERTS ? id : {above}"
    sizes = constants(
        "Sizes",
        f"using Id = {CUDA_TYPES[layer.layouts['ids'].dtype]};",
        f"static __device__ int expert_of(int64 id) {{ return {expert}; }}",
        EXPERTS=spec.experts,
        THREADS=SORT_THREADS,
        PRECOUNTED=precount,
        UP_ROWS=layer.tactic.up.rows,
        DOWN_ROWS=layer.tactic.down.rows,
    )
    blocks = sympy.Min(SORT_PROGRAMS // 2, sympy.ceiling(T * spec.top_k / SORT_SLOTS))
    launch = CudaLaunch(
        (),
        blocks,
        SORT_THREADS,
        5 * 4 * spec.experts,
        dependent_launch=layer.tactic.dependent_launch,
    )

    def kernel(step: str, summary: str, *results: str) -> Kernel:
        entry = CudaEntry(f"moe_{step}", summary, "sort.cuh", definitions=[sizes])
        ids, slots = (
            entry.pointer("ids", layer.layouts["ids"].dtype),
            f"{entry.tokens()} * {spec.top_k}",
        )
        counts = entry.pointer("counts", torch.int32) if precount else "nullptr"
        written = ", ".join(entry.pointer(name, torch.int32) for name in results)
        return entry.finish(
            f"SlotSort<Sizes>{{{ids}, {slots}, {counts}}}.{step}({written});", launch
        )

    count = kernel("count", "How many slots each part of the batch sends to each expert.")
    summary = "The slots sorted by expert, and the jobs of each GEMM."
    sort = kernel("sort", summary, "order", "places", "tiles", "down_tiles")
    return [count, sort] if precount else [sort]
