"""An MoE block with random weights, its inputs, and what its result and least time should be."""

import copy
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moefuse
from moefuse.cli.models import first_moe_block, model_of_shape, model_without_weights
from moefuse.cli.shapes import SHAPES
from moefuse.cli.timing import Ceilings


class Sample(NamedTuple):
    block: Any
    x: Tensor
    routed: tuple[Tensor, ...]  # the arguments that the block gives to its experts


def run_block(block: Any, x: Tensor) -> Tensor:
    out = block(x)
    return out[0] if isinstance(out, tuple) else out


def compile_apart(
    name: str, backend: str = "moefuse", **settings: Any
) -> Callable[[Any, Tensor], Tensor]:
    """Dynamo keeps its graphs, and the sizes that it has seen, by code object."""
    function = types.FunctionType(run_block.__code__.replace(co_name=name), run_block.__globals__)
    return torch.compile(function, backend=backend, **settings)


def run_experts(sample: Sample) -> Tensor:
    """The experts of a preset, through `ops.moe`."""
    experts = sample.block.experts
    if not experts.is_transposed:
        return moefuse.ops.moe(*sample.routed, experts.gate_up_proj, experts.down_proj)  # type: ignore[call-arg]
    x, ids, weights = sample.routed
    return moefuse.ops.moe(
        *(x, ids, weights, experts.gate_up_proj, experts.down_proj),
        activation="biased_swiglu",
        layout="interleaved",
        transposed=True,
        gate_up_bias=experts.gate_up_proj_bias,
        down_bias=experts.down_proj_bias,
    )


class Workload:
    def __init__(self, subject: str, routing: str, copies: int, device: str = "cuda") -> None:
        self.is_preset, self.skewed, self.device = subject in SHAPES, routing == "zipf", device
        if self.is_preset:
            model = model_of_shape(SHAPES[subject])
        else:
            model = model_without_weights(subject, torch.bfloat16)
        self.config, template = model.config, first_moe_block(model)
        self.blocks = [self._materialise(template) for _ in range(copies)]

    def _materialise(self, template: Any) -> Any:
        block = copy.deepcopy(template, {id(self.config): self.config}).to_empty(device=self.device)
        for buffer in block.buffers():
            buffer.zero_()
        hidden, experts = self.config.hidden_size, len(block.experts.down_proj)
        for name, parameter in block.named_parameters():
            parameter.normal_(0, hidden**-0.5)
            if self.skewed and parameter.shape == (experts, hidden) and "experts" not in name:
                # Feature 0 of each input is 1, so this column is a bias on the router's logits.
                parameter[:, 0] = -torch.randperm(experts, device=self.device).add(1).log()
        return block

    def spell(self, implementation: str) -> None:
        self.config._experts_implementation = implementation

    def random_input(self, tokens: int) -> Tensor:
        x = torch.randn(
            1, tokens, self.config.hidden_size, dtype=torch.bfloat16, device=self.device
        )
        if self.skewed:
            x[..., 0] = 1
        return x

    def samples(self, tokens: int, count: int) -> list[Sample]:
        """They rotate over the copies of the weights, so that L2 never holds those."""
        samples: list[Sample] = []
        self.spell("grouped_mm")
        for number in range(count):
            block, x = self.blocks[number % len(self.blocks)], self.random_input(tokens)
            seen: list[Tensor] = []
            with block.experts.register_forward_pre_hook(lambda _, given, s=seen: s.extend(given)):
                block(x)
            samples.append(Sample(block, x, tuple(seen)))
        return samples

    def expected(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """The outputs of the block and of its experts, with the experts as an fp32 loop."""
        experts, (x, ids, weights) = sample.block.experts, sample.routed
        precise = {name: parameter.float() for name, parameter in experts.named_parameters()}
        self.spell("eager")
        alone = torch.func.functional_call(experts, precise, (x.float(), ids, weights.float()))
        self.spell("grouped_mm")
        with experts.register_forward_hook(lambda *_: alone):
            return run_block(sample.block, sample.x), alone

    def floor(self, samples: list[Sample], ceilings: Ceilings) -> float:
        """The longer of the times to move the bytes and to do the FLOPs, in microseconds."""
        block, x, (_, ids, _) = samples[0]
        routed = sum(parameter.numel() for parameter in block.experts.parameters())
        dense = sum(parameter.numel() for parameter in block.parameters()) - routed
        each = routed / len(block.experts.down_proj)
        hit = sum(len(sample.routed[1].unique()) for sample in samples) / len(samples)
        moved = x.itemsize * (hit * each + dense + 2 * x.numel())
        flops = 2 * (ids.numel() * each + len(ids) * dense)
        return max(moved / ceilings.bytes_per_us, flops / ceilings.flops_per_us)
