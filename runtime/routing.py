"""A router's default tiles, and its kernels."""

import functools
import math

from moefuse.codegen.launch import Kernel
from moefuse.codegen.router import generate_router
from moefuse.ir.device import Device
from moefuse.ir.invariance import tensor_cores_agree
from moefuse.ir.layout import Layout, Layouts
from moefuse.ir.router import Router
from moefuse.ir.sizes import power_of_two
from moefuse.ir.tactic import MAX_SPLITS, RouterTactic, Tile
from moefuse.runtime.loader import interpreting
from moefuse.runtime.operands import tf32_allowed
from moefuse.runtime.tactics import MIN_DOT, Problem, fit, power_of_two_within

FEW_LOGITS = 512  # up to here each logit gets a program of its own
INVARIANT_SPLITS = 4  # at most: more would help a few tokens less than they cost many
MANY_TOKENS = 2048  # past this, tiles are large and dependent launches no longer pay


def _projection_tiles(
    router: Router, layouts: Layouts, gpu: Device, tokens: int
) -> tuple[Tile, int, int]:
    """The tile, its rows, and the splits of the sum."""
    weight, hidden = layouts["weight"], router.hidden
    free = not router.options.batch_invariant
    if free and tokens * router.experts <= FEW_LOGITS and weight.strides[1] == 1:
        depth = min(8192, power_of_two(hidden))
        columns = power_of_two_within(1024 / depth, power_of_two(router.experts))
        return Tile(columns, depth, warps=4 if depth <= 2048 else 8), 1, 1
    itemsize = weight.dtype.itemsize if weight.dtype == layouts["x"].dtype else 4
    if tokens <= 128:
        rows = min(64, max(MIN_DOT, power_of_two(tokens)))
        tile = Tile(
            16, 256 if free and rows == MIN_DOT and hidden > 4096 else 128, warps=4, stages=4
        )
    elif tokens <= MANY_TOKENS or itemsize == 4:
        rows, tile = 64, Tile(64, 128 if itemsize == 2 else 32, warps=4, stages=4)
    else:
        rows, tile = 128, Tile(256 if gpu.arch // 10 == 9 else 128, 64, warps=8, stages=4)
    tile = fit(tile, Problem(router.experts, hidden, 1, itemsize, False, False), rows, gpu)
    programs = math.ceil(tokens / rows) * math.ceil(router.experts / tile.columns)
    splits = min(gpu.processors / programs, hidden / tile.depth)
    return tile, rows, power_of_two_within(splits, MAX_SPLITS)


def _invariant_tiles(
    router: Router, layouts: Layouts, gpu: Device, tokens: int
) -> tuple[Tile, int, int]:
    """The depth and the splits decide which products are summed together, so they never vary."""
    dtype = layouts["weight"].dtype
    may_vary = dtype == layouts["x"].dtype and tensor_cores_agree(dtype, gpu) and not interpreting()
    like = min(tokens, MANY_TOKENS) if may_vary else MANY_TOKENS
    tile, rows, _ = _projection_tiles(router, layouts, gpu, like)
    return tile, rows, power_of_two_within(router.hidden / 512, INVARIANT_SPLITS)


def router_tactic(router: Router, layouts: Layouts, gpu: Device, tokens: int) -> RouterTactic:
    tile, rows, splits = Tile(1, 1), 1, 1
    invariant = router.options.batch_invariant
    if router.experts:
        tiles = _invariant_tiles if invariant else _projection_tiles
        tile, rows, splits = tiles(router, layouts, gpu, tokens)
    # A row that one warp holds is reduced without shared memory.
    lanes = power_of_two(max(router.widths.values()))
    warps = max(1, lanes // 1024)
    block = 1 if invariant or tokens <= 8 * gpu.processors else max(1, 128 // lanes)
    tf32 = bool(router.experts) and tf32_allowed(layouts["weight"].dtype)
    dependent = gpu.has_dependent_launch and tokens <= MANY_TOKENS
    return RouterTactic(tile, rows, splits, block, warps, dependent, tf32)


@functools.cache
def _kernels(
    router: Router, layouts: tuple[tuple[str, Layout], ...], tactic: RouterTactic
) -> list[Kernel]:
    return generate_router(router, dict(layouts), tactic)


def router_kernels(router: Router, layouts: Layouts, tactic: RouterTactic) -> list[Kernel]:
    return _kernels(router, tuple(layouts.items()), tactic)
