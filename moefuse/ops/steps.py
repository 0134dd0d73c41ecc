"""Calling a step of decoding by its arguments' names, in eager or compiled code."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.compiler import assume_constant_result

from moefuse.ir.decoding.step import Step
from moefuse.ir.options import Options
from moefuse.runtime.step_operator import call_step

Names = tuple[str, ...]


@functools.cache
def _cached(
    make: Callable[..., Step], choices: tuple[Any, ...], options: tuple[tuple[str, Any], ...]
) -> tuple[str, Names, Names, Names]:
    step = make(*choices, options=Options.parse(dict(options)))
    results = step.results(defaultdict(lambda: 1))
    return step.to_json(), tuple(step.inputs), tuple(step.numbers), tuple(results)


@assume_constant_result
def _described(*arguments: Any) -> tuple[str, Names, Names, Names]:
    return _cached(*arguments)


def run(
    make: Callable[..., Step],
    choices: tuple[Any, ...],
    given: Mapping[str, Any],
    options: Mapping[str, Any],
) -> dict[str, Tensor]:
    """Run the step `make(*choices, options=...)`. Dynamo needs plain values as choices."""
    text, inputs, numbers, results = _described(make, choices, tuple(options.items()))
    operands = [as_tensor(name, given[name]) for name in inputs]
    made = call_step(operands, [given[name] for name in numbers], text)
    return dict(zip(results, made, strict=True))


def as_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return value
