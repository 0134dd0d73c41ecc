"""Running a router on generated kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from moefuse.codegen.launch import Kernel
from moefuse.codegen.router import generate_router
from moefuse.ir.device import Device, describe
from moefuse.ir.layout import Layout, Layouts
from moefuse.ir.router import Router
from moefuse.ir.sizes import power_of_two
from moefuse.ir.tactic import RouterTactic, Tile
from moefuse.runtime.executor import tf32_allowed
from moefuse.runtime.loader import load
from moefuse.runtime.operands import check_router_operands, layouts_of
from moefuse.runtime.streams import launch_all
from moefuse.runtime.tactics import MIN_DOT, Problem, fit, power_of_two_within

FEW_LOGITS = 512  # up to here each logit gets a program of its own
MAX_SPLITS = 16
MANY_TOKENS = 2048  # past this, tiles are large and dependent launches no longer pay


def _projection_tiles(
    router: Router, layouts: Layouts, gpu: Device, tokens: int
) -> tuple[Tile, int, int]:
    """The tile, its rows, and the splits of the sum."""
    weight, hidden = layouts["weight"], router.hidden
    if tokens * router.experts <= FEW_LOGITS and weight.strides[1] == 1:
        depth = min(8192, power_of_two(hidden))
        columns = power_of_two_within(1024 / depth, power_of_two(router.experts))
        return Tile(columns, depth, warps=4 if depth <= 2048 else 8), 1, 1
    itemsize = weight.dtype.itemsize if weight.dtype == layouts["x"].dtype else 4
    if tokens <= 128:
        rows = min(64, max(MIN_DOT, power_of_two(tokens)))
        tile = Tile(16, 256 if rows == MIN_DOT and hidden > 4096 else 128, warps=4, stages=4)
    elif tokens <= MANY_TOKENS or itemsize == 4:
        rows, tile = 64, Tile(64, 128 if itemsize == 2 else 32, warps=4, stages=4)
    else:
        rows, tile = 128, Tile(256 if gpu.arch // 10 == 9 else 128, 64, warps=8, stages=4)
    tile = fit(tile, Problem(router.experts, hidden, 1, itemsize, False, False), rows, gpu)
    programs = math.ceil(tokens / rows) * math.ceil(router.experts / tile.columns)
    splits = min(gpu.processors / programs, hidden / tile.depth)
    return tile, rows, power_of_two_within(splits, MAX_SPLITS)


def router_tactic(router: Router, layouts: Layouts, gpu: Device, tokens: int) -> RouterTactic:
    tile, rows, splits = Tile(1, 1), 1, 1
    if router.experts:
        tile, rows, splits = _projection_tiles(router, layouts, gpu, tokens)
    # A row that one warp holds is reduced without shared memory.
    lanes = power_of_two(max(router.widths.values()))
    warps = max(1, lanes // 1024)
    block = 1 if tokens <= 8 * gpu.processors else max(1, 128 // lanes)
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


class RouterLauncher:
    def __init__(
        self, router: Router, tensors: dict[str, Tensor], tactic: RouterTactic | None = None
    ) -> None:
        check_router_operands(router, tensors)
        first = next(iter(tensors.values()))
        self.tokens, self.device = len(first), first.device
        gpu, layouts = describe(self.device), layouts_of(tensors)
        tactic = tactic or router_tactic(router, layouts, gpu, max(1, self.tokens))
        shapes = router.output_shapes(self.tokens)
        self.outputs = {f"output{index}": each for index, each in enumerate(shapes)}
        logits = ((tactic.splits, self.tokens, router.experts), torch.float32)
        self.buffers = self.outputs | ({"logits": logits} if router.experts else {})
        kernels = router_kernels(router, layouts, tactic) if self.tokens else []
        self.kernels = [load(kernel, gpu.arch, self.device.index) for kernel in kernels]

    def __call__(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        values: dict[str, Any] = {
            name: torch.empty(shape, dtype=dtype, device=self.device)
            for name, (shape, dtype) in self.buffers.items()
        }
        values.update(tensors, tokens=self.tokens)
        if self.tokens:
            launch_all(self.kernels, values, self.device)
        return [values[name] for name in self.outputs]
