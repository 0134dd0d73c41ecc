"""The shape of a block's matrix-vector products: what `product.cuh` takes as its `Shape`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from moefuse.codegen.cuda.module import CUDA_TYPES, constants
from moefuse.ir.layout import ALIGNMENT, Layout
from moefuse.ir.sizes import power_of_two
from moefuse.ir.tactic import Tile

LINE_VECTORS = 8  # in a cache line
GATHERED_VECTORS = 4  # each takes a register and an address for every number
MOST_PARTIALS = 1536  # floats of shared memory that splitting a sum may take


class Matrices(NamedTuple):
    """What one job multiplies."""

    layouts: Sequence[Layout]  # [experts, rows, depth], of each tensor that they come from
    number: int
    rows: int
    depth: int
    input: torch.dtype
    rows_per_column: int = 1
    format: str = "Dense"  # the name of its struct
    per_byte: int = 1  # codes


def _evened(size: int, most: int) -> int:
    """The least step that covers `size` in as few steps as `most` does."""
    return math.ceil(size / math.ceil(size / most))


def _splits(strips: int, sums: int, steps: int, warps: int) -> int:
    """The parts of each sum that give the busiest warp the fewest steps.

    Of equals it takes parts of one length, which need no masks; then the most, so that
    neighbouring warps read neighbouring memory.
    """
    allowed = range(max(1, min(warps, steps, MOST_PARTIALS // sums)), 0, -1)
    return min(
        allowed, key=lambda n: (math.ceil(strips * n / warps) * math.ceil(steps / n), steps % n > 0)
    )


def reads_whole_vectors(matrices: Matrices, height: int) -> bool:
    """Whether jobs of that many rows can load 16 aligned bytes at a time."""
    first = matrices.layouts[0]
    vector = ALIGNMENT // first.dtype.itemsize
    inner, sizes = (
        (1, (matrices.rows, height))
        if first.transposed
        else (2, (matrices.depth // matrices.per_byte,))
    )
    return all(size % vector == 0 for size in sizes) and all(
        layout.aligned
        and layout.strides[inner] == 1
        and all(layout.strides[dim] % vector == 0 for dim in (0, 3 - inner))
        for layout in matrices.layouts
    )


def product_shape(name: str, matrices: Matrices, tile: Tile) -> str:
    """A lane holds up to `tile.stages` vectors, and a warp takes `tile.depth` of a row at once."""
    dtype, height = matrices.layouts[0].dtype, tile.columns * matrices.rows_per_column
    vector, transposed = ALIGNMENT // dtype.itemsize, matrices.layouts[0].transposed
    whole_vectors = reads_whole_vectors(matrices, height)
    held = tile.stages if whole_vectors else min(tile.stages, GATHERED_VECTORS)
    if matrices.format != "Dense":
        vector *= matrices.per_byte
        # Decoding is costly, so no lane should lie past the row's end. Tensor cores take two rows.
        lanes = min((32, 16, 8), key=lambda n: -matrices.depth % (n * vector) * 8 // matrices.depth)
        patch_rows, unroll = 2 * _evened(math.ceil(height * lanes / 64), held // 2), 1
    elif transposed:
        lanes = 32 // min(LINE_VECTORS, power_of_two(math.ceil(height / vector)))
        patch_rows, unroll = vector, max(1, held // vector)
    else:
        lanes = min(32, power_of_two(math.ceil(matrices.depth / vector)))
        reaches = math.ceil(matrices.depth / (lanes * vector))
        deepest = max(1, tile.depth // (32 * vector), min(4, held // height))
        # The deepest that leaves less than an eighth of the steps' loads past the row's end.
        unroll = next(n for n in range(deepest, 0, -1) if -reaches % n * 8 < reaches)
        patch_rows = _evened(math.ceil(height * lanes / 32), max(1, held // unroll))
    strips = matrices.number * math.ceil(height / (patch_rows * 32 // lanes))
    steps = math.ceil(matrices.depth / (lanes * vector * unroll))
    splits = _splits(strips, matrices.number * height, steps, tile.warps)
    return constants(
        name,
        f"using Weight = {CUDA_TYPES[dtype]};",
        f"using Input = {CUDA_TYPES[matrices.input]};",
        f"using Format = {matrices.format};",
        reads_ahead=tile.reads_ahead,
        rows=matrices.rows,
        depth=matrices.depth,
        transposed=transposed,
        whole_vectors=whole_vectors,
        matrices=matrices.number,
        height=height,
        warps=tile.warps,
        splits=splits,
        lanes=lanes,
        patch_rows=patch_rows,
        unroll=unroll,
    )
