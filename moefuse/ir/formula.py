"""Elementwise arithmetic lifted from a user's graph."""

from collections.abc import Callable, Mapping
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


@dataclass(frozen=True)
class Step:
    name: str
    operator: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Formula:
    """Straight-line code over the inputs `gate`, `up`, and `scalar0`, `scalar1`, ... ."""

    steps: tuple[Step, ...]
    result: str
    scalars: int = 0

    def __post_init__(self) -> None:
        # A plan can come from a file, and these names are printed into Python source.
        known = {"gate", "up", *(f"scalar{index}" for index in range(self.scalars))}
        for position, step in enumerate(self.steps):
            names = {operand for operand in step.operands if isinstance(operand, str)}
            if step.name != f"v{position}" or step.operator not in OPERATORS or names - known:
                raise ValueError(f"malformed formula step: {step}")
            known.add(step.name)
        if self.result not in known:
            raise ValueError(f"malformed formula result: {self.result!r}")

    def __call__(
        self, gate: torch.Tensor, up: torch.Tensor, scalars: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Evaluate in the precision of `up`."""
        values = {"gate": gate, "up": up}
        if scalars is not None:
            values |= {f"scalar{index}": value for index, value in enumerate(scalars.to(up.dtype))}
        for step in self.steps:
            operands = (
                values[operand] if isinstance(operand, str) else up.new_full((), operand)
                for operand in step.operands
            )
            values[step.name] = OPERATORS[step.operator](*operands)
        return values[self.result]

    def __str__(self) -> str:
        lines = [
            f"{step.name} = {step.operator}({', '.join(map(str, step.operands))})"
            for step in self.steps
        ]
        return "; ".join(lines) or self.result
