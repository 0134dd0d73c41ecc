"""Numbers that report what Python does with them.

A size or a count that a block reads is one of these. It is no subclass of `int`, so nothing can
compare it, or count up to it, unseen.
"""

import contextlib
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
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


@contextlib.contextmanager
def reporting_lengths(classes: Iterable[type]) -> Iterator[None]:
    """The builtin `len` gives only bare integers, so shadow it where these classes are defined."""
    names = {base.__module__ for each in classes for base in each.__mro__}
    ours = [name for name in names if name.partition(".")[0] not in ("torch", "builtins")]
    spaces = [vars(sys.modules[name]) for name in ours if name in sys.modules]
    spaces = [space for space in spaces if "len" not in space]
    for space in spaces:
        space["len"] = _length
    try:
        yield
    finally:
        for space in spaces:
            del space["len"]
