"""Running a plan on generated kernels."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moefuse.codegen.launch import Kernel
from moefuse.codegen.layer import Layer
from moefuse.codegen.schedules import generate
from moefuse.ir.device import Device, describe
from moefuse.ir.layout import ALIGNMENT, Layout, Layouts
from moefuse.ir.plan import Plan, Regime
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize
from moefuse.ir.tactic import Tactic
from moefuse.runtime.loader import load
from moefuse.runtime.operands import check_operands, layouts_of, make_dense
from moefuse.runtime.streams import launch_all
from moefuse.runtime.tactics import default_tactic
from moefuse.runtime.workspace import Workspace

REMEMBERED_CALLS = 4096

Program = TypeVar("Program")
Result = TypeVar("Result")


@functools.cache
def _kernels(
    spec: MoeSpec, layouts: tuple[tuple[str, Layout], ...], regime: Regime, tactic: Tactic
) -> list[Kernel]:
    return generate(Layer(spec, dict(layouts), regime, tactic))


def tf32_allowed(dtype: torch.dtype = torch.float32) -> bool:
    return dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def choose_kernels(
    plan: Plan, layouts: Layouts, gpu: Device, tokens: int, tactic: Tactic | None = None
) -> list[Kernel]:
    spec, regime = plan.spec, plan.regime(tokens)
    if tactic is None:
        tactic = default_tactic(spec, layouts, regime, gpu, tokens, tf32_allowed(spec.dtype))
    return _kernels(spec, tuple(layouts.items()), regime, tactic)


class Launcher:
    """Everything about a call that its operands' metadata decides, worked out once."""

    def __init__(self, plan: Plan, tensors: dict[str, Tensor], tactic: Tactic | None = None):
        x, spec = tensors["x"], plan.spec
        check_operands(spec, tensors)
        self.tokens, self.device = len(x), x.device
        self.out_shape, self.out_dtype = (self.tokens, spec.out_features), spec.out_dtype
        regime, layouts = plan.regime(self.tokens), layouts_of(tensors)
        gpu = describe(x.device) if x.is_cuda else plan.device
        self.scatters = regime.finalize is Finalize.SCATTER
        self.workspace = Workspace(regime, self.tokens)
        kernels = choose_kernels(plan, layouts, gpu, self.tokens, tactic) if self.tokens else []
        self.kernels = [load(kernel, gpu.arch, x.device.index) for kernel in kernels]

    def __call__(self, tensors: dict[str, Tensor]) -> Tensor:
        out = torch.empty(self.out_shape, dtype=self.out_dtype, device=self.device)
        if not self.tokens:
            return out
        values: dict[str, Any] = self.workspace.allocate(self.device)
        values.update(tensors, tokens=self.tokens, out=out)
        if self.scatters:
            values.get("sums", out).zero_()  # a plain fp32 result is its own accumulator
        launch_all(self.kernels, values, self.device)
        return out


class Executor(Generic[Program, Result]):
    """Runs a plan or a router, with one launcher for each kind of call."""

    def __init__(
        self,
        program: Program,
        prepare: Callable[[Program, dict[str, Tensor]], Callable[[dict[str, Tensor]], Result]],
    ) -> None:
        self.program, self._prepare = program, prepare
        self._launchers: dict[Hashable, Callable[[dict[str, Tensor]], Result]] = {}

    def __call__(self, tensors: dict[str, Tensor]) -> Result:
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
        return launcher(tensors)
