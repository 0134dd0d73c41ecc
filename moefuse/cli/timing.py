"""What a benchmark times besides its graphs: the host's work, and the card's ceilings."""

import time
from typing import NamedTuple

import torch

from moefuse.timing import Call, capture, race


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
