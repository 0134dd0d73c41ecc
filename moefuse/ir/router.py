"""A router: straight-line code on one token's row of scores, lifted from a user's graph.

Each value is a row of fp32 numbers. That holds ids exactly, and the source's narrower floats as
explicit rounding steps. A row of one number broadcasts in elementwise steps.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moefuse.ir.formula import OPERATORS, Step, check_steps, run_steps
from moefuse.ir.options import Options
from moefuse.ir.serial import from_json, to_json
from moefuse.ir.spec import MAX_EXPERTS

MAX_ROW = 2 * MAX_EXPERTS  # a row stays in registers


def _segments(row: Tensor, length: int) -> Tensor:
    return row.unflatten(1, (-1, length))


def _largest(row: Tensor, length: int, count: int) -> Tensor:
    order = _segments(row, length).argsort(dim=2, descending=True, stable=True)
    return order[..., :count].flatten(1).float()


def _take(row: Tensor, positions: Tensor, length: int, count: int) -> Tensor:
    return _segments(row, length).gather(2, _segments(positions, count).long()).flatten(1)


def _pick(row: Tensor, width: int, start: int, step: int, repeats: int, count: int) -> Tensor:
    return row[:, start + torch.arange(width, device=row.device) // repeats % count * step]


# Each takes its rows, then its sizes. `length` cuts a row into segments that are treated apart.
ROW_OPERATORS: Mapping[str, Callable[..., Tensor]] = {
    "sum": lambda row, length: _segments(row, length).sum(2),
    "max": lambda row, length: _segments(row, length).amax(2),
    "largest": _largest,  # positions, best first: NaN is the largest, and ties take the lowest
    "take": _take,
    "put": lambda row, positions, values: row.scatter(1, positions.long(), values),
    "pick": _pick,  # a slice or a broadcast
    "join": lambda left, right: torch.cat([left, right], 1),
}


def result_width(operator: str, widths: Sequence[int], sizes: Sequence[int]) -> int:
    match operator:
        case "sum" | "max":
            return widths[0] // sizes[0]
        case "largest" | "take":
            return widths[0] // sizes[0] * sizes[1]
        case "put":
            return widths[0]
        case "pick":
            return sizes[0]
        case "join":
            return sum(widths)
    return max(widths)


@dataclass(frozen=True)
class Input:
    width: int
    per_token: bool  # else one row serves every token


@dataclass(frozen=True)
class Output:
    value: str
    dtype: torch.dtype


@dataclass(frozen=True)
class Router:
    """Steps over `input0`, `input1`, ... and, if `experts` is not 0, `logits = x @ weight.T`."""

    hidden: int
    experts: int
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    options: Options = field(default_factory=Options)  # what its layer was planned under

    def __post_init__(self) -> None:
        results = [output.value for output in self.outputs]
        check_steps(self.steps, self._input_widths(), results, {**OPERATORS, **ROW_OPERATORS})

    def _input_widths(self) -> dict[str, int]:
        widths = {f"input{index}": each.width for index, each in enumerate(self.inputs)}
        return widths | ({"logits": self.experts} if self.experts else {})

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """Of every value."""
        widths = self._input_widths()
        for step in self.steps:
            given = [widths[each] if isinstance(each, str) else 1 for each in step.operands]
            widths[step.name] = result_width(step.operator, given, step.sizes)
        return widths

    def operand_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        """In the order that the operator takes them. The first has a row for each token."""
        projection = {"x": (tokens, self.hidden), "weight": (self.experts, self.hidden)}
        return (projection if self.experts else {}) | {
            f"input{index}": (tokens if each.per_token else 1, each.width)
            for index, each in enumerate(self.inputs)
        }

    def output_shapes(self, tokens: int) -> list[tuple[tuple[int, int], torch.dtype]]:
        return [((tokens, self.widths[each.value]), each.dtype) for each in self.outputs]

    def __call__(self, operands: Mapping[str, Tensor]) -> list[Tensor]:
        """The PyTorch definition."""
        values = {name: tensor.float() for name, tensor in operands.items()}
        like = next(iter(values.values()))
        if self.experts:
            with torch.autocast(like.device.type, enabled=False):
                values["logits"] = values["x"] @ values["weight"].T
        rows = {name: values[name].expand(len(like), -1) for name in self._input_widths()}
        constant = functools.partial(like.new_full, (len(like), 1))
        run_steps(self.steps, rows, constant, {**OPERATORS, **ROW_OPERATORS})
        fresh = {"copy": True, "memory_format": torch.contiguous_format}
        return [rows[each.value].to(each.dtype, **fresh) for each in self.outputs]  # type: ignore[call-overload]

    def to_json(self, indent: int | None = None) -> str:
        return to_json(self, indent)

    @staticmethod
    def from_json(text: str) -> "Router":
        return from_json(Router, text)

    def __str__(self) -> str:
        results = ", ".join(output.value for output in self.outputs)
        return "; ".join([*map(str, self.steps), f"return {results}"])
