"""`torch.ops.moefuse.step`: any step of decoding, which it carries as a string."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.ir.decoding.step import Shapes, Step
from moefuse.runtime import operator
from moefuse.runtime.decoding import StepLauncher, define_step, needs_copy_for
from moefuse.runtime.executor import Executor
from moefuse.runtime.operands import named
from moefuse.torch_internals import break_graph_at

REMEMBERED_SETTINGS = 256


@functools.cache
def read_step(text: str) -> Step:
    return Step.from_json(text)


def _numbers(step: Step, numbers: Sequence[float]) -> dict[str, float]:
    return {name: step.numbers[name](each) for name, each in named(step.numbers, numbers).items()}


@functools.lru_cache(maxsize=REMEMBERED_SETTINGS)
def _executor(text: str, *numbers: float) -> Executor[Step]:
    step = read_step(text)
    prepare = functools.partial(StepLauncher, numbers=_numbers(step, numbers))
    return Executor(step, step.inputs, prepare, functools.partial(needs_copy_for, step))


def _needs_gradients(step: Step, operands: Sequence[Tensor]) -> bool:
    """Tokens have none, wherever their logits came from."""
    if not operator.needs_gradients(*operands):
        return False
    return any(dtype.is_floating_point for dtype, _ in _results(step, operands).values())


def _results(step: Step, operands: Sequence[Tensor]) -> Shapes:
    return step.results(step.sizes(named(step.inputs, operands)))


def run_step(operands: list[Tensor], numbers: Sequence[float], text: str) -> list[Tensor]:
    executor = _executor(text, *numbers)
    step = executor.program
    if _needs_gradients(step, operands):
        operator.warn_of_gradients()
    elif (operands[0].is_cuda or operator.interpreting()) and operands[0].numel():
        return executor.run(operands)
    return define_step(step, _numbers(step, numbers), executor.named(operands))


def _infer(operands: list[Tensor], numbers: Sequence[Any], text: str) -> list[Tensor]:
    if _needs_gradients(step := read_step(text), operands):
        break_graph_at(STEP, operands[0])
    made = _results(step, operands).values()
    return [operands[0].new_empty(shape, dtype=dtype) for dtype, shape in made]


STEP = operator.register(
    "step(Tensor[] operands, Scalar[] numbers, str step) -> Tensor[]", run_step, _infer
)
_run_untraced = torch.compiler.disable(run_step)


def call_step(operands: list[Tensor], numbers: list[float], text: str) -> list[Tensor]:
    return (_run_untraced if operator.skips_dispatcher(operands) else STEP)(operands, numbers, text)
