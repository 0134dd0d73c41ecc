"""The default tiles of a linear layer with low-rank branches, and those that the profiler tries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from moefuse.codegen.linear import MAX_LANES, MIN_LANES, shrink_lanes
from moefuse.ir.device import Device
from moefuse.ir.invariance import tensor_cores_agree
from moefuse.ir.layout import Layout, Layouts
from moefuse.ir.linear import Base, Cut, LinearPlan, LinearTactic, legal_bases
from moefuse.ir.sizes import power_of_two
from moefuse.runtime.loader import interpreting
from moefuse.runtime.operands import tf32_allowed
from moefuse.runtime.tactics import power_of_two_within

INVARIANT_TOKENS = 256  # tiles that must serve every token count are those for this many
MOST_SPLIT_TOKENS = 256  # the profiler tries a split base up to here
MOST_SPLITS = 8
LOAD_COST = 74  # a processor does so many products in the time that it loads one operand


class Fused(NamedTuple):
    """A tile of the base, and the shrinks that go with it."""

    expand: Cut
    gathering: Cut  # with adapter ids
    plain: Cut


# A cut starts with its rows, columns, depth, warps and stages.
# A shrink competes with the base for memory, so it needs many bytes in flight.
FEW = Cut(16, 64, 512, 4, 3)
SOME = Cut(16, 64, 128, 2, 6, window=64)
MORE = Cut(64, 64, 128, 4, 3, window=512)
MANY = Cut(64, 64, 256, 4, 4, window=512)
FEW_PLAIN, PLAIN = Cut(16, 64, 256, 4, 3, splits=4), Cut(64, 64, 128, 4, 3, splits=4)
FUSED = [
    Fused(Cut(32, 64, 128, 4, 6, thin=True, tma=True, lanes=128), FEW, FEW_PLAIN),
    Fused(Cut(64, 64, 128, 4, 5, thin=True, tma=True), SOME, FEW_PLAIN),
    Fused(Cut(128, 64, 64, 4, 6, thin=True, tma=True), SOME, PLAIN),
    Fused(Cut(128, 128, 64, 8, 5, thin=True, tma=True), MORE, PLAIN),
    # Only Hopper's instructions leave registers for this one.
    Fused(Cut(128, 256, 64, 8, 4, thin=True, tma=True), MANY, PLAIN),
]
FLOAT32_SHRINK = Cut(32, 32, 64, 4, 3, splits=4)
FUSED_FLOAT32 = [
    Fused(Cut(32, 32, 64, 4, 3), FLOAT32_SHRINK, FLOAT32_SHRINK),
    Fused(Cut(64, 64, 32, 4, 3), FLOAT32_SHRINK, FLOAT32_SHRINK),
]
SPLIT = [Cut(64, 64, 128, 4, 4, thin=True), Cut(64, 64, 64, 4, 6, thin=True)]
# After a split base or the library's, by the most tokens that each is for.
EXPANDS = {
    1: Cut(16, 64, 64, 4, 1, thin=True, lanes=16),
    16: Cut(16, 64, 64, 4, 1, thin=True, lanes=256),
    256: Cut(32, 64, 64, 4, 1, thin=True, lanes=128),
    math.inf: Cut(64, 128, 32, 4, 3, lanes=32),
}


class LinearCase(NamedTuple):
    """All that a call's tactic depends on."""

    plan: LinearPlan
    layouts: Layouts
    gpu: Device
    tokens: int

    @property
    def tf32(self) -> bool:
        return tf32_allowed(self.plan.spec.weight_dtype)

    @property
    def is_16_bit(self) -> bool:
        spec = self.plan.spec
        return spec.dtype == spec.weight_dtype and spec.dtype.itemsize == 2

    @property
    def has_fixed_tiles(self) -> bool:
        """The result must be batch-invariant, and other tiles might round otherwise."""
        spec = self.plan.spec
        # With no branch after it, a product of one step may start its sum from the bias.
        agree = self.is_16_bit and spec.branches and tensor_cores_agree(spec.dtype, self.gpu)
        return self.plan.options.batch_invariant and (interpreting() or not agree)

    @property
    def default(self) -> LinearTactic:
        if not self.plan.options.batch_invariant:
            return _default(self, self.plan.regime(self.tokens).base)
        fixed = _default(self._replace(tokens=INVARIANT_TOKENS), Base.FUSED)
        if self.has_fixed_tiles:
            return fixed
        return replace(fixed, expand=replace(_default(self, Base.FUSED).expand, lanes=MAX_LANES))


def _suits_tma(case: LinearCase) -> bool:
    spec, weight = case.plan.spec, case.layouts["weight"]
    return (
        case.gpu.has_tma
        and case.is_16_bit
        and Layout(spec.dtype, (spec.inputs, 1)).suits_tma(1)
        and weight.suits_tma(int(weight.strides[1] == 1))
    )


def _shared_bytes(cut: Cut, case: LinearCase, column_bytes: int) -> int:
    """`column_bytes` are loaded for each input, besides the tokens'."""
    return cut.stages * cut.depth * (cut.rows * case.plan.spec.dtype.itemsize + column_bytes) + 1536


def _fit(cut: Cut, case: LinearCase, column_bytes: int) -> Cut:
    """Cut it down to the call, and to the shared memory."""
    spec = case.plan.spec
    if spec.weight_dtype is torch.float32:  # exact products keep all their operands in registers
        columns, depth, lanes = min(cut.columns, 64), min(cut.depth, 64), min(cut.lanes, 32)
        cut = replace(cut, columns=columns, depth=depth, lanes=lanes, thin=False)
    depth = min(cut.depth, max(MIN_LANES, power_of_two(spec.inputs)))
    cut = replace(
        cut,
        rows=min(cut.rows, max(MIN_LANES, power_of_two(case.tokens))),
        depth=depth,
        splits=power_of_two_within(spec.inputs / (2 * depth), cut.splits),
        tma=cut.tma and _suits_tma(case),
    )
    while _shared_bytes(cut, case, column_bytes) > case.gpu.shared_bytes:
        if cut.stages > 3:
            cut = replace(cut, stages=cut.stages - 1)
        else:
            cut = replace(cut, depth=cut.depth // 2)
    return cut


def _factor_bytes(case: LinearCase, cut: Cut) -> int:
    """Of the shrink's widest operand."""
    spec = case.plan.spec
    return max(
        (
            shrink_lanes(spec, branch, cut) * max(branch.a_dtype.itemsize, spec.dtype.itemsize)
            for branch in spec.branches
        ),
        default=0,
    )


def _programs(cut: Cut, case: LinearCase) -> int:
    return math.ceil(case.tokens / cut.rows) * math.ceil(case.plan.spec.outputs / cut.columns)


def _fused_cuts(case: LinearCase) -> list[tuple[Cut, Cut]]:
    """Each shrink with its expand."""
    spec, cuts = case.plan.spec, []
    known = FUSED if case.gpu.arch // 10 == 9 else FUSED[:-1]
    for expand, gathering, plain in known if case.is_16_bit else FUSED_FLOAT32:
        shrink = gathering if spec.adapters else plain
        expand = _fit(expand, case, expand.columns * spec.weight_dtype.itemsize)
        cuts.append((_fit(shrink, case, _factor_bytes(case, shrink)), expand))
    return cuts


def _split(cut: Cut, case: LinearCase, per_processor: int) -> Cut:
    splits = per_processor * case.gpu.processors / _programs(cut, case)
    cut = replace(cut, splits=power_of_two_within(splits, MOST_SPLITS))
    weight_bytes = cut.columns * case.plan.spec.weight_dtype.itemsize
    return _fit(cut, case, max(weight_bytes, _factor_bytes(case, cut)))


def _default(case: LinearCase, base: Base) -> LinearTactic:
    def duration(cuts: tuple[Cut, Cut]) -> float:
        tile = cuts[1]
        waves = math.ceil(_programs(tile, case) / case.gpu.processors)
        return waves * max(tile.rows * tile.columns, LOAD_COST * (tile.rows + tile.columns))

    shrink, expand = min(reversed(_fused_cuts(case)), key=duration)
    if base is not Base.FUSED:
        expand = _fit(EXPANDS[min(most for most in EXPANDS if most >= case.tokens)], case, 0)
    if base is Base.SPLIT:
        shrink = _split(SPLIT[case.tokens > 16], case, per_processor=1)
    return LinearTactic(base, shrink, expand, case.gpu.has_dependent_launch, case.tf32)


def linear_choices(case: LinearCase) -> Iterator[tuple[LinearTactic, dict[str, Sequence[Cut]]]]:
    """For each base, a tactic and the cuts to try in it. They suit every count of a bucket."""
    plan, case = case.plan, case._replace(tokens=power_of_two(case.tokens))
    shrinks, tiles = zip(*_fused_cuts(case), strict=True)
    if plan.options.batch_invariant:
        if not case.has_fixed_tiles:
            yield case.default, {"expand": [replace(cut, lanes=MAX_LANES) for cut in tiles]}
        return
    expands = [_fit(cut, case, 0) for cut in EXPANDS.values()]
    apart = [replace(cut, splits=splits) for cut in shrinks for splits in (cut.splits, 1, 4)]
    split = [_split(cut, case, per_processor) for cut in SPLIT for per_processor in (1, 2)]
    choices: dict[Base, dict[str, Sequence[Cut]]] = {
        Base.SPLIT: {"shrink": split, "expand": expands},
        Base.FUSED: {"expand": tiles, "shrink": apart},
        Base.LIBRARY: {"expand": expands, "shrink": apart},
    }
    for base in legal_bases(plan.spec, plan.options):
        if base is not Base.SPLIT or case.tokens <= MOST_SPLIT_TOKENS:
            yield _default(case, base), choices[base]
