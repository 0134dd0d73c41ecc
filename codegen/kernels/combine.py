"""The separate finalize step."""

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs, below, narrow
from moefuse.codegen.kernels.routing import weigh


@triton.jit
def combine(
    parts: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    top_k: tl.constexpr,
    columns: tl.constexpr,
    block: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """out[token] = the weighted sum of its slots' rows of `parts`, in slot order."""
    await_inputs(dependent_launch)
    blocks: tl.constexpr = (columns + block - 1) // block
    token = (tl.program_id(0) // blocks).to(tl.int64)
    n = tl.program_id(0) % blocks * block + tl.arange(0, block)
    exists = below(n, columns, block)
    total = tl.zeros([block], tl.float32)
    for choice in tl.static_range(top_k):
        slot = token * top_k + choice
        row = tl.load(places + slot).to(tl.int64)
        live = tl.full([block], row, tl.int64) >= 0  # the interpreter mistypes a scalar mask
        part = tl.load(parts + row * columns + n, exists & live, 0.0).to(tl.float32)
        total += weigh(part, weights, slot, row >= 0)
    tl.store(out + token * columns + n, narrow(total, out.dtype.element_ty), exists)
