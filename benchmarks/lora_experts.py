"""An MoE block with LoRA on its experts, beside the same block without, and beside stock PEFT.

python -m benchmarks.lora_experts --shapes qwen3 --tokens 1 64 4096
"""

import argparse
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor

import moefuse
from benchmarks.caches import fill_in_parallel
from moefuse.cli.bench import TOLERANCE, WEIGHT_COPIES, token_error
from moefuse.cli.results import Table
from moefuse.cli.shapes import DEFAULT_TOKENS, SHAPES
from moefuse.cli.timing import without_graph
from moefuse.cli.workload import Workload, compile_apart, run_block
from moefuse.integrations.adapters import Adapters, attach
from moefuse.ops import LowRank
from moefuse.timing import capture, race

RANK = 16
REQUEST_TOKENS = 512  # in a call of at least that many; else each token is a request
RECOMPILES = 10  # stock PEFT compiles again on each call, until Dynamo gives up


def sharing_weights(block: Any) -> Any:
    twins = {id(each): torch.nn.Parameter(each.data, False) for each in block.parameters()}
    return copy.deepcopy(block, twins)


def with_peft(block: Any, fp32: bool = True) -> Any:
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=[], target_parameters=targets)
    model = peft.get_peft_model(sharing_weights(block), config, autocast_adapter_dtype=fp32).eval()
    generator = torch.Generator(block.experts.down_proj.device).manual_seed(0)
    for name, factor in model.named_parameters():
        if "lora_" in name:
            std = factor.shape[1] ** -0.5 if "lora_A" in name else 0.1
            factor.copy_(torch.empty_like(factor).float().normal_(0, std, generator=generator))
    return model.get_base_model()


class Requests:
    """Adapters that all hold the same numbers, each in its own memory, so results compare."""

    def __init__(self, adapted: Any, count: int, most_tokens: int) -> None:
        self.lora, wrapper = {}, adapted.experts
        while hasattr(wrapper, "parameter_name"):
            a, b = wrapper.lora_A.default.weight, wrapper.lora_B.default.weight
            a, b = a.view(-1, RANK, a.shape[1]), b.view(len(b), RANK, -1).permute(2, 1, 0)
            self.lora[wrapper.parameter_name.removesuffix("_proj")] = LowRank(
                a.repeat(count, 1, 1, 1),
                b.repeat(count, 1, 1, 1).contiguous().mT,
                torch.ones(count, device=a.device),
                torch.full([count], RANK, dtype=torch.int32, device=a.device),
            )
            wrapper = wrapper.base_layer
        self.count, self.ids = count, torch.zeros(most_tokens, dtype=torch.int32, device=a.device)

    def assign(self, tokens: int) -> None:
        length = REQUEST_TOKENS if tokens >= REQUEST_TOKENS else 1
        self.ids.copy_(torch.arange(len(self.ids)) // length % self.count)

    def __call__(self, tokens: int) -> Adapters:
        return Adapters(self.lora, self.ids[:tokens])


def with_requests(count: int, block: Any) -> Any:
    own = moefuse.prepare(sharing_weights(block))
    own.requests = Requests(with_peft(block, fp32=False), count, most_tokens=2**16)
    attach(own.experts, own.requests)
    return own


class Contender(NamedTuple):
    build: Callable[[Any], Any]
    backend: str | None = "moefuse"

    def compile(self, name: str) -> Callable[[Any, Tensor], Tensor]:
        return compile_apart(name, self.backend) if self.backend else run_block


BASE, REFERENCE = "no LoRA", "PEFT eager"
CONTENDERS = {
    BASE: Contender(lambda block: moefuse.prepare(sharing_weights(block))),
    "bf16 factors": Contender(lambda block: moefuse.prepare(with_peft(block, fp32=False))),
    "fp32 factors": Contender(lambda block: moefuse.prepare(with_peft(block))),
    "4 adapters": Contender(functools.partial(with_requests, 4)),
    "16 adapters": Contender(functools.partial(with_requests, 16)),
    REFERENCE: Contender(with_peft, None),
    "PEFT, Inductor": Contender(with_peft, "inductor"),
}


@torch.no_grad()
def fill_caches(shape: str, name: str, sizes: Sequence[int]) -> None:
    workload, contender = Workload(shape, "even", copies=1), CONTENDERS[name]
    workload.spell("grouped_mm")
    block, run = contender.build(workload.blocks[0]), contender.compile(name)
    for tokens in sizes:
        run(block, workload.random_input(tokens))


@torch.no_grad()
def time_shape(shape: str, names: Sequence[str], sizes: Sequence[int], table: Table) -> None:
    torch.compiler.reset()
    workload = Workload(shape, "even", WEIGHT_COPIES)
    workload.spell("grouped_mm")
    blocks = {name: [*map(CONTENDERS[name].build, workload.blocks)] for name in names}
    runs = {name: CONTENDERS[name].compile(name) for name in names}
    for tokens in sizes:
        inputs = [workload.random_input(tokens) for _ in range(32 if tokens <= 8 else 4)]
        graphs, stock, pool = {}, {}, torch.cuda.graph_pool_handle()
        expected = [run_block(blocks[REFERENCE][0], x) for x in inputs]
        for name, run in runs.items():
            for block in blocks[name]:
                if hasattr(block, "requests"):
                    block.requests.assign(tokens)
            calls = [
                functools.partial(run, blocks[name][n % WEIGHT_COPIES], x)
                for n, x in enumerate(inputs)
            ]
            if CONTENDERS[name].backend != "moefuse":  # its host code cannot be captured
                for _ in range(RECOMPILES):
                    calls[0]()
                stock[name] = without_graph(calls[0], repeats=5)
                continue
            error = token_error([run(blocks[name][0], x) for x in inputs], expected, 0.8)
            if (error < TOLERANCE) == (name == BASE):
                raise SystemExit(f"{name} is off by {error:.3f} on {shape} at {tokens} tokens")
            graphs[name] = capture(calls, pool)
        times = race(graphs, rest=0.5) | stock
        cells = [f"{times[name]:.1f} ({times[name] / times[BASE]:.2f})" for name in names]
        print(table.row([shape, str(tokens), *cells]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3"])
    parser.add_argument("--tokens", nargs="+", type=int, default=DEFAULT_TOKENS)
    parser.add_argument("--without", nargs="+", choices=[*CONTENDERS][1:], default=[])
    arguments = parser.parse_args()
    names = [name for name in CONTENDERS if name not in arguments.without or name == REFERENCE]
    compiled = [name for name in names if CONTENDERS[name].backend]
    fill_in_parallel(fill_caches, arguments.shapes, compiled, arguments.tokens)
    table = Table(["Layer", "Tokens", *names], arguments.shapes)
    print(f"{torch.cuda.get_device_name()}, µs for each call (and over {BASE})\n\n{table.head()}")
    for shape in arguments.shapes:
        time_shape(shape, names, arguments.tokens, table)


if __name__ == "__main__":
    main()
