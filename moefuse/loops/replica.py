"""A module's state, as a copy without weights and as a value that equal modules share."""

from collections import deque
from collections.abc import Hashable, Iterator
from copy import copy as shallow_copy
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from moefuse.integrations.adapters import ATTACHMENT
from moefuse.integrations.peft_layers import base_modules, is_lora_layer, parameter_path
from moefuse.torch_internals import (
    COMPILED_CALL,
    MODULE_REGISTRIES,
    outside_any_call,
    tensor_tables,
)

_BOOKKEEPING = {*vars(nn.Module()), "forward", COMPILED_CALL, ATTACHMENT}
_DEPTH = 2  # of objects within objects, such as configurations, in which a change is noticed


def attributes(module: nn.Module) -> dict[str, Any]:
    """What the module's own code has set on it, besides its parameters, buffers and children."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, part in base_modules(module):
        for table in (*tensor_tables(part), attributes(part)):
            for name, tensor in table.items():
                if isinstance(tensor, Tensor):
                    yield f"{prefix}.{name}".removeprefix("."), tensor


class Unadapted(nn.Module):
    """Stands for a LoRA layer, so that one proof holds whatever its adapters are."""

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer, self.training = base_layer, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.base_layer(*args, **kwargs)

    @property
    def weight(self) -> Tensor:
        """Good for its dtype and shape alone: a product with it would pass the adapters by."""
        with outside_any_call():
            return torch.empty_like(self.base_layer.weight)  # type: ignore[arg-type]


def replicate(module: nn.Module) -> nn.Module:
    """A copy in eval mode, with meta tensors and no hooks or LoRA, for a probe to change."""
    copies: dict[int, Any] = {}

    def copy(item: Any) -> Any:
        if type(item) in (list, tuple, set):
            return type(item)(map(copy, item))
        if type(item) is dict:
            return {key: copy(value) for key, value in item.items()}
        if isinstance(item, dict | list | set | deque | numpy.ndarray):
            return shallow_copy(item)
        if isinstance(item, MethodType) and id(item.__self__) in copies:
            return MethodType(item.__func__, copy(item.__self__))
        if id(item) in copies or not isinstance(item, Tensor | nn.Module):
            return copies.get(id(item), item)
        if isinstance(item, Tensor):
            twin: Any = torch.empty(item.shape, dtype=item.dtype, device="meta")
            copies[id(item)] = nn.Parameter(twin, False) if isinstance(item, nn.Parameter) else twin
            return copies[id(item)]
        if is_lora_layer(item):
            copies[id(item)] = Unadapted(copy(item.base_layer))
            return copies[id(item)]
        twin = copies[id(item)] = object.__new__(type(item))
        nn.Module.__init__(twin)
        registries = {name: dict(vars(item)[name]) for name in MODULE_REGISTRIES}
        vars(twin).update(copy(attributes(item) | registries), training=False)
        return twin

    return copy(module)


class Effects(NamedTuple):
    """What a forward sets on its modules, the same on every call."""

    constants: tuple[tuple[str, str, Any], ...]  # a module's path, a name and a value
    dtypes: tuple[tuple[str, torch.dtype], ...]

    @staticmethod
    def between(before: nn.Module, after: nn.Module) -> "Effects":
        old = {path: attributes(part) for path, part in before.named_modules()}
        constants = [
            (path, name, value)
            for path, part in after.named_modules()
            for name, value in attributes(part).items()
            if isinstance(value, bool | int | float | str | torch.dtype)
            and old.get(path, {}).get(name) is not value
        ]
        dtypes = {path: tensor.dtype for path, tensor in tensors_of(before)}
        recast = [(p, t.dtype) for p, t in tensors_of(after) if dtypes.get(p, t.dtype) != t.dtype]
        return Effects(tuple(constants), tuple(recast))

    def apply(self, module: nn.Module) -> None:
        for path, name, value in self.constants:
            setattr(module.get_submodule(path), name, value)
        for path, dtype in self.dtypes:
            tensor = dict(tensors_of(module))[path]
            tensor.data = tensor.data.to(dtype)


def _contents(item: Any, depth: int) -> tuple[Any, int]:
    """The container in which a setting keeps its own, if it has one, and the depth left there."""
    if isinstance(item, dict | list | tuple | set | deque):
        return item, depth
    opaque = isinstance(item, Tensor | nn.Module | type | FunctionType | MethodType | ModuleType)
    return None if opaque or not depth else getattr(item, "__dict__", None), depth - 1


def settings_within(item: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Each such container, outermost first."""
    inner, depth = _contents(item, depth)
    if inner is not None:
        yield inner
        for part in inner.values() if isinstance(inner, dict) else inner:
            yield from settings_within(part, depth)


class _Identity:
    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item

    def __hash__(self) -> int:
        return id(self.item)


def _is_only_its_attributes(item: Any) -> bool:
    """A `functools.partial`, for one, keeps its arguments elsewhere."""
    return type(item).__new__ is object.__new__ and not getattr(item, "__slots__", None)


def fingerprint(module: nn.Module) -> Hashable:
    """Equal for modules that make the same calls, whatever their weights hold."""
    numbers: dict[int, int] = {}
    described: dict[int, Any] = {}

    def describe(item: Any, depth: int = _DEPTH) -> Any:
        if item is None or isinstance(item, int | float | str):
            return repr(item)
        if isinstance(item, Tensor):  # its number tells which tensors are tied
            return numbers.setdefault(id(item), len(numbers)), type(item), item.shape, item.dtype
        if isinstance(item, nn.Module):
            if id(item) in numbers:
                return numbers[id(item)]
            numbers[id(item)] = len(numbers)
            if is_lora_layer(item):
                return type(item), parameter_path(item), describe(item.base_layer)
            state = attributes(item)
            for name in MODULE_REGISTRIES:
                state |= vars(item)[name]
            return type(item), *state, *map(describe, state.values())
        if isinstance(item, MethodType):
            return item.__func__, describe(item.__self__, depth)
        if isinstance(item, numpy.ndarray):
            return item.shape, item.tobytes()
        inner, depth = _contents(item, depth)
        if inner is None:
            return _Identity(item)
        if id(item) not in described:
            kind = type(item) if inner is item or _is_only_its_attributes(item) else _Identity(item)
            names, parts = (inner, inner.values()) if isinstance(inner, dict) else ((), inner)
            described[id(item)] = kind, *names, *[describe(each, depth) for each in parts]
        return described[id(item)]

    return describe(module)
