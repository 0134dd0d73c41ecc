"""`moefuse bench`: whole MoE layers through `torch.compile`, beside Inductor and the floor."""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.cli.plot import save_plot
from moefuse.cli.results import DIRECT, Cell, Results, print_results
from moefuse.cli.timing import Ceilings, without_graph
from moefuse.cli.workload import Sample, Workload, compile_apart, run_experts
from moefuse.ir.options import Options
from moefuse.timing import Call, capture, race

WEIGHT_COPIES = 4
DECODE_TOKENS = 8  # up to here, `batched_mm` can win and the host's time matters
TOLERANCE = 0.02


class Contender(NamedTuple):
    name: str
    backend: str | None  # None calls `ops.moe`
    per_size: bool = False  # else one compiled function is walked up through the sizes, as users do
    spelling: str = "grouped_mm"
    options: tuple[tuple[str, Any], ...] = ()

    def runs(self, workload: Workload, tokens: int) -> bool:
        if self.backend is None:
            return workload.is_preset
        return self.spelling == "grouped_mm" or tokens <= DECODE_TOKENS

    def compile(self) -> Callable[[Sample], Tensor]:
        if self.backend is None:
            return run_experts
        options: dict[str, Any] = {
            "coordinate_descent_tuning": self.spelling == "batched_mm",
            "autotune_local_cache": False,  # choices made while workers share the GPU are noise
            **dict(self.options),
        }
        dynamic = False if self.per_size else None
        compiled = compile_apart(self.name, self.backend, dynamic=dynamic, options=options)
        return lambda sample: compiled(sample.block, sample.x)


INDUCTOR = [
    Contender("inductor_grouped", "inductor", per_size=True),
    Contender("inductor_batched", "inductor", per_size=True, spelling="batched_mm"),
    Contender("inductor_dynamic", "inductor"),
]


def parse_setting(setting: str) -> tuple[tuple[str, Any], ...]:
    options: dict[str, Any] = {}
    for pair in setting.split(","):
        key, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"--option takes KEY=VALUE, or several with commas, got {setting!r}")
        options[key] = text
        with contextlib.suppress(json.JSONDecodeError):  # a word such as `triton` stays one
            options[key] = json.loads(text.lower())
    try:
        Options.parse(options)
    except TypeError as failure:
        raise ValueError(str(failure)) from None
    return tuple(options.items())


def contenders_for(settings: Sequence[str], inductor: bool) -> list[Contender]:
    return [
        *(INDUCTOR if inductor else []),
        Contender("moefuse", "moefuse"),
        *(Contender(each, "moefuse", options=parse_setting(each)) for each in settings),
        Contender(DIRECT, None),
    ]


@torch.no_grad()
def _fill_caches(subject: str, contender: Contender, sizes: Sequence[int]) -> None:
    torch.compiler.reset()
    workload, run = Workload(subject, "even", copies=1), contender.compile()
    for tokens in sizes:
        samples = workload.samples(tokens, 1)
        workload.spell(contender.spelling)
        run(samples.pop())
    del workload
    torch.cuda.empty_cache()


def _compile_in_parallel(
    outlines: dict[str, Workload], contenders: Sequence[Contender], sizes: Sequence[int]
) -> None:
    # A walk is the longest job, since moefuse compiles kernels for each range of sizes.
    jobs = [
        (subject, contender, group)
        for contender in reversed(contenders)
        for subject, outline in outlines.items()
        for group in ([[size] for size in sizes] if contender.per_size else [sizes])
        if contender.runs(outline, group[0])
    ]
    workers = min(
        len(jobs), os.cpu_count() or 1, max(1, torch.cuda.mem_get_info()[0] // 2**30 // 6)
    )
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        # A job that fails here, for want of memory say, is compiled again when it is timed.
        for job in jobs:
            pool.submit(_fill_caches, *job)


def token_error(actual: Sequence[Tensor], expected: Sequence[Tensor], share: float) -> float:
    """The relative error that this share of the tokens stay within."""
    ours, exact = (
        torch.cat([t.flatten(0, -2).float() for t in each]) for each in (actual, expected)
    )
    errors = (ours - exact).norm(dim=1) / exact.norm(dim=1)
    return errors.quantile(share, interpolation="lower").item()


def _time_layer(
    subject: str, results: Results, contenders: Sequence[Contender], sizes: Sequence[int]
) -> Iterator[Cell]:
    torch.compiler.reset()
    torch.manual_seed(0)
    workload = Workload(subject, results.routing, WEIGHT_COPIES)
    ceilings = Ceilings(results.bytes_per_us, results.flops_per_us)
    walked = {each: each.compile() for each in contenders if not each.per_size}
    for tokens in sizes:
        samples = workload.samples(tokens, 32 if tokens <= DECODE_TOKENS else WEIGHT_COPIES)
        blocks, experts = zip(*map(workload.expected, samples[:WEIGHT_COPIES]), strict=True)
        graphs, errors, host = {}, {}, {}
        for contender in (each for each in contenders if each.runs(workload, tokens)):
            run, name = walked.get(contender) or contender.compile(), contender.name
            workload.spell(contender.spelling)
            # A compiled router rounds differently, which sends a few tokens to other experts.
            expected, share = (blocks, 0.9) if contender.backend else (experts, 1.0)
            errors[name] = token_error(
                [run(each) for each in samples[:WEIGHT_COPIES]], expected, share
            )
            calls: list[Call] = [functools.partial(run, sample) for sample in samples]
            graphs[name] = capture(calls)
            if tokens <= DECODE_TOKENS:
                host[name] = without_graph(calls[0])
        yield Cell(subject, tokens, workload.floor(samples, ceilings), race(graphs), host, errors)


def _measure(
    subjects: Sequence[str],
    sizes: Sequence[int],
    routing: str,
    contenders: Sequence[Contender],
    path: Path | None,
) -> Results:
    if not torch.cuda.is_available():
        raise ValueError("timings need a CUDA device, and torch sees none")
    outlines = {subject: Workload(subject, routing, copies=0) for subject in subjects}
    print("Compiling ...", file=sys.stderr, flush=True)
    _compile_in_parallel(outlines, contenders, sizes)
    results = Results(torch.cuda.get_device_name(), routing, *Ceilings.measure())

    def cells() -> Iterator[Cell]:
        for subject in outlines:
            for cell in _time_layer(subject, results, contenders, sizes):
                results.cells.append(cell)
                if path:
                    results.save(path)
                yield cell

    print_results(results, cells(), subjects)
    return results


def _check_paths(json_path: Path | None, plot: Path | None) -> None:
    for flag, path in (("--json", json_path), ("--plot", plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} must be a file in a folder that exists, got {str(path)!r}")
    if plot and plot.suffix not in (".svg", ".png"):
        raise ValueError(f"--plot must end in .svg or .png, got {str(plot)!r}")


def bench(arguments: argparse.Namespace) -> None:
    _check_paths(arguments.json, arguments.plot)
    contenders = contenders_for(arguments.option, inductor=not arguments.no_inductor)
    if arguments.load:
        results = Results.load(arguments.load)
        print_results(results, results.cells, results.subjects)
        if arguments.json:
            results.save(arguments.json)
    else:
        subjects = [arguments.model] if arguments.model else arguments.shapes
        sizes = sorted(set(arguments.tokens))
        results = _measure(subjects, sizes, arguments.routing, contenders, arguments.json)
    if arguments.plot:
        save_plot(results, arguments.plot)
    for cell in results.cells:
        for name, error in cell.error.items():
            if not error < TOLERANCE:
                sys.exit(f"{name} is off by {error:.3f} on {cell.subject} at {cell.tokens} tokens")
