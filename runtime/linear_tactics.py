"""The default tiles of a linear layer with low-rank branches, and those that the profiler tries."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from moefuse.codegen.linear import MAX_LANES, MIN_LANES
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
LOAD_COST = 74  # a processor does so many products in the time that it loads one operand

# Rows, columns, depth, warps and stages. The last is for Hopper, which has the registers for it.
FUSED = [
    Cut(32, 64, 128, 4, 6, thin=True, tma=True, lanes=128),
    Cut(64, 64, 128, 4, 5, thin=True, tma=True),
    Cut(64, 128, 64, 8, 6, thin=True, tma=True),
    Cut(128, 128, 64, 8, 5, thin=True, tma=True),
    Cut(128, 256, 64, 8, 4, thin=True, tma=True),
]
FUSED_FLOAT32 = [Cut(32, 32, 64, 4, 3, lanes=32), Cut(64, 64, 32, 4, 3, lanes=32)]
SPLIT = [
    Cut(64, 64, 128, 4, 4, thin=True),
    Cut(64, 64, 64, 4, 6, thin=True),
    Cut(64, 128, 64, 4, 4, thin=True),
]
SHRINKS = [
    Cut(16, 64, 256, 4, 4, window=128),
    Cut(32, 64, 128, 4, 4, window=256),
    Cut(32, 64, 256, 4, 3, window=512),
    Cut(64, 64, 128, 4, 3, window=512),
]
EXPANDS = [
    Cut(16, 32, 32, 2, 1, lanes=16),
    Cut(32, 64, 32, 4, 1, thin=True, lanes=128),
    Cut(64, 128, 32, 4, 3),
]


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


def _fit(cut: Cut, case: LinearCase, column_bytes: int) -> Cut:
    """Cut it down to the call and to the GPU. `column_bytes` are loaded for each input."""
    spec = case.plan.spec
    cut = replace(
        cut,
        rows=min(cut.rows, max(MIN_LANES, power_of_two(case.tokens))),
        depth=min(cut.depth, max(MIN_LANES, power_of_two(spec.inputs))),
        tma=cut.tma and _suits_tma(case),
    )
    if spec.weight_dtype.itemsize == 4:  # exact products keep a whole step in registers
        cut = replace(cut, depth=min(cut.depth, 64), thin=False)
    per_input = cut.rows * spec.dtype.itemsize + column_bytes
    while cut.stages * cut.depth * per_input > case.gpu.shared_bytes - 2048:
        cut = (
            replace(cut, stages=cut.stages - 1)
            if cut.stages > 3
            else replace(cut, depth=cut.depth // 2)
        )
    return cut


def _factor_bytes(case: LinearCase, cut: Cut) -> int:
    """Of the shrink's widest operand. One that is split takes room for its halves too."""
    spec, sizes = case.plan.spec, [0]
    for branch in spec.branches:
        lanes = min(cut.columns, max(MIN_LANES, power_of_two(branch.rank)))
        sizes.append(lanes * (branch.a_dtype.itemsize + (branch.a_dtype != spec.dtype)))
    return max(sizes)


def _with_splits(cut: Cut, case: LinearCase, programs: int, wanted: float) -> Cut:
    splits = min(wanted / programs, case.plan.spec.inputs / (2 * cut.depth))
    return replace(cut, splits=power_of_two_within(splits, 8))


def _programs(cut: Cut, case: LinearCase) -> int:
    return math.ceil(case.tokens / cut.rows) * math.ceil(case.plan.spec.outputs / cut.columns)


def _fused_cuts(case: LinearCase) -> list[Cut]:
    cuts = FUSED if case.gpu.arch // 10 == 9 else FUSED[:-1]
    itemsize = case.plan.spec.weight_dtype.itemsize
    cuts = cuts if case.is_16_bit else FUSED_FLOAT32
    return [_fit(cut, case, cut.columns * itemsize) for cut in cuts]


def _split_cuts(case: LinearCase, per_processor: int) -> list[Cut]:
    itemsize = case.plan.spec.weight_dtype.itemsize
    cuts = [_fit(c, case, max(c.columns * itemsize, _factor_bytes(case, c))) for c in SPLIT]
    wanted = per_processor * case.gpu.processors
    return [_with_splits(cut, case, _programs(cut, case), wanted) for cut in cuts]


def _shrink_cuts(case: LinearCase) -> list[Cut]:
    return [_fit(cut, case, _factor_bytes(case, cut)) for cut in SHRINKS]


def _default(case: LinearCase, base: Base) -> LinearTactic:
    def duration(cut: Cut) -> float:
        waves = math.ceil(_programs(cut, case) / case.gpu.processors)
        return waves * max(cut.rows * cut.columns, LOAD_COST * (cut.rows + cut.columns))

    if base is Base.SPLIT:
        shrink = _split_cuts(case, 2)[0] if case.tokens <= 16 else _split_cuts(case, 1)[1]
    else:
        shrink = _shrink_cuts(case)[case.tokens > 256]
    if base is Base.FUSED:
        expand = min(reversed(_fused_cuts(case)), key=duration)
    else:
        expand = _fit(EXPANDS[(case.tokens > 1) + (case.tokens > 128)], case, 0)
    return LinearTactic(base, shrink, expand, case.gpu.has_dependent_launch, case.tf32)


def linear_choices(case: LinearCase) -> Iterator[tuple[LinearTactic, dict[str, list[Cut]]]]:
    """For each base, a tactic and the cuts to try in it. They suit every count of a bucket."""
    plan, case = case.plan, case._replace(tokens=power_of_two(case.tokens))
    if case.has_fixed_tiles:
        return
    if plan.options.batch_invariant:
        expands = [replace(cut, lanes=MAX_LANES) for cut in _fused_cuts(case)]
        yield case.default, {"expand": expands}
        return
    for base in legal_bases(plan.spec, plan.options):
        if base is Base.SPLIT and case.tokens > MOST_SPLIT_TOKENS:
            continue
        if base is Base.SPLIT:
            shrinks = [*_split_cuts(case, 1), *_split_cuts(case, 2)]
        else:
            shrinks = [replace(cut, splits=n) for cut in _shrink_cuts(case) for n in (1, 4)]
        expands = _fused_cuts(case) if base is Base.FUSED else [_fit(c, case, 0) for c in EXPANDS]
        start = _default(case, base)
        yield start, {"expand": expands, "shrink": [start.shrink, *shrinks]}
