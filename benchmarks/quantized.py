"""An MoE block in formats of `moefuse.quantize`, beside the same block in bf16.

python -m benchmarks.quantized --shapes qwen3 gpt-oss --formats int4 fp8 --tokens 1 64 4096
"""

import argparse
import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import moefuse
from benchmarks.caches import fill_in_parallel
from moefuse.cli.bench import WEIGHT_COPIES, token_error
from moefuse.cli.results import Table
from moefuse.cli.shapes import DEFAULT_TOKENS, SHAPES
from moefuse.cli.timing import Ceilings
from moefuse.cli.workload import Sample, Workload, compile_apart
from moefuse.quantization.schemes import SCHEMES
from moefuse.timing import capture, race

DENSE = "bf16"
FORMATS = ["int8", "fp8-static", "fp8", "fp8-block", "int4", "nvfp4", "mxfp4"]


def tolerance(format: str) -> float:
    """Of a token's result against the dense block's. Rounding random weights costs about half."""
    return 0.02 if format == DENSE else 0.15 if SCHEMES[format].format.endswith("8") else 0.5


def build(workload: Workload, format: str) -> Any:
    workload.spell("grouped_mm")
    block = copy.deepcopy(workload.blocks[0])
    if format == DENSE:
        return moefuse.prepare(block)
    batches = [workload.random_input(512)] if SCHEMES[format].needs_calibration else None
    return moefuse.quantize(block, format, batches)


def floor(block: Any, samples: Sequence[Sample], ceilings: Ceilings) -> float:
    """The time to move the bytes, with those of the scales."""

    def size(module: Any) -> int:
        return sum(each.nbytes for each in module.state_dict().values() if torch.is_tensor(each))

    hit = sum(len(sample.routed[1].unique()) for sample in samples) / len(samples)
    unread = size(block.experts) * (1 - hit / len(samples[0].block.experts.down_proj))
    return (size(block) - unread + 2 * samples[0].x.nbytes) / ceilings.bytes_per_us


@torch.no_grad()
def fill_caches(shape: str, format: str, sizes: Sequence[int]) -> None:
    workload = Workload(shape, "even", copies=1)
    block, run = build(workload, format), compile_apart(format)
    for tokens in sizes:
        run(block, workload.random_input(tokens))


@torch.no_grad()
def time_shape(shape: str, formats: Sequence[str], sizes: Sequence[int], table: Table) -> None:
    torch.compiler.reset()
    workload, ceilings = Workload(shape, "even", copies=1), Ceilings.measure()
    built = {format: build(workload, format) for format in formats}
    blocks = {key: [copy.deepcopy(b) for _ in range(WEIGHT_COPIES)] for key, b in built.items()}
    runs = {format: compile_apart(format) for format in formats}
    for tokens in sizes:
        samples = workload.samples(tokens, 32 if tokens <= 8 else 4)
        expected: list[Tensor] = [workload.expected(sample)[0] for sample in samples[:2]]
        graphs, pool = {}, torch.cuda.graph_pool_handle()
        for format, run in runs.items():
            calls = [
                functools.partial(run, blocks[format][n % WEIGHT_COPIES], sample.x)
                for n, sample in enumerate(samples)
            ]
            error = token_error([call() for call in calls[:2]], expected, 0.5)
            if not error < tolerance(format):
                raise SystemExit(f"{format} is off by {error:.3f} on {shape} at {tokens} tokens")
            graphs[format] = capture(calls, pool)
        times = race(graphs, rest=0.5)
        cells = [f"{times[f]:.1f} ({floor(built[f], samples, ceilings):.1f})" for f in formats]
        print(table.row([shape, str(tokens), *cells]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3", "gpt-oss"])
    parser.add_argument("--formats", nargs="+", choices=SCHEMES, default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=DEFAULT_TOKENS)
    arguments = parser.parse_args()
    formats = [DENSE, *arguments.formats]
    fill_in_parallel(fill_caches, arguments.shapes, formats, arguments.tokens)
    table = Table(["Layer", "Tokens", *formats], arguments.shapes)
    print(f"{torch.cuda.get_device_name()}, µs for each call (and for its bytes)\n\n{table.head()}")
    for shape in arguments.shapes:
        time_shape(shape, formats, arguments.tokens, table)


if __name__ == "__main__":
    main()
