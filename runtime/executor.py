"""Running a plan on generated kernels."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from moefuse.codegen.layer import Layer
from moefuse.codegen.module import Kernel
from moefuse.codegen.schedules import generate
from moefuse.ir.device import Device, describe
from moefuse.ir.layout import ALIGNMENT, Layout, Layouts
from moefuse.ir.plan import Finalize, Plan, Regime
from moefuse.ir.spec import MoeSpec
from moefuse.ir.tactic import Tactic
from moefuse.runtime.loader import interpreting, load
from moefuse.runtime.operands import check_operands, layouts_of, make_dense
from moefuse.runtime.tactics import default_tactic
from moefuse.runtime.workspace import Workspace
from moefuse.torch_internals import current_stream

REMEMBERED_CALLS = 4096


@functools.cache
def _kernels(
    spec: MoeSpec, layouts: tuple[tuple[str, Layout], ...], regime: Regime, tactic: Tactic
) -> list[Kernel]:
    return generate(Layer(spec, dict(layouts), regime, tactic))


def tf32_allowed(spec: MoeSpec) -> bool:
    return spec.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def choose_kernels(
    plan: Plan, layouts: Layouts, gpu: Device, tokens: int, tactic: Tactic | None = None
) -> list[Kernel]:
    spec, regime = plan.spec, plan.regime(tokens)
    if tactic is None:
        tactic = default_tactic(spec, layouts, regime, gpu, tokens, tf32_allowed(spec))
    return _kernels(spec, tuple(layouts.items()), regime, tactic)


class Launcher:
    """Everything about a call that its operands' metadata decides, worked out once."""

    def __init__(self, plan: Plan, tensors: dict[str, Tensor], tactic: Tactic | None = None):
        x, spec = tensors["x"], plan.spec
        self.tokens, self.device = len(x), x.device
        self.out_shape, self.out_dtype = (self.tokens, spec.out_features), spec.out_dtype
        regime, layouts = plan.regime(self.tokens), layouts_of(tensors)
        gpu = describe(x.device) if x.is_cuda else plan.device
        self.interpreted = interpreting()
        self.scatters = regime.finalize is Finalize.SCATTER
        self.workspace = Workspace(regime, self.tokens)
        self.kernels = [
            load(kernel, gpu.arch, x.device.index)
            for kernel in choose_kernels(plan, layouts, gpu, self.tokens, tactic)
        ]

    def __call__(self, tensors: dict[str, Tensor]) -> Tensor:
        out = torch.empty(self.out_shape, dtype=self.out_dtype, device=self.device)
        values: dict[str, Any] = self.workspace.allocate(self.device)
        values.update(tensors, tokens=self.tokens, out=out)
        # An fp32 result is its own accumulator.
        sums = values.get("sums", out)
        if self.scatters:
            sums.zero_()
        if self.interpreted:
            self._launch(values, None)
        else:
            with torch.cuda.device(index := self.device.index):
                self._launch(values, current_stream(index))
        return out if sums is out else out.copy_(sums)

    def _launch(self, values: dict[str, Any], stream: int | None) -> None:
        for kernel in self.kernels:
            kernel.launch(values, stream)


class Executor:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._launchers: dict[Hashable, Launcher] = {}

    def __call__(self, tensors: dict[str, Tensor]) -> Tensor:
        spec = self.plan.spec
        make_dense(tensors)
        key = (
            tf32_allowed(spec),
            *[
                (name, t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT)
                for name, t in tensors.items()
            ],
        )
        if (launcher := self._launchers.get(key)) is None:
            check_operands(spec, tensors)
            if not len(tensors["x"]):
                return tensors["x"].new_empty(0, spec.out_features, dtype=spec.out_dtype)
            if len(self._launchers) >= REMEMBERED_CALLS:
                self._launchers.clear()
            launcher = self._launchers[key] = Launcher(self.plan, tensors)
        return launcher(tensors)
