"""Random linear layers with low-rank branches, and their results in fp64."""

from dataclasses import dataclass

import torch

import moefuse
from moefuse.ir.device import describe
from moefuse.ops import LowRank
from moefuse.runtime.linear_tactics import LinearCase
from moefuse.runtime.operands import layouts_of
from moefuse.runtime.operator import LORA_LINEAR, read_linear_plan
from tests.support import DEVICE


def normal(*shape, dtype, scale=1.0):
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(0, scale)


def random_branch(inputs, outputs, rank, adapters, dtype):
    """A list of ranks gives each adapter its own, with NaN past it, and its own scale."""
    stacked, most = [adapters] if adapters else [], max(rank) if isinstance(rank, list) else rank
    a = normal(*stacked, most, inputs, dtype=dtype, scale=inputs**-0.5)
    b = normal(*stacked, most, outputs, dtype=dtype, scale=most**-0.5).mT
    if not isinstance(rank, list):
        return LowRank(a, b, 0.75)
    for adapter, own in enumerate(rank):
        a[adapter, own:] = b[adapter, :, own:] = torch.nan
    scales = torch.rand(adapters, device=DEVICE) + 0.5
    return LowRank(a, b, scales, torch.tensor(rank, dtype=torch.int32, device=DEVICE))


@dataclass
class Adapted:
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    lora: list[LowRank]
    ids: torch.Tensor | None

    @staticmethod
    def random(
        tokens=7,
        inputs=72,
        outputs=40,
        ranks=(8,),
        adapters=None,
        dtype=torch.bfloat16,
        factors=None,
        bias=True,
    ):
        lora = [random_branch(inputs, outputs, rank, adapters, factors or dtype) for rank in ranks]
        ids = adapters and (torch.randperm(tokens, device=DEVICE) % (adapters + 2) - 1)
        return Adapted(
            normal(tokens, inputs, dtype=dtype),
            normal(outputs, inputs, dtype=dtype, scale=inputs**-0.5),
            normal(outputs, dtype=dtype) if bias else None,
            lora,
            ids,
        )

    def run(self, **options):
        return moefuse.ops.lora_linear(
            self.x, self.weight, self.bias, lora=self.lora, adapter_ids=self.ids, **options
        )

    def call(self, **options):
        """The plan and the named operands that reach the operator."""
        seen = []

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function is not LORA_LINEAR:
                    return function(*args, **kwargs or {})
                seen.extend(args)

        with Watch():
            self.run(**options)
        plan = read_linear_plan(seen[1])
        return plan, dict(zip(plan.operand_shapes(0), seen[0], strict=True))

    def case(self, gpu=None, **options):
        plan, operands = self.call(**options)
        return LinearCase(plan, layouts_of(operands), gpu or describe(self.x.device), len(self.x))

    def expected(self):
        """By merged weights, which the product never builds."""
        x, weight = self.x.double(), self.weight.double()
        out = x @ weight.T
        for a, b, scale, ranks in self.lora:
            if self.ids is None:
                out += scale * (x @ (b.double() @ a.double()).T)
                continue
            for adapter in set(self.ids.tolist()) & set(range(len(a))):
                rank = None if ranks is None else ranks[adapter]
                delta = b[adapter, :, :rank].double() @ a[adapter, :rank].double()
                own = self.ids == adapter
                out[own] += x[own] @ delta.T * (scale[adapter] if torch.is_tensor(scale) else scale)
        return out if self.bias is None else out + self.bias
