"""Peak memory and time of one compiled MoE block, under limits on its workspace.

python -m benchmarks.memory [--shape NAME] [--tokens N] [--limits MIB ...]
"""

import argparse
import functools

import torch

from moefuse.cli.shapes import SHAPES
from moefuse.cli.workload import Workload, run_block
from moefuse.report import table_text
from moefuse.timing import capture, race

MIB = 2**20


def peak_bytes(call):
    """Beyond what was held before the call. The result is a part of it."""
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="qwen3")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--limits", type=int, nargs="*", default=[512, 256, 128])
    arguments = parser.parse_args()
    workload = Workload(arguments.shape, "even", copies=1)
    (sample,) = workload.samples(arguments.tokens, 1)
    expected = workload.expected(sample)[0].float()
    settings = {"Inductor, grouped_mm": {}, "moefuse": {"backend": "moefuse"}}
    for limit in arguments.limits:
        options = {"max_workspace_bytes": limit * MIB}
        settings[f"moefuse, {limit} MiB"] = {"backend": "moefuse", "options": options}
    rows, graphs = {}, {}
    for name, keywords in settings.items():
        call = functools.partial(torch.compile(run_block, **keywords), sample.block, sample.x)
        error = (call() - expected).norm() / expected.norm()
        rows[name] = [name, f"{peak_bytes(call) / MIB:,.0f}", f"{error:.4f}"]
        graphs[name] = capture([call] * 2)
    for name, microseconds in race(graphs, rest=1.0).items():
        rows[name].append(f"{microseconds:,.0f}")
    print(f"{arguments.shape}, {arguments.tokens} tokens, on {torch.cuda.get_device_name()}")
    print(table_text(["", "peak extra MiB", "error", "µs"], rows.values()))


if __name__ == "__main__":
    main()
