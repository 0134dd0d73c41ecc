"""Default tiles, from the shape of the work and the size of the GPU."""

from dataclasses import replace
from typing import NamedTuple

import torch

from moefuse.ir.device import Device
from moefuse.ir.layout import ALIGNMENT, Layouts
from moefuse.ir.plan import Schedule
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import MoeSpec, Pairing
from moefuse.ir.tactic import Tactic, Tile

PRECOUNT_SLOTS = 4096


class Problem(NamedTuple):
    """One projection, as the heuristics see it."""

    columns: int
    depth: int
    inputs: int  # weight rows behind each column
    itemsize: int
    transposed: bool
    tma: bool


def _problems(spec: MoeSpec, layouts: Layouts, gpu: Device) -> tuple[Problem, Problem]:
    def problem(names: list[str], columns: int, depth: int, pairing: Pairing) -> Problem:
        stacks = [layouts[name] for name in names if name in layouts]
        transposed = stacks[0].transposed
        tma = (
            gpu.has_tma
            and spec.dtype is not torch.float32
            and all(stack.suits_tma(1 if transposed else 2) for stack in stacks)
            and not (transposed and pairing is Pairing.HALVES)
        )
        return Problem(columns, depth, pairing.projections, spec.dtype.itemsize, transposed, tma)

    return (
        problem(["up", "gate"], spec.width, spec.hidden, spec.pairing),
        problem(["down"], spec.out_features, spec.width, Pairing.NONE),
    )


def _slot_tile(problem: Problem, lanes: int) -> Tile:
    if problem.transposed:
        return Tile(min(32, power_of_two(problem.columns)), max(1, 128 // lanes), 4, 4)
    depth = min(power_of_two(problem.depth), max(64, 2048 // (lanes * problem.inputs)))
    columns = max(1, 4096 // (depth * lanes * problem.inputs))
    return Tile(min(columns, power_of_two(problem.columns)), depth, 4, 8)


def _fit(tile: Tile, problem: Problem, rows: int, gpu: Device) -> Tile:
    columns = max(16, min(tile.columns // problem.inputs, power_of_two(problem.columns)))
    depth = max(16, min(tile.depth, power_of_two(problem.depth)))
    return replace(tile, columns=columns, depth=depth)


def default_tactic(
    spec: MoeSpec, layouts: Layouts, schedule: Schedule, gpu: Device, tokens: int, tf32: bool
) -> Tactic:
    up, down = _problems(spec, layouts, gpu)
    dependent = gpu.has_dependent_launch
    if schedule is Schedule.SLOT:
        tiles = _slot_tile(up, 1), _slot_tile(down, power_of_two(spec.top_k))
        return Tactic(*tiles, dependent_launch=dependent)
    if schedule is Schedule.THIN:
        rows, first = 16, Tile(64, 128, 4, 4)
        second = first
    else:
        rows, first = 128, Tile(256, 64, 8, 4, tail=32, tma=up.tma)
        ok = down.tma and all(n * down.itemsize % ALIGNMENT == 0 for n in down[:2])
        second = Tile(256, 64, 8, 4, tma=ok, persistent=gpu.processors * ok)
    precount = tokens * spec.top_k > PRECOUNT_SLOTS
    return Tactic(
        _fit(first, up, rows, gpu), _fit(second, down, rows, gpu), rows, dependent, precount, tf32
    )
