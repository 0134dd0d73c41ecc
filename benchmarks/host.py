"""Time for each call of an MoE block on one token with no CUDA graph, which the host decides.

python -m benchmarks.host [--shape NAME]
"""

import argparse
import copy
import functools
import statistics

import torch

import moefuse
from moefuse.cli.shapes import SHAPES
from moefuse.cli.timing import without_graph
from moefuse.cli.workload import Workload, run_block, run_experts
from moefuse.report import table_text


def one_kernel(block, x):
    return x + 1


def contenders(sample):
    block, x, routed = sample

    def twin(implementation):
        copied = copy.deepcopy(block, {id(each): each for each in block.parameters()})
        copied.experts.config._experts_implementation = implementation
        return copied

    calls = {
        "x + 1, compiled by Inductor": (torch.compile(one_kernel), block, x),
        "block, in a compiled function": (torch.compile(run_block, backend="moefuse"), block, x),
        "block, as a compiled module": (torch.compile(block, backend="moefuse"), x),
        "experts, ops.moe": (run_experts, sample),
        "experts, prepared": (moefuse.prepare(twin("grouped_mm")).experts, *routed),
        "experts, grouped_mm": (twin("grouped_mm").experts, *routed),
        "experts, batched_mm": (twin("batched_mm").experts, *routed),
    }
    return {name: functools.partial(*call) for name, call in calls.items()}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="qwen3")
    shape = parser.parse_args().shape
    calls = contenders(*Workload(shape, "even", copies=1).samples(1, 1))
    rounds = [{name: without_graph(call) for name, call in calls.items()} for _ in range(11)]
    rows = [
        [name, *(f"{pick(each[name] for each in rounds):.0f}" for pick in (statistics.median, min))]
        for name in calls
    ]
    print(f"{shape}, one token, on {torch.cuda.get_device_name()}")
    print(table_text(["", "median µs", "least"], rows))


if __name__ == "__main__":
    main()
