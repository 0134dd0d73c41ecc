"""What one run of a block did: its calls, the values between them, and the memory they share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from torch import Tensor

from moefuse.loops.vocabulary import FILLS, IMITATIONS
from moefuse.passes.nodes import Refusal


class Site(NamedTuple):
    """A place in the block's code. It names the same call in every run, and in every iteration."""

    stack: tuple[Hashable, ...]
    file: str
    line: int

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"


@dataclass(eq=False)
class Memory:
    """A storage, which views share."""

    data: bool = False  # holds activations or weights, whose values in a probe mean nothing
    routed: bool = False  # holds something that follows from a choice of experts
    source: str = ""  # the argument, or the path of the module's tensor, that it belongs to
    writes: list["Call"] = field(default_factory=list)


@dataclass(eq=False)
class Value:
    held: Any  # a tensor or a number
    memory: Memory
    call: "Call | None" = None
    position: int = 0

    @property
    def key(self) -> Hashable:
        """The same for this value's counterparts in other runs."""
        if self.call is None:
            return self.memory.source
        return self.call.site, self.call.name, self.position if self.call.fixed_results else 0

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.held, Tensor)

    @property
    def is_float(self) -> bool:
        return self.is_tensor and self.held.is_floating_point()

    @property
    def is_weight(self) -> bool:
        return self.is_tensor and self.held.is_meta

    def makers(self, before: int) -> list["Call"]:
        """The calls that decide what it holds when call number `before` reads it."""
        writes = [write for write in self.memory.writes if write.index < before]
        return [self.call, *writes] if self.call else writes


@dataclass(eq=False)
class Call:
    index: int
    site: Site
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    returns_many: bool = False
    written: Value | None = None
    on_host: bool = False  # Python, or the shape of the result, learns of a tensor's contents
    indices: dict[Value, Tensor] = field(default_factory=dict)  # as they were at the time

    @property
    def fixed_results(self) -> bool:
        return self.name not in ("unbind", "tolist", "numpy")

    @property
    def inputs(self) -> list[Value]:
        """The operands whose contents it reads."""
        if self.name in FILLS:
            return [operand for operand in self.operands if not operand.is_tensor]
        return self.operands[:1] if self.name in IMITATIONS else self.operands

    @property
    def reads_data(self) -> bool:
        return any(operand.memory.data for operand in self.inputs)

    @property
    def is_routed(self) -> bool:
        return any(operand.memory.routed for operand in self.inputs)

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return (
            self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)
        )

    def refusal(self, reason: str) -> Refusal:
        return Refusal(f"{reason} ({self.site})")


@dataclass
class Trace:
    leading: tuple[int, ...]  # the dimensions of the first argument that count tokens
    arguments: dict[str, Value] = field(default_factory=dict)
    tensors: dict[str, Value] = field(default_factory=dict)  # the module's own, by path
    calls: list[Call] = field(default_factory=list)
    output: Any = None
    recasts: bool = False  # it calls `Module.to`, which Dynamo cannot trace


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply a function to the leaves of nested arguments."""
    if isinstance(item, tuple):
        parts = [mapped(function, part) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
    if isinstance(item, list):
        return [mapped(function, part) for part in item]
    if type(item) is dict:
        return {key: mapped(function, part) for key, part in item.items()}
    if isinstance(item, slice):
        return slice(*mapped(function, (item.start, item.stop, item.step)))
    return function(item)


def leaves(item: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, item)
    return found


def values_in(item: Any) -> list[Value]:
    return [leaf for leaf in leaves(item) if isinstance(leaf, Value)]


def held(item: Any) -> Any:
    return mapped(lambda leaf: leaf.held if isinstance(leaf, Value) else leaf, item)
