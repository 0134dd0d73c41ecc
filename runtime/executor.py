"""Running a plan on generated kernels."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moefuse.codegen.call import generate_routed
from moefuse.codegen.launch import Kernel
from moefuse.codegen.layer import Layer
from moefuse.codegen.schedules import generate
from moefuse.ir.device import Device, describe
from moefuse.ir.layout import ALIGNMENT, Layout, Layouts
from moefuse.ir.plan import Plan, Regime
from moefuse.ir.router import Router
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize
from moefuse.ir.tactic import RouterTactic, Tactic
from moefuse.ir.wiring import Wiring
from moefuse.runtime.case import Case
from moefuse.runtime.loader import load
from moefuse.runtime.operands import (
    check_operands,
    check_router_operands,
    layouts_of,
    make_dense,
    tf32_allowed,
)
from moefuse.runtime.routing import router_kernels, router_tactic
from moefuse.runtime.streams import launch_all
from moefuse.runtime.table import tactic_for
from moefuse.runtime.workspace import Workspace

REMEMBERED_CALLS = 4096

Program = TypeVar("Program")


@functools.cache
def _kernels(
    spec: MoeSpec,
    layouts: tuple[tuple[str, Layout], ...],
    regime: Regime,
    tactic: Tactic,
    routed: tuple[Wiring, RouterTactic] | None,
) -> list[Kernel]:
    layer = Layer(spec, dict(layouts), regime, tactic)
    return generate_routed(layer, *routed) if routed else generate(layer)


def choose_kernels(
    plan: Plan, layouts: Layouts, gpu: Device, tokens: int, tactic: Tactic | None = None
) -> list[Kernel]:
    """All the kernels of a call, its router's included. `layouts` are those of its operands."""
    case, routed = Case(plan, layouts, gpu, tokens), None
    tactic = replace(tactic or tactic_for(case), contracts=not plan.options.batch_invariant)
    if wiring := plan.wiring:
        routed = wiring, router_tactic(wiring.router, wiring.router_layouts(layouts), gpu, tokens)
        layouts = {**layouts, **wiring.output_layouts()}
    return _kernels(plan.spec, tuple(layouts.items()), case.regime, tactic, routed)


class Launcher:
    """Everything about a call that its operands' metadata decides, worked out once."""

    def __init__(self, plan: Plan, tensors: dict[str, Tensor], tactic: Tactic | None = None):
        x = tensors["x"]
        check_operands(plan, tensors)
        self.tokens, self.device = len(x), x.device
        self.results = plan.results(self.tokens)
        regime, layouts = plan.regime(self.tokens), layouts_of(tensors)
        gpu = describe(x.device) if x.is_cuda else plan.device
        self.scatters = regime.finalize is Finalize.SCATTER
        self.workspace = Workspace(regime, self.tokens)
        kernels = choose_kernels(plan, layouts, gpu, self.tokens, tactic) if self.tokens else []
        self.kernels = [load(kernel, gpu.arch, x.device.index) for kernel in kernels]

    def __call__(self, tensors: dict[str, Tensor]) -> Tensor:
        """The layer's own result."""
        return self.run(tensors)[0]

    def run(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        results = {
            name: torch.empty(shape, dtype=dtype, device=self.device)
            for name, (shape, dtype) in self.results.items()
        }
        if self.tokens:
            values: dict[str, Any] = self.workspace.allocate(self.device)
            values.update(tensors, tokens=self.tokens, **results)
            if self.scatters:
                values.get("sums", values["out"]).zero_()  # a plain fp32 result accumulates itself
            launch_all(self.kernels, values, self.device)
        return list(results.values())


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

    def run(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        values: dict[str, Any] = {
            name: torch.empty(shape, dtype=dtype, device=self.device)
            for name, (shape, dtype) in self.buffers.items()
        }
        values.update(tensors, tokens=self.tokens)
        if self.tokens:
            launch_all(self.kernels, values, self.device)
        return [values[name] for name in self.outputs]


class Executor(Generic[Program]):
    """Runs a plan or a router, with one launcher for each kind of call."""

    def __init__(
        self,
        program: Program,
        prepare: Callable[[Program, dict[str, Tensor]], Launcher | RouterLauncher],
    ) -> None:
        self.program, self._prepare = program, prepare
        self._launchers: dict[Hashable, Launcher | RouterLauncher] = {}

    def __call__(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        make_dense(tensors)
        key = (
            tf32_allowed(),
            *[
                (name, t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT)
                for name, t in tensors.items()
            ],
        )
        if (launcher := self._launchers.get(key)) is None:
            if len(self._launchers) >= REMEMBERED_CALLS:
                self._launchers.clear()
            launcher = self._launchers[key] = self._prepare(self.program, tensors)
        return launcher.run(tensors)
