"""Capturing a round of decoding as one CUDA graph."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch

from moefuse.torch_internals import own_cublas_workspace


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """It might destroy another CUDA graph, which is forbidden during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture[Result](
    work: Callable[[], Result], device: torch.device
) -> Callable[[], Result] | None:
    """Record work that has run before, and do not run it. Each replay overwrites the result."""
    if device.type != "cuda":
        return None
    graph = torch.cuda.CUDAGraph()
    try:
        with (
            torch.cuda.device(device),
            _no_collection(),
            own_cublas_workspace(),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            result = work()
    except RuntimeError as failure:
        failure.add_note("moefuse.speculate captures no CUDA graph with disable_compile=True.")
        raise

    def replay() -> Result:
        graph.replay()
        return result

    return replay
