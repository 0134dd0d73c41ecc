"""Default tiles, from the shape of the work and the size of the GPU."""

import math
from dataclasses import replace
from typing import NamedTuple

from moefuse.ir.codes import Code
from moefuse.ir.device import Device
from moefuse.ir.formats import BYTE_PRODUCT_BLOCK, Format
from moefuse.ir.layout import ALIGNMENT, Layouts
from moefuse.ir.plan import Regime
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import MoeSpec, Pairing
from moefuse.ir.strategy import Finalize, Schedule, Sharing
from moefuse.ir.tactic import MAX_THIN_ROWS, MIN_TILE_ROWS, Tactic, Tile

# Past this, a launch to count the slots pays for itself, and dependent launches no longer do.
MANY_SLOTS = 4096
MIN_DOT = 16  # the least size of each dimension of a Triton dot, and twice that deep for bytes
WARP_CODES = 4096  # in one step of a slot kernel


class Problem(NamedTuple):
    """One projection, as the heuristics see it."""

    columns: int
    depth: int
    inputs: int  # weight rows behind each column
    itemsize: int
    transposed: bool
    tma: bool  # descriptors can address the weights
    format: Format | None = None
    multiplies_codes: bool = False
    is_native: bool = True  # else they are widened first, as under a plan for a later GPU
    rounded_block: int = 0  # so many of its outputs share a scale, as the next one's inputs

    @property
    def multiplies_fp4(self) -> bool:
        return self.multiplies_codes and self.weight_bytes < 1

    @property
    def weight_bytes(self) -> float:
        return 1 / self.format.code.per_byte if self.format else self.itemsize

    @property
    def rescales(self) -> bool:
        """Whether each step's products take scales, and so need registers of their own."""
        if not (self.multiplies_codes and self.format and self.format.rounding):
            return False
        return BYTE_PRODUCT_BLOCK in (self.format.block_depth, self.format.rounding.block)


def problems(
    spec: MoeSpec, layouts: Layouts, regime: Regime, gpu: Device
) -> tuple[Problem, Problem]:
    itemsize = spec.dtype.itemsize

    def problem(names: list[str], columns: int, depth: int, pairing: Pairing) -> Problem:
        stacks = [layouts[name] for name in names if name in layouts]
        transposed, format = stacks[0].transposed, spec.format_of(names[0])
        tma = (
            gpu.has_tma
            and itemsize == 2
            and format is None
            and all(stack.suits_tma(1 if transposed else 2) for stack in stacks)
            and not (transposed and pairing is Pairing.HALVES)
        )
        of_codes = bool(format) and regime.has_buffer(f"{names[0]}_row_scales")
        sizes = (columns, depth, pairing.projections, itemsize)
        is_native = not format or format.code.is_native(gpu.arch)
        if format and format.code is Code.FP4:
            is_native &= layouts[f"{names[0]}_scale"].dtype is Code.FP8.dtype
        return Problem(*sizes, transposed, tma, format, of_codes, is_native)

    rounding = spec.down_format.rounding if spec.down_format else None
    block = max(0, rounding.block) if rounding and not spec.lora_lanes(down=True) else 0
    up = problem(["up", "gate"], spec.width, spec.hidden, spec.pairing)
    down = problem(["down"], spec.out_features, spec.width, Pairing.NONE)
    return up._replace(rounded_block=block), down


def power_of_two_within(size: float, most: int) -> int:
    return min(most, 1 << max(0, int(size).bit_length() - 1))


def slot_tiles(up: Problem, down: Problem, top_k: int, gpu: Device) -> tuple[Tile, Tile]:
    """Many small programs for the up projection. One of the down's takes all of a token's slots."""
    lanes = power_of_two(top_k)
    first = Tile(2 // up.inputs, 1024, warps=4, stages=8)
    columns = min(65536 / (lanes * down.depth), down.columns / gpu.processors)
    depth = max(16, 2048 // lanes)
    second = Tile(power_of_two_within(columns, 4), depth, 4 if depth <= 256 else 8, stages=8)
    # One warp needs no barrier to bring the inputs into the order of the codes.
    if up.format:
        first = Tile(4 // up.inputs, WARP_CODES // 4, warps=1, stages=2)
    if down.format:
        depth = max(32, WARP_CODES // 2 // lanes)
        second = Tile(2, depth, warps=2 * lanes * depth // WARP_CODES, stages=4)
    if up.transposed:
        first = Tile(16, 128, warps=4, stages=4)
    if down.transposed:
        second = Tile(16, max(2, 512 // lanes), warps=4, stages=4)
    return deepest_needed(first, up), deepest_needed(second, down)


def deepest_needed(tile: Tile, problem: Problem) -> Tile:
    """Where the problem is shallower than the tile, the tile grows as much wider."""
    depth = min(tile.depth, power_of_two(problem.depth))
    columns = min(tile.columns * tile.depth // depth, power_of_two(problem.columns))
    return replace(tile, columns=columns, depth=depth)


def shared_bytes(tile: Tile, problem: Problem, rows: int) -> int:
    """The pipeline's buffers, and in a persistent kernel the one that stages the output."""
    weight_rows, size = tile.columns * problem.inputs, problem.itemsize
    input_bytes = problem.weight_bytes if problem.multiplies_codes else size
    line = tile.stages * (rows * input_bytes + weight_rows * problem.weight_bytes)
    if format := problem.format:
        scales = max(0, 4 * (1 + format.zeros) / format.block_depth)
        line += tile.stages * weight_rows * scales
        if not problem.multiplies_codes:
            line += weight_rows * size  # the decoded tile may pass through it
        elif problem.transposed or not problem.is_native:
            line += (rows + weight_rows) * size
    staging = rows * tile.columns // 2 if tile.persistent else 0
    return math.ceil(line * tile.depth) + staging * size + 1024


def fit(tile: Tile, problem: Problem, rows: int, gpu: Device) -> Tile:
    """Cut a tile, whose columns count weight rows, down to the problem and to the GPU."""
    least = MIN_DOT * (round(2 / problem.weight_bytes) if problem.multiplies_codes else 1)
    most = BYTE_PRODUCT_BLOCK if problem.rescales else tile.depth
    tile = replace(
        tile,
        columns=max(MIN_DOT, min(tile.columns // problem.inputs, power_of_two(problem.columns))),
        depth=max(least, min(tile.depth, most, power_of_two(problem.depth))),
        tma=tile.tma and problem.tma,
    )
    while shared_bytes(tile, problem, rows) > gpu.shared_bytes:
        if tile.stages > 3 or tile.depth == least:
            tile = replace(tile, stages=tile.stages - 1)
        else:
            tile = replace(tile, depth=tile.depth // 2)
    return tile


def _thin_tiles(up: Problem, down: Problem, rows_per_expert: float) -> tuple[int, Tile, Tile]:
    # Room above the mean keeps most experts to one tile, and so to one read of their weights.
    rows = MIN_TILE_ROWS if rows_per_expert <= 2 else 32 if rows_per_expert <= 20 else 64
    deep, short = Tile(64, 128, warps=4, stages=4), Tile(128, 64, warps=4, stages=3)
    if rows == 64:
        return rows, Tile(128, 128, warps=4, stages=3, tma=True), replace(short, tma=True)
    first = replace(short, stages=4) if up.transposed else deep
    # A short loop needs more programs in flight to hide its start.
    return rows, first, short if down.depth <= 256 else deep


def may_persist(down: Problem, regime: Regime) -> bool:
    """A persistent down projection addresses its input and its output by TMA too."""
    aligned = all(size * down.itemsize % ALIGNMENT == 0 for size in (down.columns, down.depth))
    return down.tma and aligned and regime.finalize is Finalize.SEPARATE


def _wide_tiles(
    down: Problem, rows_per_expert: float, regime: Regime, gpu: Device
) -> tuple[int, Tile, Tile]:
    rows = 128
    if gpu.arch // 10 != 9:  # only Hopper's instructions leave registers for the larger tile
        tile = Tile(128, 64, warps=8, stages=3, tma=True)
        return rows, tile, tile
    tile = Tile(256, 64, warps=8, stages=4, tail=32, tma=True)
    # A persistent kernel overlaps its stores with its next loads, but has no tail form.
    if may_persist(down, regime) and rows_per_expert > 1.5 * rows:
        return rows, tile, replace(tile, tail=0, persistent=gpu.processors)
    return rows, tile, tile


def quantized_tile(problem: Problem, rows: int) -> Tile:
    """Its columns count weight rows."""
    is_thin = rows <= MAX_THIN_ROWS
    if problem.multiplies_fp4:  # Blackwell's scaled products take 128 rows of each stack
        return Tile(128 * problem.inputs if is_thin else 128, 256, warps=8, stages=3)
    if problem.multiplies_codes:
        tile = Tile(64, 256, 4, 4) if rows < MAX_THIN_ROWS else Tile(128, 128, rows // 16, 4)
    else:
        tile = Tile(64, 128, 4, 4) if rows < MAX_THIN_ROWS else Tile(128, 64, rows // 16, 4)
    covering = problem.rounded_block * problem.inputs
    return replace(tile, columns=covering, warps=8) if is_thin and covering > tile.columns else tile


def _folded(
    tactic: Tactic, up: Problem, down: Problem, spec: MoeSpec, regime: Regime, gpu: Device
) -> Tactic:
    """A shared expert's tiles within the launches of `tactic`."""
    if regime.schedule is Schedule.SLOT:
        # The program that owns some columns takes them for every expert.
        depth = min(tactic.down.depth * power_of_two(spec.top_k), power_of_two(down.depth))
        first = deepest_needed(Tile(2 // up.inputs, 1024, stages=8), up)
        same_kind = up.inputs == spec.pairing.projections and not spec.up_format
        if spec.down_format:  # tiles of codes are deep, and have few warps
            depth = min(depth, 512 * tactic.down.warps)
        if spec.up_format:
            first = replace(first, depth=min(first.depth, 512 * tactic.up.warps))
        return replace(
            tactic, up=tactic.up if same_kind else first, down=replace(tactic.down, depth=depth)
        )

    def like(tile: Tile, problem: Problem, inputs: int) -> Tile:
        columns = max(MIN_DOT, tile.columns * inputs // problem.inputs)
        tile = replace(tile, columns=columns, tma=tile.tma and problem.tma, persistent=0)
        while spec.is_quantized and shared_bytes(tile, problem, tactic.rows) > gpu.shared_bytes:
            tile = replace(tile, depth=tile.depth // 2)  # dense weights take more room
        return tile

    first = like(tactic.up, up, spec.pairing.projections)
    return replace(tactic, up=first, down=like(tactic.down, down, 1))


def default_tactic(
    spec: MoeSpec, layouts: Layouts, regime: Regime, gpu: Device, tokens: int, tf32: bool
) -> Tactic:
    tactic = _own_tactic(spec, layouts, regime, gpu, tokens, tf32)
    return with_shared(tactic, spec, layouts, regime, gpu, tokens)


def with_shared(
    tactic: Tactic, spec: MoeSpec, layouts: Layouts, regime: Regime, gpu: Device, tokens: int
) -> Tactic:
    """The routed experts' tactic, with one for the shared expert that goes with it."""
    if spec.shared is None:
        return tactic
    own = {
        name.removeprefix("shared_"): each
        for name, each in layouts.items()
        if name.startswith("shared_")
    }
    if regime.sharing is Sharing.FOLD:
        return replace(
            tactic,
            shared=_folded(tactic, *problems(spec.shared, own, regime, gpu), spec, regime, gpu),
        )
    if regime.schedule is not Schedule.SLOT:
        schedule = Schedule.THIN if tokens <= 2 * MAX_THIN_ROWS else Schedule.WIDE
        regime = replace(regime, schedule=schedule, finalize=Finalize.SEPARATE)
    return replace(tactic, shared=_own_tactic(spec.shared, own, regime, gpu, tokens, tactic.tf32))


def _own_tactic(
    spec: MoeSpec, layouts: Layouts, regime: Regime, gpu: Device, tokens: int, tf32: bool
) -> Tactic:
    up, down = problems(spec, layouts, regime, gpu)
    slots, dependent = tokens * spec.top_k, gpu.has_dependent_launch
    if regime.schedule is Schedule.SLOT:
        first, second = slot_tiles(up, down, spec.top_k, gpu)
        if spec.lora_lanes(down=True) and not down.format and second.depth >= max(2, down.depth):
            # Short programs end by waiting for their factors, so more of them must fit at once.
            second = replace(second, depth=second.depth // 2)
        return Tactic(first, second, dependent_launch=dependent)
    if regime.schedule is Schedule.THIN:
        rows, first, second = _thin_tiles(up, down, slots / spec.experts)
    else:
        rows, first, second = _wide_tiles(down, slots / spec.experts, regime, gpu)
    if up.format and up.rounded_block == BYTE_PRODUCT_BLOCK:
        rows = min(rows, MAX_THIN_ROWS)  # which leaves registers for a whole block of outputs
    first = quantized_tile(up, rows) if up.format else first
    second = quantized_tile(down, rows) if down.format else second
    if up.itemsize == 4:
        rows = rows if tf32 else min(rows, 64)
        first = second = Tile(128 if tf32 else 64, 32, 8 if rows > 64 else 4, 3)
    if spec.lora_lanes(down=True):  # Triton cannot flatten a loop around the adapters'
        second = replace(second, persistent=0)
    first, second = fit(first, up, rows, gpu), fit(second, down, rows, gpu)
    many = slots > MANY_SLOTS
    return Tactic(first, second, rows, dependent and not many, precount=many, tf32=tf32)
