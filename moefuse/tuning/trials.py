"""Checking and timing the tactics of one case."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moefuse.codegen.launch import Kernel
from moefuse.ir.codes import Code
from moefuse.ir.spec import MoeSpec
from moefuse.ir.tactic import Tactic
from moefuse.runtime.candidates import AnyCase, AnyTactic
from moefuse.runtime.case import Case
from moefuse.runtime.executor import Launcher, choose_kernels
from moefuse.runtime.launcher import CallLauncher
from moefuse.runtime.linear import LinearLauncher, linear_kernels
from moefuse.runtime.linear_tactics import LinearCase
from moefuse.timing import Captured, capture, race
from moefuse.tuning.compiling import Compilers

ROUNDS = 5
ROUNDINGS = 2  # by how many each row of a candidate's result may differ from the default's
# Where the activation is rounded, its last bit can tip a code. A row may then differ by this much.
TIPPED = {Code.INT8: 0.06, Code.FP8: 0.08, Code.FP4: 0.3}


def own_default(case: AnyCase) -> AnyTactic:
    return case.default if isinstance(case, LinearCase) else replace(case.default, shared=None)


def _whole(case: Case, tactic: Any) -> Tactic:
    return case.default if tactic == own_default(case) else case.complete(tactic)


def _kernels(case: AnyCase, tactic: Any) -> list[Kernel]:
    if isinstance(case, LinearCase):
        return linear_kernels(case, tactic)
    return choose_kernels(*case, _whole(case, tactic))


def _launcher(case: AnyCase, tensors: dict[str, Tensor], tactic: Any) -> CallLauncher:
    if isinstance(case, LinearCase):
        return LinearLauncher(case.plan, tensors, tactic)
    return Launcher(case.plan, tensors, _whole(case, tactic))


def kernels_of(case: AnyCase, tactics: Sequence[AnyTactic]) -> list[Kernel]:
    return [kernel for each in tactics for kernel in _kernels(case, each)]


def agrees(case: AnyCase, actual: Tensor, expected: Tensor) -> bool:
    """An activation may give NaN on random inputs, but then both must."""
    finite = expected.isfinite()
    if not torch.equal(actual.isfinite(), finite):
        return False
    spec = case.plan.spec
    rounding = max(torch.finfo(dtype).eps for dtype in (spec.dtype, spec.out_dtype))
    tolerance = max(ROUNDINGS * rounding, 5e-3 if case.tf32 else 1e-5)
    if isinstance(spec, MoeSpec) and spec.is_quantized:
        rounding_down = spec.down_format and spec.down_format.rounding
        # Hopper adds up products of FP8 in fewer bits than fp32 has.
        tolerance += TIPPED[rounding_down.code] if rounding_down else 1e-3
    actual, expected = (each.float().where(finite, 0) for each in (actual, expected))
    if case.plan.options.batch_invariant:
        return torch.equal(actual, expected)
    return bool(((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())


class Stopwatch:
    """Each launcher is captured once, with all the calls in one CUDA graph."""

    def __init__(self, calls: Sequence[dict[str, Tensor]]) -> None:
        self._calls, self._pool = calls, torch.cuda.graph_pool_handle()
        self._graphs: dict[AnyTactic, Captured] = {}

    def __call__(self, launchers: Mapping[AnyTactic, CallLauncher]) -> dict[AnyTactic, float]:
        for tactic in launchers.keys() - self._graphs.keys():
            runs = [functools.partial(launchers[tactic], call) for call in self._calls]
            self._graphs[tactic] = capture(runs, self._pool)
        return race({tactic: self._graphs[tactic] for tactic in launchers}, ROUNDS, rest=0.5)


class Trials:
    def __init__(self, case: AnyCase, calls: Sequence[dict[str, Tensor]], compilers: Compilers):
        self._case, self._calls, self._compilers = case, calls, compilers
        self._default = _launcher(case, calls[0], own_default(case))
        self._expected, self._stopwatch = self._default(calls[0]), Stopwatch(calls)
        self.admitted = {own_default(case): self._default}
        self.skipped: dict[AnyTactic, str] = {}  # with the reason

    def _examine(self, tactic: AnyTactic) -> None:
        case, (first, second, *_) = self._case, self._calls
        if not all(
            self._compilers.usable[kernel, case.gpu] for kernel in kernels_of(case, [tactic])
        ):
            self.skipped[tactic] = "did not compile or fit"
            return
        self._default(second)  # so that memory which the candidate fails to write is wrong
        try:
            launcher = _launcher(case, first, tactic)
            result = launcher(first)
        except RuntimeError:  # a fault on the GPU is raised again by the next call
            self.skipped[tactic] = "did not launch"
            return
        if agrees(case, result, self._expected):
            self.admitted[tactic] = launcher
        else:
            self.skipped[tactic] = "gave another result"

    def race(self, tactics: Sequence[AnyTactic]) -> dict[AnyTactic, float]:
        known = self.admitted.keys() | self.skipped.keys()
        new = [tactic for tactic in dict.fromkeys(tactics) if tactic not in known]
        self._compilers.compile(kernels_of(self._case, new), self._case.gpu)
        for tactic in new:
            self._examine(tactic)
        return self._stopwatch({t: self.admitted[t] for t in tactics if t in self.admitted})
