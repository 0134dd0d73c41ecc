"""`tune`: from the layers that a call fuses to entries of the tactic table."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from torch.fx import Node

from moefuse.codegen.launch import Kernel
from moefuse.inspection import explain
from moefuse.ir import files
from moefuse.ir.device import describe
from moefuse.ir.linear import LinearPlan
from moefuse.ir.plan import Plan
from moefuse.passes.findings import Finding
from moefuse.passes.lora.planner import plan_linear
from moefuse.passes.nodes import value_of
from moefuse.passes.planner import make_plan, with_router
from moefuse.plan_files import call_layouts, linear_case
from moefuse.runtime import table
from moefuse.runtime.candidates import AnyCase, families
from moefuse.runtime.case import Case
from moefuse.runtime.linear_tactics import LinearCase
from moefuse.runtime.loader import interpreting
from moefuse.runtime.operator import reload_tactics
from moefuse.torch_internals import tree_leaves
from moefuse.tuning.compiling import Compilers
from moefuse.tuning.results import Entry, Tuning
from moefuse.tuning.samples import Samples
from moefuse.tuning.search import search
from moefuse.tuning.trials import Trials, kernels_of, own_default


class Job(NamedTuple):
    layer: str
    device: torch.device
    case: AnyCase

    @property
    def subject(self) -> tuple[Any, ...]:
        """All but the token count."""
        return self.device, self.case.plan, self.case.layouts


def require_gpu() -> None:
    if not torch.cuda.is_available() or interpreting():
        raise ValueError("tuning times kernels, so it needs a CUDA device and no TRITON_INTERPRET")
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("tuning cannot run while a CUDA graph is being captured: tune first")


def _gpu_for(device: torch.device) -> torch.device:
    return device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def _linear_cases(
    call: Node, device: torch.device, tokens: Sequence[int] | None
) -> list[LinearCase]:
    traced = linear_case(call)
    options = traced.plan.options
    plan = plan_linear(traced.plan.spec, describe(device, options.arch), options)
    counts = sorted(tokens or [max(1, traced.tokens)])
    return [LinearCase(plan, traced.layouts, describe(device), count) for count in counts]


def _jobs(finding: Finding, tokens: Sequence[int] | None) -> Iterator[Job]:
    traced, call = finding.plan, finding.node
    if not isinstance(traced, Plan | LinearPlan):
        return  # a step of decoding has no tactics
    assert call
    device = _gpu_for(tree_leaves(value_of(call))[0].device)
    if isinstance(traced, LinearPlan):
        cases = _linear_cases(call, device, tokens)
        # A norm multiplies the weight by a factor, whatever the batch.
        cases += [case for norm in finding.norms for case in _linear_cases(norm, device, None)]
        yield from (Job(finding.source, device, case) for case in cases)
        return
    layouts, traced_tokens = call_layouts(traced, call)
    # A model on the meta device was planned for a datasheet, and its runs will be for this card.
    planned_for, transposed = describe(device, traced.options.arch), layouts["up"].strides[2] != 1
    plan = make_plan(traced.spec, planned_for, traced.options, transposed)
    plan = with_router(plan, traced.wiring) if traced.wiring else plan
    for count in sorted(map(plan.at_once, tokens or [max(1, traced_tokens)])):
        yield Job(finding.source, device, Case(plan, layouts, describe(device), count))


def _obstacle(case: AnyCase) -> str:
    try:
        files.check_replaceable(table.path_of(case), table.TABLE_FORMAT)
    except files.NewerFormat as newer:
        return f"kept: {newer}"
    return "" if families(case) else "the options leave no other tactic"


def _first_kernels(case: AnyCase) -> list[Kernel]:
    """Nearly all that a search will ask for, since a kernel depends on few fields of a tactic."""
    default = own_default(case)
    tactics = [each for family in families(case) for each in family.variations(default)]
    return kernels_of(case, [default, *tactics])


def _tune_case(entry: Entry, case: AnyCase, samples: Samples, compilers: Compilers) -> Entry:
    trials = Trials(case, samples.calls(case.tokens), compilers)
    tactic, default_us, best_us = search(own_default(case), families(case), trials.race)
    table.store(case, tactic, dict(tokens=case.tokens, default_us=default_us, best_us=best_us))
    reload_tactics()
    counts: dict[str, Any] = dict(timed=len(trials.admitted), skipped=(*trials.skipped.values(),))
    return dataclasses.replace(
        entry, tactic=tactic, default_us=default_us, best_us=best_us, **counts
    )


def _entry(job: Job) -> Entry:
    case = job.case
    path, note = table.path_of(case), _obstacle(case)
    schedule = case.default.base if isinstance(case, LinearCase) else case.regime.schedule
    return Entry(job.layer, case.tokens, schedule, path, note=note)


def _tune_layer(jobs: list[Job], compilers: Compilers, progress: Progress) -> Iterator[Entry]:
    """The jobs differ only in their token counts."""
    entries = [(_entry(job), job.case) for job in jobs]
    (layer, device, first), cases = jobs[0], [case for entry, case in entries if not entry.note]
    kernels = {kernel for case in cases for kernel in _first_kernels(case)}
    task = progress.add_task(f"compiling {escape(layer)}", total=len(kernels))
    compilers.compile(kernels, first.gpu, functools.partial(progress.advance, task))
    samples = Samples(first.plan, first.layouts, device)
    for entry, case in progress.track(entries, description=f"timing {escape(layer)}"):
        yield entry if entry.note else _tune_case(entry, case, samples, compilers)


def tune_layers(layers: Iterable[Finding], tokens: Sequence[int] | None) -> Tuning:
    """Layers and token counts that share an entry of the table are timed once."""
    unique: dict[Path, Job] = {}
    for job in (job for finding in layers for job in _jobs(finding, tokens)):
        unique.setdefault(table.path_of(job.case), job)
    if not unique:
        raise ValueError(
            "no layer of experts was fused, and no LoRA branch, so nothing can be tuned: "
            "explain says why"
        )
    table.folder().mkdir(parents=True, exist_ok=True)  # fail before the work, if at all
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    entries: list[Entry] = []
    with (
        contextlib.closing(Compilers()) as compilers,
        Progress(*columns, console=Console(stderr=True), transient=True) as progress,
    ):
        for (device, *_), jobs in itertools.groupby(unique.values(), lambda job: job.subject):
            with torch.cuda.device(device.index):
                entries += _tune_layer(list(jobs), compilers, progress)
    return Tuning(entries, table.folder())


def tune(
    model_or_fn: Callable[..., Any],
    /,
    *args: Any,
    tokens: Sequence[int] | None = None,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Tuning:
    """Time candidate tactics for each layer that this call fuses, and store the winners.

    The model is called once, as by `explain`, and may be on the meta device. The timing runs on
    random tensors with its layouts, at each count of `tokens`, or else at that of the call.
    """
    is_list = isinstance(tokens, Sequence) and len(tokens) > 0
    if tokens is not None and not (is_list and all(type(n) is int and n > 0 for n in tokens)):
        raise ValueError(f"tokens must be a list of positive integers, got {tokens!r}")
    require_gpu()
    with torch.no_grad():
        return tune_layers(explain(model_or_fn, *args, options=options, **kwargs).fused, tokens)
