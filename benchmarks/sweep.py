"""Time a layer under many tactics, to check the default tiles and the planner's constants.

    python -m benchmarks.sweep results.json [--shapes qwen3 ...] [--tokens 1 8 ...]

Each candidate is the default tactic of one strategy with one thing changed.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from moefuse.cli.shapes import DEFAULT_SHAPES, DEFAULT_TOKENS, SHAPES, Shape
from moefuse.cli.timing import capture, race
from moefuse.ir.definition import moe_definition
from moefuse.ir.device import Device, describe
from moefuse.ir.formula import Formula, Step
from moefuse.ir.layout import Layouts
from moefuse.ir.options import Options
from moefuse.ir.plan import Plan
from moefuse.ir.spec import MoeSpec, Operands, Pairing
from moefuse.ir.strategy import Schedule
from moefuse.ir.tactic import Tactic, Tile
from moefuse.passes.planner import legal_strategies, make_plan
from moefuse.runtime.executor import Launcher, choose_kernels
from moefuse.runtime.loader import load
from moefuse.runtime.operands import layouts_of
from moefuse.runtime.tactics import default_tactic, fit, problems

SWIGLU = Formula(
    (
        Step("v0", "sigmoid", ("gate",)),
        Step("v1", "mul", ("gate", "v0")),
        Step("v2", "mul", ("v1", "up")),
    ),
    "v2",
)
# fmt: off
# (columns, depth, warps, unroll)
SLOT_UP = [(1, 2048, 4, 8), (1, 1024, 2, 8), (1, 1024, 4, 8), (2, 1024, 4, 8), (2, 512, 4, 16),
           (2, 2048, 8, 8), (4, 512, 4, 8)]
SLOT_DOWN = [(1, 1024, 4, 8), (2, 128, 2, 8), (2, 256, 4, 8), (2, 1024, 8, 8), (4, 256, 4, 8),
             (4, 256, 8, 8), (8, 256, 8, 8)]
SLOT_TRANSPOSED = [(16, 128, 4, 4), (16, 64, 8, 8), (16, 256, 8, 4), (32, 64, 4, 8), (64, 64, 4, 4)]
# (weight rows, depth, warps, stages)
THIN = [(64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 4, 3), (128, 64, 4, 4), (128, 64, 4, 3),
        (256, 64, 8, 3)]
WIDE = [(256, 64, 8, 4), (256, 64, 8, 3), (128, 64, 4, 3)]
# fmt: on


def spec_of(shape: Shape) -> MoeSpec:
    pairing = Pairing.INTERLEAVED if shape.transposed else Pairing.HALVES
    sizes = (shape.experts, shape.top_k, shape.hidden, shape.width, shape.hidden)
    return MoeSpec(*sizes, torch.bfloat16, torch.bfloat16, pairing, SWIGLU)


def weights_for(shape: Shape, device: str) -> dict[str, Tensor]:
    def stack(outputs: int, inputs: int) -> Tensor:
        sizes = (inputs, outputs) if shape.transposed else (outputs, inputs)
        data = torch.empty(shape.experts, *sizes, dtype=torch.bfloat16, device=device)
        data.normal_(0, inputs**-0.5)
        return data.mT if shape.transposed else data

    return {"up": stack(2 * shape.width, shape.hidden), "down": stack(shape.hidden, shape.width)}


def inputs_for(shape: Shape, tokens: int, device: str) -> dict[str, Tensor]:
    weights, ids = torch.rand(tokens, shape.experts, device=device).topk(shape.top_k)
    x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16, device=device)
    return {"x": x, "ids": ids, "weights": weights}


def layouts_for(shape: Shape) -> Layouts:
    return layouts_of(inputs_for(shape, 1, "meta") | weights_for(shape, "meta"))


def variations(plan: Plan, shape: Shape, tokens: int) -> Iterator[tuple[str, Tactic]]:
    layouts = layouts_for(shape)
    regime, gpu = plan.regime(tokens), plan.device
    default = default_tactic(plan.spec, layouts, regime, gpu, tokens, tf32=False)
    yield "default", default
    yield "launch", replace(default, dependent_launch=not default.dependent_launch)
    if regime.finalize == "scatter":
        return
    if regime.schedule is not Schedule.SLOT:
        yield "precount", replace(default, precount=not default.precount)
        for rows in {Schedule.THIN: (16, 32, 64), Schedule.WIDE: (64,)}[regime.schedule]:
            yield "rows", replace(default, rows=rows)
    for side, problem in zip(("up", "down"), problems(plan.spec, layouts, gpu), strict=True):
        if regime.schedule is Schedule.SLOT:
            sizes = SLOT_TRANSPOSED if shape.transposed else SLOT_UP if side == "up" else SLOT_DOWN
            tiles = [Tile(*each) for each in sizes]
        elif regime.schedule is Schedule.THIN:
            tiles = [Tile(*each, tma=tma) for each in THIN for tma in (False, True)]
            tiles.append(Tile(128, 64, 4, 4, tma=True, persistent=2 * gpu.processors))
            tiles += [
                Tile(*each, default.rows // 2, True) for each in THIN[3:] if default.rows > 16
            ]
        else:
            tiles = [Tile(*each, tail, True) for each in WIDE for tail in (0, 32)]
            tiles += [Tile(*each, 0, True, gpu.processors) for each in WIDE[:2]]
            tiles += [Tile(*WIDE[0], 64, True), Tile(*WIDE[2], 0, True, 2 * gpu.processors)]
        for tile in tiles:
            if regime.schedule is not Schedule.SLOT:
                tile = fit(tile, problem, default.rows, gpu)
            yield side, replace(default, **{side: tile})


def candidates(shape: Shape, tokens: int, gpu: Device) -> Iterator[tuple[Plan, str, Tactic]]:
    spec, rows = spec_of(shape), tokens * shape.top_k / shape.experts
    plausible = {Schedule.SLOT: tokens <= 8, Schedule.THIN: rows <= 128, Schedule.WIDE: rows >= 24}
    for schedule, finalize, _ in legal_strategies(spec, Options(deterministic=False)):
        if plausible[schedule]:
            plan = make_plan(spec, gpu, Options(False, schedule, finalize))
            for change, tactic in variations(plan, shape, tokens):
                yield plan, change, tactic


def compile_all(cells: list[tuple[str, int]], gpu: Device) -> None:
    """Fill Triton's cache from every core."""
    kernels = set()
    for name, tokens in cells:
        shape = SHAPES[name]
        layouts = layouts_for(shape)
        for plan, _, tactic in candidates(shape, tokens, gpu):
            kernels.update(choose_kernels(plan, layouts, gpu, tokens, tactic))
    print(f"compiling {len(kernels)} kernels", flush=True)
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(functools.partial(_compile, arch=gpu.arch), kernels, chunksize=1)


def _compile(kernel: tuple[str, str], arch: int) -> None:
    load(kernel, arch, None)


def time_cell(name: str, tokens: int, copies: list[dict[str, Tensor]], gpu: Device) -> list[dict]:
    shape, count = SHAPES[name], 16 if tokens <= 8 else 4 if tokens <= 512 else 2
    calls = [inputs_for(shape, tokens, "cuda") | copies[n % len(copies)] for n in range(count)]
    expected, results = moe_definition(spec_of(shape), Operands(**calls[0])).float(), []
    for plan, change, tactic in candidates(shape, tokens, gpu):
        launcher, regime = Launcher(plan, calls[0], tactic), plan.regime(tokens)
        error = (launcher(calls[0]).float() - expected).norm() / expected.norm()
        captured = capture([functools.partial(launcher, call) for call in calls])
        results.append(
            {
                "shape": name,
                "tokens": tokens,
                "strategy": f"{regime.schedule}/{regime.finalize}",
                "change": change,
                "tactic": asdict(tactic),
                "us": race({0: captured}, rounds=3, rest=1.0)[0],
                "error": error.item(),
            }
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=DEFAULT_SHAPES)
    parser.add_argument("--tokens", nargs="+", type=int, default=DEFAULT_TOKENS)
    arguments, gpu, results = parser.parse_args(), describe(torch.device("cuda")), []
    compile_all(list(itertools.product(arguments.shapes, arguments.tokens)), gpu)
    for name in arguments.shapes:
        copies = [weights_for(SHAPES[name], "cuda") for _ in range(4)]
        for tokens in arguments.tokens:
            results += (cell := time_cell(name, tokens, copies, gpu))
            arguments.results.write_text(json.dumps(results), encoding="utf-8")
            defaults = {
                row["strategy"]: round(row["us"], 1) for row in cell if row["change"] == "default"
            }
            best, worst = min(row["us"] for row in cell), max(row["error"] for row in cell)
            print(
                f"{name} T={tokens}: {defaults}, best {best:.1f} us, error {worst:.4f}", flush=True
            )


if __name__ == "__main__":
    main()
