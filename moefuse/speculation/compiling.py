"""Compiling a model's step, so that a CUDA graph of it can tell when it is out of date."""

import functools
import itertools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from moefuse.backend import backend
from moefuse.torch_internals import TRACING_FAILURES

_serial = itertools.count()


def _own_copy(function: Any) -> Callable[..., Tensor]:
    """Dynamo keeps graphs, a limit on them and which sizes vary by a function's code and name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serial)}")
    return types.FunctionType(code, function.__globals__)


def _keywords(model: Any, generation_config: Any) -> dict[str, Any] | None:
    """Those of `torch.compile`, or None where transformers would not compile either."""
    config, quantizer = generation_config.compile_config, getattr(model, "hf_quantizer", None)
    suits_device = model.device.type == "cuda" or getattr(config, "_compile_all_devices", False)
    suits_weights = quantizer is None or quantizer.is_compileable
    if generation_config.disable_compile or not (suits_device and suits_weights):
        return None
    options = {"mode": config.mode, **(config.options or {})} if config else {}
    options["triton.cudagraphs"] = False  # the whole round is captured instead
    return {"options": options, "dynamic": config.dynamic if config else None}


def _as_captured(argument: Any) -> Any:
    """What a CUDA graph keeps of an input. Dynamo passes a float that varies as a tensor."""
    if not isinstance(argument, Tensor):
        return argument
    return argument.item() if argument.is_cpu and not argument.dim() else argument.data_ptr()


def _compile(seen: list[Any], graph: GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
    compiled = backend(graph, inputs, **keywords)

    def run(*arguments: Any) -> Any:
        seen[:] = compiled, *map(_as_captured, arguments)
        return compiled(*arguments)

    return run


class Compiled:
    """A function of a model. It runs eagerly where it cannot be one graph."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._eager = function
        self._keywords: dict[str, Any] | None = None
        self._compiled: Callable[..., Tensor] | None = None
        self._seen: list[Any] = []

    def configure(self, model: Any, generation_config: Any) -> None:
        keywords = _keywords(model, generation_config)
        self._is_wanted = keywords is not None
        if keywords is not None and keywords != self._keywords:
            self._keywords = keywords
            noting = functools.partial(_compile, self._seen)
            copy = _own_copy(self._eager)
            self._compiled = torch.compile(copy, backend=noting, fullgraph=True, **keywords)

    @property
    def last_run(self) -> tuple[Any, ...]:
        """The graph that Dynamo's guards chose, and its inputs. Empty after an eager run.

        It changes when a weight moves or an adapter is switched, which a replay would not see.
        """
        return tuple(self._seen)

    def __call__(self, model: Any, *arguments: Any) -> Tensor:
        self._seen.clear()
        if self._is_wanted and self._compiled:
            try:
                return self._compiled(model, *arguments)
            except TRACING_FAILURES as failure:
                self._compiled = None
                warnings.warn(
                    f"moefuse.speculate runs {type(model).__name__} eagerly, because its step is "
                    "not one graph. If it loops over experts, call moefuse.prepare(model). "
                    + str(failure).strip().partition("\n")[0],
                    stacklevel=2,
                )
        return self._eager(model, *arguments)
