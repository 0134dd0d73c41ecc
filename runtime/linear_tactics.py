"""The default tiles of a linear layer with low-rank branches, and those that the profiler tries."""

import math
from dataclasses import replace
from typing import NamedTuple

from moefuse.codegen.linear import MIN_LANES
from moefuse.ir.device import Device
from moefuse.ir.layout import Layout, Layouts
from moefuse.ir.linear import Base, Cut, LinearPlan, LinearTactic
from moefuse.ir.sizes import power_of_two
from moefuse.ir.tactic import MAX_SPLITS
from moefuse.runtime.operands import tf32_allowed
from moefuse.runtime.tactics import power_of_two_within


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
    def default(self) -> LinearTactic:
        if self.plan.options.batch_invariant:
            return _default(self._replace(tokens=256), Base.FUSED)
        return _default(self, self.plan.regime(self.tokens).base)


def _suits_tma(case: LinearCase) -> bool:
    spec, weight = case.plan.spec, case.layouts["weight"]
    return (
        case.gpu.has_tma
        and spec.dtype.itemsize == weight.dtype.itemsize == 2
        and Layout(spec.dtype, (spec.inputs, 1)).suits_tma(1)
        and weight.suits_tma(int(weight.strides[1] == 1))
    )


def _fit(cut: Cut, case: LinearCase) -> Cut:
    """Cut it down to the layer and to the GPU."""
    spec = case.plan.spec
    cut = replace(
        cut,
        rows=min(cut.rows, max(MIN_LANES, power_of_two(case.tokens))),
        depth=min(cut.depth, max(MIN_LANES, power_of_two(spec.inputs))),
        tma=cut.tma and _suits_tma(case),
    )
    itemsize = max(spec.dtype.itemsize, spec.weight_dtype.itemsize)
    while (
        cut.stages * (cut.rows + cut.columns) * cut.depth * itemsize > case.gpu.shared_bytes - 2048
    ):
        cut = replace(cut, stages=3) if cut.stages > 3 else replace(cut, depth=cut.depth // 2)
    return cut


def _with_splits(cut: Cut, case: LinearCase, columns: int) -> Cut:
    programs = math.ceil(case.tokens / cut.rows) * math.ceil(columns / cut.columns)
    splits = min(case.gpu.processors / programs, case.plan.spec.inputs / (2 * cut.depth))
    return replace(cut, splits=power_of_two_within(splits, MAX_SPLITS // 2))


def _default(case: LinearCase, base: Base) -> LinearTactic:
    spec = case.plan.spec
    lanes = max(1, (spec.adapters or 1) * sum(branch.rank for branch in spec.branches))
    if base is Base.SPLIT:
        shrink = _with_splits(_fit(Cut(64, 64, 128, 4, 4, thin=True), case), case, spec.outputs)
        expand = Cut(64, 64, 64, thin=True)
    else:
        shrink = _with_splits(_fit(Cut(64, 64, 64), case), case, lanes)
        expand = Cut(128, 128, 64, 8, 4, tma=True) if base is Base.FUSED else Cut(64, 128, 64)
    return LinearTactic(base, shrink, _fit(expand, case), case.gpu.has_dependent_launch, case.tf32)
