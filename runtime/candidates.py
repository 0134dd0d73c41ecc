"""The tactics that the profiler tries. No other is taken from the table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from moefuse.ir.linear import LinearTactic
from moefuse.ir.plan import Stage
from moefuse.ir.strategy import Schedule
from moefuse.ir.tactic import Tactic, Tile
from moefuse.runtime import cooperative, hopper
from moefuse.runtime.case import Case
from moefuse.runtime.linear_tactics import LinearCase, linear_choices
from moefuse.runtime.tactics import (
    MANY_SLOTS,
    Problem,
    deepest_needed,
    fit,
    may_persist,
    problems,
    quantized_tile,
    slot_tiles,
)

# fmt: off
# (columns, depth, warps, unroll)
SLOT_UP = [(1, 1024, 4, 8), (1, 1024, 2, 8), (1, 2048, 4, 8), (2, 1024, 4, 8), (2, 512, 4, 16),
           (4, 512, 4, 8)]
SLOT_DOWN = [(2, 256, 4, 8), (1, 1024, 4, 8), (2, 128, 2, 8), (2, 1024, 8, 8), (4, 256, 4, 8),
             (8, 256, 8, 8)]
SLOT_TRANSPOSED = [(16, 128, 4, 4), (16, 64, 8, 8), (16, 256, 8, 4), (32, 64, 4, 8), (64, 64, 4, 4)]
SLOT_CODES = [(2, 1024, 1, 2), (2, 512, 1, 4), (4, 1024, 2, 2), (4, 1024, 4, 2), (2, 256, 1, 4),
              (4, 256, 2, 4), (2, 128, 1, 8)]
# (weight rows, depth, warps, stages)
THIN = [(64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 4, 3), (128, 64, 4, 4), (128, 64, 4, 3)]
WIDE = [(256, 64, 8, 4), (256, 64, 8, 3), (128, 64, 8, 3), (128, 64, 4, 3)]
THIN_CODES = [(64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 4, 3), (256, 128, 8, 3)]
WIDE_CODES = [(128, 128, 8, 4), (128, 64, 8, 4), (256, 128, 8, 3), (256, 64, 8, 3)]
FLOAT32 = [(64, 32, 4, 3), (64, 32, 8, 3), (128, 32, 4, 3), (128, 32, 8, 3), (64, 64, 4, 3)]
# fmt: on


AnyCase = Case | LinearCase
AnyTactic = Tactic | LinearTactic


class Family[Chosen: AnyTactic](NamedTuple):
    """Tactics that differ from `base` only in some fields. Any mix of the choices is legal."""

    base: Chosen
    choices: Mapping[str, Sequence[Any]]  # by field, in the order in which to search them

    def varied(self, tactic: Chosen, field: str) -> list[Chosen]:
        return [replace(tactic, **{field: each}) for each in dict.fromkeys(self.choices[field])]

    def start(self, default: Chosen) -> Chosen:
        return default if self.holds(default) else self.base

    def variations(self, default: Chosen) -> list[Chosen]:
        """The start with one field changed. Together they have every choice."""
        start = self.start(default)
        return list(dict.fromkeys(t for f in self.choices for t in self.varied(start, f)))

    def holds(self, tactic: Chosen) -> bool:
        chosen = {field: getattr(tactic, field) for field in self.choices}
        is_offered = all(value in self.choices[field] for field, value in chosen.items())
        return is_offered and tactic == replace(self.base, **chosen)


def _launches(case: Case) -> list[bool]:
    return [True, False] if case.gpu.has_dependent_launch else [False]


def _triton_slot(case: Case, up: Problem, down: Problem) -> Iterator[Family]:
    if case.regime.schedule is not Schedule.SLOT:
        return

    def tiles(sizes: list[tuple[int, int, int, int]], problem: Problem) -> list[Tile]:
        sizes = SLOT_TRANSPOSED if problem.transposed else SLOT_CODES if problem.format else sizes
        return [deepest_needed(Tile(*each), problem) for each in sizes]

    first, second = slot_tiles(up, down, case.plan.spec.top_k, case.gpu)
    yield Family(
        Tactic(first, second, dependent_launch=case.gpu.has_dependent_launch),
        {
            "up": [first, *tiles(SLOT_UP, up)],
            "down": [second, *tiles(SLOT_DOWN, down)],
            "dependent_launch": _launches(case),
        },
    )


def _cuda_slot(case: Case, up: Problem, down: Problem) -> Iterator[Family]:
    """One family for each size of block, because both projections share that."""
    if not case.may_be_cooperative:
        return
    given = (case.plan.spec, case.layouts, case.gpu, case.tokens)
    for warps in (cooperative.WARPS, 2 * cooperative.WARPS):
        base = cooperative.own_tactic(*given, warps)
        cuts = [cooperative.own_tactic(*given, warps, rounds).up for rounds in (1, 2, 3)]
        yield Family(
            base,
            {
                "up": [base.up, *cuts, *cooperative.other_steps(base.up)],
                "down": [base.down, *cooperative.other_steps(base.down)],
                "dependent_launch": _launches(case),
            },
        )


def _grouped_gemm_tiles(case: Case, problem: Problem, rows: int, persists: bool) -> list[Tile]:
    if problem.itemsize == 4:
        tiles = [Tile(*each) for each in FLOAT32]
    elif problem.format:
        sizes = THIN_CODES if case.regime.schedule is Schedule.THIN else WIDE_CODES
        if problem.rescales:  # each sum takes two registers
            sizes = [each for each in sizes if rows * each[0] <= 64 * 32 * each[2]]
        tiles = [quantized_tile(problem, rows), *(Tile(*each) for each in sizes)]
    elif case.regime.schedule is Schedule.THIN:
        tiles = [Tile(*each, tma=rows == 64) for each in THIN]
    else:
        tiles = [Tile(*each, tail=tail, tma=True) for each in WIDE for tail in (32, 0)]
        if persists:
            tiles += [Tile(*each, tma=True, persistent=case.gpu.processors) for each in WIDE[:2]]
    return [fit(tile, problem, rows, case.gpu) for tile in tiles]


def _triton_tiled(case: Case, up: Problem, down: Problem) -> Iterator[Family]:
    """One family for each height of tile, because both projections share that."""
    heights = {
        Schedule.SLOT: (),
        Schedule.THIN: (16, 32, 64),
        Schedule.WIDE: (128,) if up.itemsize == 2 and not up.format else (64, 128),
    }
    many = case.tokens * case.plan.spec.top_k > MANY_SLOTS
    dependent = case.gpu.has_dependent_launch and not many
    adapted = case.plan.spec.lora_lanes(down=True)
    for rows in heights[case.regime.schedule]:
        first = _grouped_gemm_tiles(case, up, rows, False)
        second = _grouped_gemm_tiles(
            case, down, rows, may_persist(down, case.regime) and not adapted
        )
        yield Family(
            Tactic(first[0], second[0], rows, dependent, precount=many, tf32=case.tf32),
            {
                "up": first,
                "down": second,
                "dependent_launch": _launches(case),
                "precount": [False, True],
            },
        )


def _cuda_tiled(case: Case, up: Problem, down: Problem) -> Iterator[Family]:
    if not case.suits_hopper_gemm:
        return
    spec, regime = case.plan.spec, case.regime
    base = hopper.own_tactic(spec, regime, case.gpu, case.tokens)
    first, second = (hopper.tiles(spec, regime, s, case.gpu) for s in (Stage.UP, Stage.DOWN))
    yield Family(
        base,
        {
            "up": [base.up, *first],
            "down": [base.down, *second],
            "dependent_launch": _launches(case),
            "precount": [False, True],
        },
    )


# Each gives the families of its kind that are legal in a case, and none if it does not apply.
SOURCES: list[Callable[[Case, Problem, Problem], Iterator[Family]]] = [
    _triton_slot,
    _cuda_slot,
    _triton_tiled,
    _cuda_tiled,
]


def _with_shrinks(family: Family, case: Case) -> Family:
    if not (shrinks := case.shrinks):
        return family
    return Family(replace(family.base, shrink=shrinks[0]), {**family.choices, "shrink": shrinks})


def families(case: AnyCase) -> list[Family]:
    if isinstance(case, LinearCase):
        return [Family(*each) for each in linear_choices(case)]
    if case.has_fixed_tiles:
        return []
    options = case.plan.options
    # The two languages round an activation differently.
    target = case.default.target if options.batch_invariant else options.target
    up, down = problems(case.plan.spec, case.layouts, case.regime, case.gpu)
    found = (family for source in SOURCES for family in source(case, up, down))
    return [_with_shrinks(each, case) for each in found if target in (None, each.base.target)]
