"""Frozen dataclasses to JSON data and back, guided by their type annotations."""

import dataclasses
import functools
import json
import typing
from enum import Enum
from types import NoneType
from typing import Any

import sympy
import torch

from moefuse.ir.files import parse
from moefuse.ir.sizes import parse_size

FORMAT_VERSION = 5  # the later formats only added fields, each with a default


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _size_text(size: sympy.Expr) -> str:
    """sympy prints slowly, and each layer of a model has the same sizes."""
    return str(size)


def to_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: to_data(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [to_data(item) for item in value]
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return _size_text(value) if isinstance(value, sympy.Expr) else value


def from_data(kind: Any, data: Any) -> Any:
    if NoneType in typing.get_args(kind):
        return None if data is None else from_data(typing.get_args(kind)[0], data)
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
        raise ValueError(f"expected a value of type {kind}, got {data!r}")
    return data


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps({"format": FORMAT_VERSION, **to_data(value)}, indent=indent)


def read_fields[Stored](kind: type[Stored], data: Any, what: str) -> Stored:
    """`from_data`, with one kind of error for whatever is wrong with the data."""
    try:
        return from_data(kind, data)
    except KeyError as field:
        problem = f"it has the unknown field {field}"
    except (AttributeError, SyntaxError, TypeError, ValueError) as failure:
        problem = str(failure)
    raise ValueError(f"{what} does not hold a {kind.__name__.lower()}: {problem}")


def from_json[Stored](kind: type[Stored], text: str | bytes, what: str = "this plan") -> Stored:
    return read_fields(kind, parse(text, what, FORMAT_VERSION), what)
