"""Record the torch calls that an activation makes.

A function's identity does not say what it computes: it may read an attribute that has changed, or
be a new lambda on each call. Its tape does, takes microseconds to make, and Dynamo can trace that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

NOT_ELEMENTWISE = "activation must be elementwise arithmetic, but it"

# Plain tuples, which every Dynamo can pass as constants. Among a call's arguments, a tuple is a
# reference: ("value", n) to an input or a result, or ("scalar", n). A string names a method.
Reference = tuple[str, int]
Call = tuple[Callable[..., Any] | str, tuple[Any, ...], tuple[tuple[str, Any], ...]]
Tape = tuple[tuple[Call, ...], Reference]


class Recording(NamedTuple):
    tape: Tape
    scalars: list[Tensor]  # of one element each, which the function reads from its surroundings


def replay(tape: Tape, inputs: int, *tensors: Tensor) -> Tensor:
    """`tensors` are the inputs, then the scalars."""
    calls, returned = tape
    known = {"value": list(tensors[:inputs]), "scalar": list(tensors[inputs:])}

    def fetch(item: Any) -> Any:
        return known[item[0]][item[1]] if isinstance(item, tuple) else item

    for callee, args, kwargs in calls:
        given = [fetch(arg) for arg in args]
        function = getattr(given.pop(0), callee) if isinstance(callee, str) else callee
        try:
            result = function(*given, **{key: fetch(item) for key, item in kwargs})
        except (RuntimeError, TypeError, IndexError) as failure:
            raise ValueError(f"{NOT_ELEMENTWISE} calls `{function.__name__}`") from failure
        if not isinstance(result, Tensor):
            raise ValueError(f"{NOT_ELEMENTWISE} calls `{function.__name__}`")
        known["value"].append(result)
    return fetch(returned)


class _Recorder:
    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.calls: list[Call] = []
        self.scalars: list[Tensor] = []

    def freeze(self, item: Any) -> Any:
        if isinstance(item, _Value):
            return ("value", item.position)
        if isinstance(item, Tensor):
            if item.numel() != 1:
                raise ValueError(
                    "activation may read tensors of one element besides its arguments, "
                    f"got one of shape {tuple(item.shape)}"
                )
            self.scalars.append(item)
            return ("scalar", len(self.scalars) - 1)
        if isinstance(item, list | tuple):
            raise ValueError(f"{NOT_ELEMENTWISE} makes a call with a list")
        return guard_scalar(item) if type(item) in (int, float) else item

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Value":
        keywords = tuple([(key, self.freeze(value)) for key, value in kwargs.items()])
        self.calls.append((function, tuple([self.freeze(arg) for arg in args]), keywords))
        return _Value(self, self.inputs + len(self.calls) - 1)


class _Value:
    """Stands in for a tensor."""

    dtype = torch.float32
    device = torch.device("meta")

    def __init__(self, recorder: _Recorder, position: int) -> None:
        self.recorder, self.position = recorder, position

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> "_Value":
        values = [item for item in (*args, *(kwargs or {}).values()) if isinstance(item, _Value)]
        if not values:
            raise ValueError(f"{NOT_ELEMENTWISE} makes a call with a list")
        return values[0].recorder.call(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., "_Value"]:
        if name.startswith("_") or not callable(getattr(Tensor, name)):
            raise AttributeError(f"{NOT_ELEMENTWISE} reads .{name}")
        return lambda *args, **kwargs: self.recorder.call(name, (self, *args), kwargs)

    def __getitem__(self, index: object) -> None:
        raise TypeError(f"{NOT_ELEMENTWISE} indexes an argument")

    def __bool__(self) -> bool:
        raise TypeError("activation must not branch on its arguments' values: use torch.where")


def _special_method(name: str) -> Callable[..., _Value]:
    return lambda self, *others: self.recorder.call(name, (self, *others), {})


_BINARY = ["add", "sub", "mul", "truediv", "pow", "and", "or"]
_OTHERS = ["neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"]
for _name in [prefix + each for each in _BINARY for prefix in ("", "r", "i")] + _OTHERS:
    setattr(_Value, f"__{_name}__", _special_method(f"__{_name}__"))


def record(function: Callable[..., Any], inputs: int) -> Recording:
    recorder = _Recorder(inputs)
    result = function(*[_Value(recorder, position) for position in range(inputs)])
    if not isinstance(result, _Value):
        raise TypeError(
            f"activation must return a tensor made from its arguments, got {type(result).__name__}"
        )
    return Recording((tuple(recorder.calls), recorder.freeze(result)), recorder.scalars)
