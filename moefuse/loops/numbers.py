"""Numbers that report what Python does with them.

A size or a count that a block reads is one of these. It is no subclass of `int`, so nothing can
compare it, or count up to it, unseen.
"""

import contextlib
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor

from moefuse.loops.trace import Value

Report = Callable[[Callable[..., Any], str, tuple[Any, ...]], Any]


class Number(torch.SymInt):
    """Torch takes a `SymInt` wherever it takes a number, and hands the call to the recorder."""

    def __init__(self, value: Value, report: Report) -> None:
        self.value, self.report = value, report

    def __repr__(self) -> str:
        return format(self, "")

    def item(self) -> "Number":
        """As NumPy's scalars have."""
        return self


def _arithmetic(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if not all(isinstance(other, Number | int | float | numpy.number) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        return self.report(getattr(operator, name), f"__{name}__", operands)

    return method


def _conversion(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda self, *others: self.report(function, name, (self, *others))


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    setattr(Number, f"__{_name}__", _arithmetic(_name))
    setattr(Number, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg"):
    setattr(Number, f"__{_name}__", _arithmetic(_name))
for _function in (bool, int, float, format, hash, round, operator.index, math.ceil, math.floor):
    _name = f"__{_function.__name__}__"
    setattr(Number, _name, _conversion(_function, _name))


class Shape(tuple[Any, ...]):
    """Stands in for `torch.Size`, which holds only integers."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Shape(part) if isinstance(index, slice) else part

    def numel(self) -> Any:
        return math.prod(self)


def _length(item: Any) -> Any:
    return item.size(0) if isinstance(item, Tensor) else len(item)


class _Integers(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        match args:
            case [Tensor() as tensor] if not tensor.is_floating_point():
                return _Integer(tensor.item())
            case [Number() as number] if isinstance(number.value.held, int):
                return number
        return int(*args, **kwargs)

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item.value.held if isinstance(item, Number) else item, int)


class _Integer(int, metaclass=_Integers):
    pass


@contextlib.contextmanager
def shadowed_builtins(classes: Iterable[type]) -> Iterator[None]:
    """`len` and `int` give only bare integers, so replace them for these classes' methods."""
    members = [each for owner in classes for base in owner.__mro__ for each in vars(base).values()]
    methods = [inspect.unwrap(each) for each in members if isinstance(each, FunctionType)]
    spaces = [getattr(each, "__globals__", {}) for each in methods]
    shadowed = []
    try:
        for space in spaces:
            for name, shadow in (("len", _length), ("int", _Integer)):
                if name not in space and not space.get("__name__", "").startswith("torch."):
                    space[name] = shadow
                    shadowed.append((space, name))
        yield
    finally:
        for space, name in shadowed:
            del space[name]
