"""What the entry kernels over draft trees have in common."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from moefuse.codegen.decoding.call import StepCall
from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import Entry
from moefuse.codegen.printer import call as print_call
from moefuse.ir.sizes import power_of_two

LANES_PER_WARP = 128
REQUESTS_PER_WARP = 512
MAX_WARPS = 8


def tensors(call: StepCall, entry: Entry, names: Iterable[str]) -> dict[str, str | None]:
    return {name: call.tensor(entry, name) for name in names}


def result_names(call: StepCall) -> list[str]:
    return list(call.step.results(defaultdict(lambda: 1)))


def trees(call: StepCall, entry: Entry, paths: str) -> str:
    return print_call(
        "Trees",
        paths=call.tensor(entry, paths),
        batch=call.number(entry, "B"),
        batch_lanes=call.batch,
        nodes=call.size["D"],
        columns=call.size["P"],
    )


def path_lanes(call: StepCall, columns: int) -> int:
    return power_of_two(call.size["D"]) * power_of_two(columns)


def bound(
    call: StepCall,
    entry: Entry,
    body: str,
    arguments: dict[str, Any],
    lanes: int,
    result: str,
    grid: str = "tokens",
) -> Kernel:
    """The kernel that calls `body`, whose largest tile has so many `lanes`."""
    text = print_call(body, **arguments, dependent_launch=call.gpu.has_dependent_launch)
    warps = min(
        power_of_two(max(1, lanes // LANES_PER_WARP, call.batch // REQUESTS_PER_WARP)), MAX_WARPS
    )
    return call.finish(entry, text, grid=grid, warps=warps, result=result)
