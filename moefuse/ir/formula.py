"""Elementwise arithmetic lifted from a user's graph."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

Operand = str | float  # the name of an input or of an earlier step, or a constant


def _rounding_to(dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda value: value.to(dtype).to(value.dtype)


# The meaning of each operator. Values are floating point, except the results of PREDICATES.
OPERATORS: Mapping[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "pow": torch.pow,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "neg": torch.neg,
    "abs": torch.abs,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "sigmoid": torch.sigmoid,
    "lt": torch.lt,
    "le": torch.le,
    "gt": torch.gt,
    "ge": torch.ge,
    "eq": torch.eq,
    "ne": torch.ne,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "where": torch.where,
    "round_bfloat16": _rounding_to(torch.bfloat16),
    "round_float16": _rounding_to(torch.float16),
}
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
PREDICATES = COMPARISONS | {"and", "or", "not"}


_INPUT_NAME = re.compile(r"gate|up|routed|shared|token_gate|logits|(scalar|input)[0-9]+")


@dataclass(frozen=True)
class Step:
    name: str
    operator: str
    operands: tuple[Operand, ...]
    sizes: tuple[int, ...] = ()  # only a router's operators on whole rows have these

    def __str__(self) -> str:
        return f"{self.name} = {self.operator}({', '.join(map(str, self.operands + self.sizes))})"


def check_steps(
    steps: Iterable[Step], inputs: Iterable[str], results: Iterable[str], operators: Collection[str]
) -> None:
    """A plan can come from a file, and these names are printed into Python source."""
    known = set(inputs)
    if not all(map(_INPUT_NAME.fullmatch, known)):
        raise ValueError(f"malformed formula inputs: {sorted(known)}")
    for position, step in enumerate(steps):
        names = {operand for operand in step.operands if isinstance(operand, str)}
        if step.name != f"v{position}" or step.operator not in operators or names - known:
            raise ValueError(f"malformed formula step: {step}")
        known.add(step.name)
    for result in set(results) - known:
        raise ValueError(f"malformed formula result: {result!r}")


def run_steps(
    steps: Iterable[Step],
    values: dict[str, torch.Tensor],
    constant: Callable[[float], torch.Tensor],
    operators: Mapping[str, Callable[..., torch.Tensor]] = OPERATORS,
) -> None:
    """Add each step's result to `values`."""
    for step in steps:
        given = (
            values[each] if isinstance(each, str) else constant(each) for each in step.operands
        )
        values[step.name] = operators[step.operator](*given, *step.sizes)


@dataclass(frozen=True)
class Formula:
    """Straight-line code over its inputs, and over `scalar0`, `scalar1`, ... ."""

    steps: tuple[Step, ...]
    result: str
    scalars: int = 0
    inputs: tuple[str, ...] = ("gate", "up")

    def __post_init__(self) -> None:
        scalars = (f"scalar{index}" for index in range(self.scalars))
        check_steps(self.steps, [*self.inputs, *scalars], [self.result], OPERATORS)

    def __call__(
        self, gate: torch.Tensor, up: torch.Tensor, scalars: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Evaluate an activation, in the precision of `up`."""
        values = {"gate": gate, "up": up}
        if scalars is not None:
            values |= {f"scalar{index}": value for index, value in enumerate(scalars.to(up.dtype))}
        return self.evaluate(values, up)

    def evaluate(self, values: dict[str, torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        run_steps(self.steps, values, lambda number: like.new_full((), number))
        return values[self.result]

    def __str__(self) -> str:
        return "; ".join(map(str, self.steps)) or self.result
