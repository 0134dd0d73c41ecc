"""Timing calls on a GPU, as CUDA graphs."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from moefuse.torch_internals import occupy_gpu

Call = Callable[[], object]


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


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """torch's own belongs to the GPU of the first capture."""
    return torch.cuda.Stream(device_index)


def capture(calls: Sequence[Call], pool: Any = None) -> Captured:
    """Graphs with one `pool` share their memory, so a replay overwrites the others' results."""
    for call in calls[:4]:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, _capture_stream(torch.cuda.current_device())):
        for call in calls:
            call()
    graph.replay()
    return Captured(graph, len(calls))


def race[Key](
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
