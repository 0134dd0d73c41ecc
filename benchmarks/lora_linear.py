"""Time a linear layer with LoRA in a CUDA graph: with a pool of adapters, and with one of PEFT's.

python -m benchmarks.lora_linear [--only pool | --only peft]
"""

import argparse
import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.nn.functional import linear

from moefuse.ir.device import describe
from moefuse.ir.linear import LinearBranch, LinearSpec
from moefuse.ir.options import Options
from moefuse.ops import LowRank, lora_linear
from moefuse.passes.lora.planner import plan_linear
from moefuse.report import table_text
from moefuse.runtime.linear import linear_kernels
from moefuse.runtime.linear_tactics import LinearCase
from moefuse.runtime.operands import layouts_of
from moefuse.runtime.table import tactic_for
from moefuse.timing import capture, race
from moefuse.tuning.compiling import Compilers

COPIES = 8  # of the weights, which take turns so that L2 never holds them
DECODE_TOKENS = 256
SCALE = 2.0
DTYPE = torch.bfloat16
TOKENS = (1, 64, 512, 4096)
# Inputs, outputs, adapters, rank, and token counts. No default was chosen by the second.
POOLS = [(4096, 4096, 16, 16, TOKENS), (2880, 5120, 6, 24, (3, 37, 200, 1500))]
PEFT_WIDTH, PEFT_RANK = 4096, 16


def normal(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(0, shape[-1] ** -0.5)


def kernels_for(weight, a, b, counts):
    outputs, inputs = weight.shape
    branch = LinearBranch(a.shape[-2], a.dtype, b.dtype, SCALE)
    spec = LinearSpec(inputs, outputs, *[DTYPE] * 3, (branch,), len(a) if a.dim() == 3 else None)
    ids = {"ids": torch.empty(0, dtype=torch.int64)} if spec.adapters else {}
    layouts = layouts_of(dict(x=weight, weight=weight, **ids, lora0_a=a, lora0_b=b))
    plan = plan_linear(spec, gpu := describe(weight.device), Options())
    cases = [LinearCase(plan, layouts, gpu, tokens) for tokens in counts]
    return [kernel for case in cases for kernel in linear_kernels(case, tactic_for(case))]


def timed(contenders, samples, expected):
    """Each contender's cell. All but the base are checked against `expected`, on one sample."""
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    for name, run in contenders.items():
        if name != "base alone":
            error = (run(*samples[0]).float() - expected).norm() / expected.norm()
            assert error < 0.01, f"{name} is off by {error:.3g}"
        graphs[name] = capture([functools.partial(run, *sample) for sample in samples], pool)
    return [f"{time:.1f}" for time in race(graphs, rest=1).values()]


def by_gathering(x, ids, weight, a, b):
    shrunk = torch.bmm(a[ids], x[:, :, None])
    return torch.baddbmm(linear(x, weight)[:, :, None], b[ids], shrunk, alpha=SCALE)[:, :, 0]


def by_masking(x, ids, weight, a, b):
    shrunk = linear(x, a.flatten(0, 1)).unflatten(1, a.shape[:2])
    shrunk = shrunk * (ids[:, None] == torch.arange(len(a), device=x.device))[:, :, None]
    return linear(x, weight).addmm_(shrunk.flatten(1), b.mT.flatten(0, 1), alpha=SCALE)


def fused(x, ids, weight, a, b):
    return lora_linear(x, weight, lora=LowRank(a, b, SCALE), adapter_ids=ids)


def assignment(tokens, adapters, mixed):
    """As in decoding, or as in a prefill with one request for each adapter."""
    if mixed:
        return torch.randint(adapters, (tokens,), device="cuda")
    return torch.arange(tokens, device="cuda") * adapters // tokens


def time_pool(layers, counts):
    contenders = {
        "base alone": lambda x, ids, weight, a, b: linear(x, weight),
        "torch, gathered": by_gathering,
        "torch, masked": by_masking,
        "moefuse": fused,
    }
    weight, a, b = layers[0]
    rows = []
    for tokens, mixed in itertools.product(counts, (True, False)):
        if not mixed and tokens <= DECODE_TOKENS:
            continue
        samples = [
            (normal(tokens, weight.shape[1]), assignment(tokens, len(a), mixed), *each)
            for each in layers
        ]
        x, ids = samples[0][:2]
        expected = by_masking(x.float(), ids, weight.float(), a.float(), b.float())
        rows.append(
            [f"{tokens}{'' if mixed else ', in requests'}", *timed(contenders, samples, expected)]
        )
    print(f"\n{weight.shape[1]} -> {len(weight)}, {len(a)} adapters of rank {a.shape[1]}, in us")
    print(table_text(["tokens", *contenders], rows), flush=True)


def peft_layers():
    """With PEFT's default of fp32 factors."""
    import peft

    config = peft.LoraConfig(r=PEFT_RANK, lora_alpha=SCALE * PEFT_RANK, target_modules=r"\d+")
    made = dict(bias=False, dtype=DTYPE, device="cuda")
    layers = nn.Sequential(*[nn.Linear(PEFT_WIDTH, PEFT_WIDTH, **made) for _ in range(COPIES)])
    peft.get_peft_model(layers, config).eval()
    for layer in layers:
        layer.lora_B["default"].weight.normal_(0, 0.1)
    return layers


def time_peft(layers):
    # A function for each backend, so that neither walks the other's guards.
    contenders = {
        "base alone": lambda layer, x: layer.base_layer(x),
        "PEFT, eager": lambda layer, x: layer(x),
        "PEFT, Inductor": torch.compile(lambda layer, x: layer(x), fullgraph=True),
        "PEFT, moefuse": torch.compile(
            lambda layer, x: layer(x), backend="moefuse", fullgraph=True
        ),
    }
    rows = []
    for tokens in TOKENS:
        samples = [(layer, normal(tokens, PEFT_WIDTH)) for layer in layers]
        expected = layers[0](samples[0][1]).float()
        rows.append([str(tokens), *timed(contenders, samples, expected)])
    print(f"\n{PEFT_WIDTH} -> {PEFT_WIDTH}, one adapter of rank {PEFT_RANK} in fp32, in us")
    print(table_text(["tokens", *contenders], rows), flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["pool", "peft"])
    only = parser.parse_args().only
    with contextlib.closing(Compilers()) as compilers, ThreadPoolExecutor(1) as background:
        print(torch.cuda.get_device_name())
        pools = [
            ([(normal(n, k), normal(s, r, k), normal(s, r, n).mT) for _ in range(COPIES)], counts)
            for k, n, s, r, counts in POOLS * (only != "peft")
        ]
        factors = normal(PEFT_RANK, PEFT_WIDTH).float(), normal(PEFT_WIDTH, PEFT_RANK).float()
        kernels = [kernel for layers, counts in pools for kernel in kernels_for(*layers[0], counts)]
        kernels += kernels_for(normal(PEFT_WIDTH, PEFT_WIDTH), *factors, TOKENS)
        # Only to shorten the run: these would else be compiled one by one, on first use.
        compiling = background.submit(compilers.compile, kernels, describe(factors[0].device))
        layers = None if only == "pool" else peft_layers()
        compiling.result()
    for pool in pools:
        time_pool(*pool)
    if layers:
        time_peft(layers)


if __name__ == "__main__":
    main()
