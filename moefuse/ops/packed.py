"""Record an activation that takes gate and up in one tensor, and see how it splits them."""

from collections.abc import Callable
from typing import Any

import torch

from moefuse.ops.tape import Recording, record

_SPLITTING = "activation must split its input into halves, or even and odd columns, but it"
_ELEMENTWISE_METHODS = ("clamp", "contiguous", "float", "to")
_SPLITTERS = {torch.chunk: "chunk", torch.split: "split"}


class _Shape:
    """Only the width is known: the formula must not depend on the number of rows."""

    def __init__(self, columns: int) -> None:
        self.columns = columns

    def __getitem__(self, dim: int) -> int:
        if dim not in (-1, 1):
            raise ValueError(f"{_SPLITTING} reads the number of rows")
        return self.columns


class _Packed:
    """Stands in for [rows, 2 * width]. Each way in which it is split is added to `layouts`."""

    dtype = torch.float32

    def __init__(self, parts: tuple[Any, ...], width: int, layouts: list[str]) -> None:
        self.parts, self.width, self.layouts = parts, width, layouts
        self.shape = _Shape(2 * width)

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Any, ...]:
        return self.split(2 * self.width // chunks, dim)

    def split(self, split_size: Any, dim: int = 0) -> tuple[Any, ...]:
        sizes = list(split_size) if isinstance(split_size, list | tuple) else [split_size] * 2
        if dim not in (-1, 1) or sizes != [self.width] * 2:
            raise ValueError(f"{_SPLITTING} splits it otherwise")
        self.layouts.append("gate_first")
        return self.parts

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple) and len(index) == 2 and isinstance(index[1], slice):
            rows, columns = index
            if rows is Ellipsis or (isinstance(rows, slice) and rows == slice(None)):
                width = self.width
                stop = 2 * width if columns.stop is None else columns.stop
                taken = (columns.start or 0, stop, columns.step or 1)
                for layout, choices in (
                    ("gate_first", [(0, width, 1), (width, 2 * width, 1)]),
                    ("interleaved", [(0, 2 * width, 2), (1, 2 * width, 2)]),
                ):
                    if taken in choices:
                        self.layouts.append(layout)
                        return self.parts[0 if taken == choices[0] else 1]
        raise ValueError(f"{_SPLITTING} indexes it otherwise")

    def __getattr__(self, name: str) -> Callable[..., "_Packed"]:
        if name not in _ELEMENTWISE_METHODS:
            raise AttributeError(f"{_SPLITTING} first reads .{name}")

        def method(*args: Any, **kwargs: Any) -> _Packed:
            parts = tuple([getattr(part, name)(*args, **kwargs) for part in self.parts])
            return _Packed(parts, self.width, self.layouts)

        return method

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function not in _SPLITTERS:
            raise ValueError(f"{_SPLITTING} passes it whole to a function")
        return getattr(args[0], _SPLITTERS[function])(*args[1:], **(kwargs or {}))


def record_packed(function: Callable[[Any], Any], width: int) -> tuple[Recording, str]:
    """The recording, as a function of the two parts, and their layout as `ops.moe` names it."""
    layouts: list[str] = []
    recording = record(lambda *parts: function(_Packed(parts, width, layouts)), 2)
    if len(set(layouts)) != 1:
        raise ValueError(f"{_SPLITTING} does both")
    return recording, layouts[0]
