"""Random operands with a layer's shapes and layouts. The user's own tensors are never used."""

import math

import torch
from torch import Tensor

from moefuse.ir.branch import MAX_RANK
from moefuse.ir.codes import E8M0_DTYPES, INT4_OFFSET, Code
from moefuse.ir.layout import Layout, Layouts, is_read_in_place
from moefuse.ir.linear import LinearPlan, LinearSpec
from moefuse.ir.plan import Plan
from moefuse.ir.spec import MoeSpec

MAX_CALLS = 16
ROTATED_BYTES = 2**30  # this many bytes of weights take turns, so that L2 holds few of them


class Samples:
    def __init__(self, plan: Plan | LinearPlan, layouts: Layouts, device: torch.device) -> None:
        self.plan, self.layouts, self.device = plan, layouts, device
        self._generator = torch.Generator(device).manual_seed(0)
        shapes = {n: each for n, each in plan.operand_shapes(1).items() if is_read_in_place(n)}
        size = sum(math.prod(shapes[name]) * layouts[name].dtype.itemsize for name in shapes)
        self._copies = [
            {name: self._weights(name, shape, layouts[name]) for name, shape in shapes.items()}
            for _ in range(min(MAX_CALLS, math.ceil(ROTATED_BYTES / size)))
        ]

    def _normal(
        self, shape: tuple[int, ...], dtype: torch.dtype, mean: float, std: float
    ) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        return tensor.normal_(mean, std, generator=self._generator)

    def _weights(self, name: str, shape: tuple[int, ...], layout: Layout) -> Tensor:
        offset = int(not layout.aligned)
        last = sum((size - 1) * stride for size, stride in zip(shape, layout.strides, strict=True))
        length, spec = offset + last + 1, self.plan.spec
        stack, _, part = name.partition("_")
        format = (
            spec.format_of(stack) if isinstance(spec, MoeSpec) and stack in spec.stacks else None
        )
        if format is None or part == "bias":
            memory = self._normal((length,), layout.dtype, 0, shape[-1] ** -0.5)
        elif part:
            assert isinstance(spec, MoeSpec)
            scale = 2 / format.code.largest * spec.stack_size(stack)[1] ** -0.5
            memory = self._level(length, layout.dtype, part, scale)
        else:
            memory = self._codes(length, format.code)
        return memory.as_strided(shape, layout.strides, offset)

    def _codes(self, length: int, code: Code) -> Tensor:
        memory = torch.empty(length, dtype=torch.uint8, device=self.device)
        memory.random_(256, generator=self._generator)
        return (memory.bitwise_and_(0xFE) if code is Code.FP8 else memory).view(
            code.dtype
        )  # no NaN

    def _level(self, length: int, dtype: torch.dtype, part: str, scale: float) -> Tensor:
        """Scales or zero points that differ a little, so that a wrong one shows."""
        typical = {"scale": scale, "zero": INT4_OFFSET, "global_scale": 1}[part]
        values = self._normal((length,), torch.float32, typical, typical / 8)
        if part == "scale" and dtype in E8M0_DTYPES:
            return values.to(torch.float8_e8m0fnu).view(dtype)
        return values.to(dtype)

    def _input(self, name: str, shape: tuple[int, ...], per_token: bool) -> Tensor:
        dtype, spec = self.layouts[name].dtype, self.plan.spec
        if name == "ids" and not isinstance(spec, LinearSpec):
            scores = self._normal((shape[0], max(spec.experts, spec.top_k)), torch.float32, 0, 1)
            return (scores.topk(spec.top_k).indices % spec.experts).to(dtype)
        if name.endswith("ids"):  # as requests of up to 256 tokens
            requests = torch.arange(shape[0], device=self.device) // (256 if shape[0] > 256 else 1)
            return (requests % (spec.adapters or 1)).to(dtype)
        if name.endswith("_ranks"):
            return torch.full(shape, MAX_RANK, dtype=dtype, device=self.device)
        if name.endswith("_input_scale") and isinstance(spec, MoeSpec):
            format = spec.format_of(name.partition("_")[0])
            is_int8 = format and format.rounding and format.rounding.code is Code.INT8
            return torch.full(shape, 1 / 16 if is_int8 else 1, dtype=dtype, device=self.device)
        # A router's bias or scale is nearly level, so that every expert gets its share of tokens.
        values = self._normal(shape, torch.float32, *((0, 1) if per_token else (1, 0.002)))
        return values > 0 if dtype is torch.bool else values.to(dtype)

    def calls(self, tokens: int) -> list[dict[str, Tensor]]:
        """Each has inputs of its own, and so its own routing."""
        count = MAX_CALLS if tokens <= 8 else 4 if tokens <= 1024 else 2
        empty = self.plan.operand_shapes(0)
        return [
            self._copies[number % len(self._copies)]
            | {
                name: self._input(name, shape, per_token=empty[name][0] == 0)
                for name, shape in self.plan.operand_shapes(tokens).items()
                if not is_read_in_place(name)
            }
            for number in range(count)
        ]
