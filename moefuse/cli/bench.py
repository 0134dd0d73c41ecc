"""`moefuse bench`: whole MoE layers through `torch.compile`, beside Inductor and the floor."""

import functools
import json
import multiprocessing
import os
import sys
import types
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.cli.timing import Call, Ceilings, capture, race, without_graph
from moefuse.cli.workload import Sample, Workload, run_block, run_experts
from moefuse.report import table_text

WEIGHT_COPIES = 4
DECODE_TOKENS = 8  # up to here, `batched_mm` can win and the host's time matters
TOLERANCE = 0.02


class Contender(NamedTuple):
    name: str
    backend: str
    per_size: bool  # else one compiled function is walked up through the sizes, as users do
    spelling: str = "grouped_mm"

    def runs_at(self, tokens: int) -> bool:
        return self.spelling == "grouped_mm" or tokens <= DECODE_TOKENS

    def compile(self) -> Callable[[Any, Tensor], Tensor]:
        # Dynamo keeps its graphs, and the sizes that it has seen, by code object.
        code = run_block.__code__.replace(co_name=self.name)
        options: dict[str, Any] = {
            "coordinate_descent_tuning": self.spelling == "batched_mm",
            "autotune_local_cache": False,  # choices made while workers share the GPU are noise
        }
        dynamic = False if self.per_size else None
        function = types.FunctionType(code, run_block.__globals__)
        return torch.compile(function, backend=self.backend, dynamic=dynamic, options=options)


CONTENDERS = [
    Contender("moefuse", "moefuse", per_size=False),
    Contender("inductor_dynamic", "inductor", per_size=False),
    Contender("inductor_grouped", "inductor", per_size=True),
    Contender("inductor_batched", "inductor", per_size=True, spelling="batched_mm"),
]


@torch.no_grad()
def _fill_caches(subject: str, contender: Contender, sizes: Sequence[int]) -> None:
    torch.compiler.reset()
    workload, compiled = Workload(subject, "even", copies=1), contender.compile()
    workload.spell(contender.spelling)
    for tokens in sizes:
        compiled(workload.blocks[0], workload.random_input(tokens))
    del workload
    torch.cuda.empty_cache()


def _compile_in_parallel(subjects: Sequence[str], sizes: Sequence[int]) -> None:
    jobs = [
        (subject, contender, group)
        for contender in reversed(CONTENDERS)
        for subject in subjects
        for group in ([[size] for size in sizes] if contender.per_size else [sizes[:2]])
        if contender.runs_at(group[0])
    ]
    workers = min(
        len(jobs), os.cpu_count() or 1, max(1, torch.cuda.mem_get_info()[0] // 2**30 // 6)
    )
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        # A job that fails here, for want of memory say, is compiled again when it is timed.
        for job in jobs:
            pool.submit(_fill_caches, *job)


def _error(actual: Sequence[Tensor], expected: Sequence[Tensor], share: float) -> float:
    """The relative error that this share of the tokens stay within."""
    ours, exact = (
        torch.cat([t.flatten(0, -2).float() for t in each]) for each in (actual, expected)
    )
    errors = (ours - exact).norm(dim=1) / exact.norm(dim=1)
    return errors.quantile(share, interpolation="lower").item()


def _time_cell(
    workload: Workload, walked: dict[Contender, Any], tokens: int, ceilings: Ceilings
) -> dict[str, Any]:
    samples = workload.samples(tokens, 32 if tokens <= DECODE_TOKENS else WEIGHT_COPIES)
    blocks, experts = zip(*map(workload.expected, samples[:WEIGHT_COPIES]), strict=True)
    graphs, errors, host = {}, {}, {}

    def enter(name: str, run: Callable[[Sample], Tensor], expected: Any, share: float) -> None:
        errors[name] = _error([run(sample) for sample in samples[:WEIGHT_COPIES]], expected, share)
        calls: list[Call] = [functools.partial(run, sample) for sample in samples]
        graphs[name] = capture(calls)
        if tokens <= DECODE_TOKENS:
            host[name] = without_graph(calls[0])

    for contender in CONTENDERS:
        if contender.runs_at(tokens):
            compiled = walked.get(contender) or contender.compile()
            workload.spell(contender.spelling)
            # A compiled router rounds differently, which sends a few tokens to other experts.
            enter(contender.name, lambda s, f=compiled: f(s.block, s.x), blocks, 0.9)  # type: ignore[misc]
    if workload.is_preset:
        enter("ops.moe", run_experts, experts, 1.0)
    times = race(graphs)
    floor = workload.floor(samples, ceilings)
    return {"tokens": tokens, "floor": floor, "us": times, "no_graph_us": host, "error": errors}


def _row(cell: dict[str, Any], times: dict[str, float]) -> list[str]:
    static = min(times.get(f"inductor_{form}", float("inf")) for form in ("grouped", "batched"))
    figures = [
        cell["floor"],
        static,
        times["inductor_dynamic"],
        times["moefuse"],
        times.get("ops.moe"),
    ]
    texts = ["" if us is None else f"{us:.{1 if us < 100 else 0}f}" for us in figures]
    return [cell["subject"], str(cell["tokens"]), *texts]


def bench(subjects: Sequence[str], sizes: Sequence[int], routing: str, path: Path | None) -> None:
    if not torch.cuda.is_available():
        raise ValueError("timings need a CUDA device, and torch sees none")
    if path and not path.parent.is_dir():
        raise ValueError(f"--json must be in a folder that exists, got {str(path)!r}")
    for subject in subjects:
        Workload(subject, routing, copies=0)  # a bad name fails here, ahead of the compiling
    print("Compiling ...", file=sys.stderr, flush=True)
    _compile_in_parallel(subjects, sizes)
    ceilings, cells = Ceilings.measure(), []
    results = {"device": torch.cuda.get_device_name(), "routing": routing, **ceilings._asdict()}
    for subject in subjects:
        torch.compiler.reset()
        torch.manual_seed(0)
        workload = Workload(subject, routing, WEIGHT_COPIES)
        walked = {each: each.compile() for each in CONTENDERS if not each.per_size}
        for tokens in sizes:
            print(f"Timing {subject} at {tokens} tokens ...", file=sys.stderr, flush=True)
            cells.append({"subject": subject, **_time_cell(workload, walked, tokens, ceilings)})
            if path:
                path.write_text(json.dumps({**results, "cells": cells}, indent=1), encoding="utf-8")
        del workload

    header = [
        "layer",
        "tokens",
        "floor",
        "Inductor, per size",
        "Inductor, walked",
        "moefuse",
        "ops.moe",
    ]
    rates = f"{ceilings.bytes_per_us / 1e6:.2f} TB/s, {ceilings.flops_per_us / 1e6:.0f} TFLOP/s"
    print(f"{results['device']} ({rates}), bf16, {routing} routing")
    for title, key in (("In a CUDA graph", "us"), ("Without a graph", "no_graph_us")):
        rows = [_row(cell, cell[key]) for cell in cells if cell[key]]
        print(f"\n{title}, µs per call:\n\n{table_text(header, rows)}")
    for cell in cells:
        for name, error in cell["error"].items():
            if not error < TOLERANCE:
                sys.exit(
                    f"{name} is off by {error:.3f} on {cell['subject']} at {cell['tokens']} tokens"
                )
