"""Tiles of the CUDA slot kernel, whose blocks take the jobs of each stage in rounds."""

import math
from collections.abc import Iterable
from dataclasses import replace

from moefuse.ir.device import Device
from moefuse.ir.layout import Layout, Layouts
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import MoeSpec, Pairing
from moefuse.ir.strategy import Target
from moefuse.ir.tactic import Tactic, Tile

WARPS = 8
WARP_LOADS = 128  # in flight in a block, of 512 bytes each
LINE_BYTES = 128
MOST_TOKENS = 4  # that go through the stages together
MOST_SLOTS = 128  # of those tokens, unless one alone has more
MOST_SUMS = 2048  # of one job; they lie in shared memory
MOST_READ_AHEAD = 2**26  # bytes of a batch. L2 holds two rounds, which are a third each.


def suits_layer(spec: MoeSpec, gpu: Device) -> bool:
    can_decode = gpu.arch >= 90 and spec.dtype.itemsize == 2 and not spec.x_is_rounded
    return not spec.branches and (can_decode or not spec.is_quantized)


def is_quickest(spec: MoeSpec, gpu: Device) -> bool:
    """Where it was measured to match Triton's slot kernels or beat them, in fewer launches.

    Quantised layers have not been measured. They take it because it also rounds their inputs.
    """
    streamed = spec.top_k * spec.bytes_per_expert  # for each token
    suits = gpu.arch == 90 and spec.dtype.itemsize == 2 and suits_layer(spec, gpu)
    return suits and (spec.is_quantized or 2**24 <= streamed <= 2**28)


def _least_work(widths: Iterable[int], columns: int, items: int, blocks: int) -> int:
    """The width of a job that gives the busiest block the least to do."""

    def work(width: int) -> int:
        rounds = math.ceil(items * math.ceil(columns / width) / blocks)
        return rounds * (width + 1)  # a job's end costs a little

    return min(widths, key=work)


def _up_columns(spec: MoeSpec, weights: Layout, threads: int, blocks: int, rounds: int) -> int:
    """So that one token takes about that many rounds. A thread finishes each column."""
    if weights.transposed:  # a job reads a piece of each line of memory: whole cache lines are best
        line = LINE_BYTES // weights.dtype.itemsize
        step = line // 2 if spec.pairing is Pairing.INTERLEAVED else line
        widths = [*range(step, threads + 1, step)]
    else:
        widths = [1, 2, *range(4, threads + 1, 4)]
    return _least_work(widths, spec.width, spec.top_k, rounds * blocks)


def own_tactic(
    spec: MoeSpec, layouts: Layouts, gpu: Device, tokens: int, warps: int = WARPS, rounds: int = 0
) -> Tactic:
    """That of the routed experts. `rounds` is for the up projection, and 0 leaves it open."""
    threads, blocks = 32 * warps, gpu.processors
    batch = max(1, min(power_of_two(tokens), MOST_TOKENS, MOST_SLOTS // spec.top_k))
    # With a second round, the barrier for the first completes while the blocks are busy.
    rounds = rounds or (1 if layouts["up"].transposed else 2)
    up = _up_columns(spec, layouts["up"], threads, blocks, rounds)
    # One job takes its columns of the result for all the batch's slots.
    step = 16 if layouts["down"].transposed and spec.top_k <= MOST_SLOTS else 8
    widest = min(threads // batch, MOST_SUMS // (batch * spec.top_k))
    down = _least_work(range(step, widest + 1, step), spec.out_features, 1, blocks)
    held = WARP_LOADS // warps // (2 if spec.is_quantized else 1)  # scales take registers too
    streamed = batch * spec.top_k * spec.bytes_per_expert
    reads_ahead = spec.is_quantized and streamed <= MOST_READ_AHEAD
    tile = Tile(up, 32 * held, warps, stages=held, persistent=blocks, reads_ahead=reads_ahead)
    return Tactic(
        tile, replace(tile, columns=down), batch, gpu.has_dependent_launch, target=Target.CUDA
    )


def other_steps(tile: Tile) -> list[Tile]:
    """The same jobs, with fewer loads in flight or with more of them along each row."""
    return [
        replace(tile, stages=tile.stages // 2),
        replace(tile, stages=tile.stages * 3 // 4, depth=2 * tile.depth),
    ]


def with_shared(tactic: Tactic, spec: MoeSpec, layouts: Layouts) -> Tactic:
    """The block that owns some columns of the result takes them for the shared expert too."""
    if spec.shared is None:
        return tactic
    tile = tactic.up
    columns = _up_columns(spec.shared, layouts["shared_up"], 32 * tile.warps, tile.persistent, 1)
    return replace(
        tactic, shared=replace(tactic, up=replace(tile, columns=columns, reads_ahead=False))
    )
