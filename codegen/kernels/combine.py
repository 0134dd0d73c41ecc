"""The finalize step as a kernel of its own."""

import triton
import triton.language as tl

from moefuse.codegen.kernels.basics import await_inputs, below
from moefuse.codegen.kernels.epilogue import Epilogue, finish, load_inputs
from moefuse.codegen.kernels.routing import weigh


@triton.jit
def combine(
    parts: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    epilogue: Epilogue,
    top_k: tl.constexpr,
    block: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """Sum each token's weighted rows of `parts` in slot order. Without `places` it has one."""
    blocks: tl.constexpr = (epilogue.columns + block - 1) // block
    token = (tl.program_id(0) // blocks).to(tl.int64)
    n = tl.program_id(0) % blocks * block + tl.arange(0, block)
    exists = below(n, epilogue.columns, block)
    inputs = load_inputs(epilogue, token, n, exists)
    await_inputs(dependent_launch)
    if places is None:
        total = tl.load(parts + token * epilogue.columns + n, exists, 0.0)
    else:
        total = tl.zeros([block], tl.float32)
        for choice in tl.static_range(top_k):
            slot = token * top_k + choice
            row = tl.load(places + slot).to(tl.int64)
            live = tl.full([block], row, tl.int64) >= 0  # the interpreter mistypes a scalar mask
            part = tl.load(parts + row * epilogue.columns + n, exists & live, 0.0).to(tl.float32)
            total += weigh(part, weights, slot, row >= 0)
    finish(epilogue, total, 0.0, inputs, token, n, exists)
