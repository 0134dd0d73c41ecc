"""Timing on a GPU."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from moefuse.torch_internals import occupy_gpu

Call = Callable[[], object]
Key = TypeVar("Key")


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int

    def microseconds(self) -> float:
        """For each call, in one replay."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        occupy_gpu(cycles=200_000)  # so that the time to launch the graph is not counted
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end) / self.calls


def capture(calls: Sequence[Call]) -> Captured:
    for call in calls[:4]:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    graph.replay()
    return Captured(graph, len(calls))


def race(
    contenders: Mapping[Key, Captured], rounds: int = 9, rest: float = 0.0
) -> dict[Key, float]:
    """Median times. Contenders take turns, because the card slows as it heats.

    After each replay the card idles for `rest` times as long as the replay took.
    """
    times: dict[Key, list[float]] = {key: [] for key in contenders}
    for _ in range(rounds):
        for key, captured in contenders.items():
            times[key].append(captured.microseconds())
            time.sleep(rest * times[key][-1] * captured.calls / 1e6)
    return {key: statistics.median(samples) for key, samples in times.items()}


def without_graph(call: Call, repeats: int = 200) -> float:
    """Microseconds for each of many calls in a row, with the host's work included."""
    call()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - began) / repeats


class Ceilings(NamedTuple):
    bytes_per_us: float
    flops_per_us: float

    @staticmethod
    def measure() -> "Ceilings":
        memory = torch.randn(2**29, device="cuda")
        size = 8192
        a, b = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
        times = race(
            {"read": capture([memory.sum] * 4), "multiply": capture([lambda: a @ b.T] * 4)}
        )
        return Ceilings(memory.nbytes / times["read"], 2 * size**3 / times["multiply"])
