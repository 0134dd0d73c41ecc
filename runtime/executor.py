"""Running a plan on generated kernels."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moefuse.codegen.call import generate_routed
from moefuse.codegen.cuda.slot import slot_kernel
from moefuse.codegen.launch import Kernel
from moefuse.codegen.layer import Layer
from moefuse.codegen.schedules import generate
from moefuse.ir.chunks import largest_chunk, split
from moefuse.ir.decoding import Step
from moefuse.ir.device import Device, describe
from moefuse.ir.layout import ALIGNMENT, Layout, Layouts
from moefuse.ir.linear import LinearPlan
from moefuse.ir.plan import Plan, Regime
from moefuse.ir.router import Router
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Finalize, Schedule, Target
from moefuse.ir.tactic import MAX_SPLITS, RouterTactic, Tactic
from moefuse.ir.wiring import Wiring
from moefuse.runtime.case import Case
from moefuse.runtime.launcher import CallLauncher, Work
from moefuse.runtime.loader import interpreting
from moefuse.runtime.operands import (
    check_operands,
    check_router_operands,
    layouts_of,
    named,
    needs_copy,
)
from moefuse.runtime.routing import router_kernels, router_tactic
from moefuse.runtime.table import tactic_for
from moefuse.runtime.workspace import View, Workspace, workspace_of
from moefuse.torch_internals import matmul_precision

REMEMBERED_CALLS = 4096


@functools.cache
def _kernels(
    spec: MoeSpec,
    layouts: tuple[tuple[str, Layout], ...],
    regime: Regime,
    tactic: Tactic,
    arch: int,
    routed: tuple[Wiring, RouterTactic] | None,
    one_batch: int | None,
) -> list[Kernel]:
    layer = Layer(spec, dict(layouts), regime, tactic, arch)
    if regime.schedule is Schedule.SLOT and tactic.target is Target.CUDA:
        return [slot_kernel(layer, routed[0] if routed else None, one_batch)]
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
    one_batch = tokens if case.regime.schedule is Schedule.SLOT and tokens <= tactic.rows else None
    return _kernels(
        plan.spec, tuple(layouts.items()), case.regime, tactic, gpu.arch, routed, one_batch
    )


class Launcher(CallLauncher):
    def __init__(self, plan: Plan, tensors: dict[str, Tensor], tactic: Tactic | None = None):
        check_operands(plan, tensors)
        x, layouts = tensors["x"], layouts_of(tensors)
        gpu = describe(x.device) if x.is_cuda else plan.device

        def work_for(tokens: int) -> Work:
            regime = plan.regime(tokens)
            workspace = workspace_of(regime, tokens)
            sums = "sums" if "sums" in workspace.views else "out"  # a plain fp32 result is its own
            scatters = regime.finalize is Finalize.SCATTER
            kernels = choose_kernels(plan, layouts, gpu, tokens, tactic)
            if interpreting() and any(kernel.cuda for kernel in kernels):  # it runs only Triton
                in_triton = replace(plan, options=replace(plan.options, target=Target.TRITON))
                kernels = choose_kernels(in_triton, layouts, gpu, tokens)
            return Work(
                kernels, workspace, (lambda values: values[sums].zero_()) if scatters else None
            )

        shapes, chunks = plan.operand_shapes(0), split(len(x), plan.chunk_tokens)
        super().__init__(tensors, shapes, plan.results(len(x)), chunks, work_for, gpu.arch)


class RouterLauncher(CallLauncher):
    def __init__(
        self, router: Router, tensors: dict[str, Tensor], tactic: RouterTactic | None = None
    ) -> None:
        check_router_operands(router, tensors)
        first = next(iter(tensors.values()))
        gpu, layouts = describe(first.device), layouts_of(tensors)

        def logits(splits: int, tokens: int) -> View:
            return View(torch.float32, (splits, tokens, router.experts))

        def work_for(tokens: int) -> Work:
            chosen = tactic or router_tactic(router, layouts, gpu, tokens)
            view = logits(chosen.splits, tokens)
            kernels = router_kernels(router, layouts, chosen)
            return Work(kernels, Workspace(view.size, {"logits": view}))

        limit = router.options.max_workspace_bytes
        most = limit and largest_chunk([(1, lambda tokens: logits(MAX_SPLITS, tokens).size)], limit)
        shapes, chunks = router.operand_shapes(0), split(len(first), most)
        results = {f"output{n}": each for n, each in enumerate(router.output_shapes(len(first)))}
        super().__init__(tensors, shapes, results, chunks, work_for, gpu.arch)


Run = Callable[[Sequence[Tensor]], list[Tensor]]


class Executor[Program: (Plan, Router, LinearPlan, Step)]:
    """Runs a plan, a router or a step, with one launcher for each kind of call."""

    def __init__(
        self,
        program: Program,
        operand_names: Iterable[str],
        prepare: Callable[[Program, dict[str, Tensor]], CallLauncher],
        needs_copy: Callable[[str, Tensor], bool] = needs_copy,
    ) -> None:
        self.program: Program = program
        self.operand_names, self._needs_copy = list(operand_names), needs_copy
        self._prepare: Callable[[Program, dict[str, Tensor]], CallLauncher] = prepare
        self._runs: dict[Hashable, Run] = {}

    def named[Operand](self, operands: Sequence[Operand]) -> dict[str, Operand]:
        return named(self.operand_names, operands)

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        key = (
            matmul_precision(),
            *[(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT) for t in operands],
        )
        if (run := self._runs.get(key)) is None:
            if len(self._runs) >= REMEMBERED_CALLS:
                self._runs.clear()
            run = self._runs[key] = self._first_of_its_kind(self.named(operands))
        return run(operands)

    def _first_of_its_kind(self, tensors: dict[str, Tensor]) -> Run:
        copied = [self._needs_copy(*each) for each in tensors.items()]
        if not any(copied):
            return self._prepare(self.program, tensors).run

        def run_on_copies(operands: Sequence[Tensor]) -> list[Tensor]:
            dense = functools.partial(torch.clone, memory_format=torch.contiguous_format)
            return self.run([dense(t) if c else t for t, c in zip(operands, copied, strict=True)])

        return run_on_copies
