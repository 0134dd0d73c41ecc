"""Frozen dataclasses to JSON data and back, guided by their type annotations."""

import dataclasses
import typing
from enum import Enum
from typing import Any

import sympy
import torch

from moefuse.ir.sizes import parse_size


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: to_data(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [to_data(item) for item in value]
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return str(value) if isinstance(value, sympy.Expr) else value


def from_data(kind: Any, data: Any) -> Any:
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{name: from_data(hints[name], item) for name, item in data.items()})
    if typing.get_origin(kind) is tuple:
        return tuple(from_data(typing.get_args(kind)[0], item) for item in data)
    if kind is sympy.Expr:
        return parse_size(data)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind(data)
    if kind is torch.dtype:
        data = getattr(torch, data, data)
    if not isinstance(data, kind):
        raise ValueError(f"expected a value of type {kind} in the plan, got {data!r}")
    return data
