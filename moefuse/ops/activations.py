"""The activations that have names, and how a user's own is applied."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.ir.options import check_choice

Activation = Callable[..., Tensor]


def biased_swiglu(alpha: float = 1.702, beta: float = 1.0, limit: float = 7.0) -> Activation:
    """`gate * sigmoid(alpha * gate) * (up + beta)` after clamping. The defaults are gpt-oss's."""

    def activation(gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * torch.sigmoid(alpha * gate) * (up + beta)

    return activation


NAMED: dict[str, Activation] = {
    "identity": lambda x: x,
    "relu": lambda x: x.relu(),
    "relu2": lambda x: x.relu().square(),
    "gelu": lambda x: functional.gelu(x),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": lambda x: x * torch.sigmoid(x),
    "biased_swiglu": biased_swiglu(),
}


def _required_parameters(function: Any) -> list[str]:
    """The positional ones. Dynamo cannot trace `inspect.signature` on a lambda."""
    if isinstance(function, functools.partial):
        unbound = _required_parameters(function.func)[len(function.args) :]
        return [name for name in unbound if name not in function.keywords]
    if isinstance(function, torch.nn.Module):
        return _required_parameters(type(function).forward)[1:]
    if isinstance(function, MethodType):
        return _required_parameters(function.__func__)[1:]
    if isinstance(function, FunctionType):
        code = function.__code__
        return list(code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())])
    call = type(function).__call__
    return _required_parameters(call)[1:] if isinstance(call, FunctionType) else []


def resolve(activation: str | Activation, gated: bool) -> Activation:
    """A function of (gate, up) if the layer is gated, else of up."""
    if isinstance(activation, str):
        check_choice("activation", activation, NAMED)
        function = NAMED[activation]
    elif callable(activation) and not isinstance(activation, type):
        function = activation
    else:
        raise TypeError(f"activation must be a name or a function, got {activation!r}")
    if len(_required_parameters(function)) != 2:
        return (lambda gate, up: function(gate) * up) if gated else function
    if not gated:
        raise ValueError("activation takes gate and up, but gate_up holds only one projection")
    return function
