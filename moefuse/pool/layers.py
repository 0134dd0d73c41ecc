"""What the layers of a model run while a pool is attached to it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from moefuse.integrations.adapters import Adapters
from moefuse.loops.discovery import required_parameters
from moefuse.loops.replica import replicate
from moefuse.ops import lora_linear
from moefuse.ops.lowrank import LowRank
from moefuse.pool.scope import Scope

_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.float)


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which stores its weight as [inputs, outputs]."""
    return (type(module).__module__, type(module).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


class Linear(nn.Linear):
    """Dynamo holds static every size that it reaches through one of torch's own classes."""


class AdaptedLinear:
    def __init__(self, module: Any, factors: LowRank, scope: Scope, model: Any) -> None:
        self.module, self.factors, self.scope, self.model = module, factors, scope, model
        self.transposed = is_conv1d(module)

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            x, weight = x.to(dtype), weight.to(dtype)
        ids, options = self.scope.ids_for(x.shape[:-1]), self.model.moefuse_options
        return lora_linear(x, weight, bias, lora=self.factors, adapter_ids=ids, **options)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.module.weight
        return self.project(input, weight.mT if self.transposed else weight, self.module.bias)


class _Projecting(TorchFunctionMode):
    """Gives `project` each call of `linear` on a weight, or on a cast of it."""

    def __init__(self, weight: Tensor, project: Callable[..., Tensor]) -> None:
        super().__init__()
        self.weights, self.project, self.projected = [weight], project, False

    def _is_weight(self, value: object) -> bool:
        return any(value is weight for weight in self.weights)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear and len(args) > 1 and self._is_weight(args[1]):
            self.projected = True
            return self.project(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if func in _CASTS and self._is_weight(args[0]):
            self.weights.append(result)
        return result


@torch.no_grad()
def projects_by_weight(router: nn.Module) -> bool:
    """Whether its forward, which does more than project, is seen to call `linear` on its weight."""
    twin: Any = replicate(router)
    others = [None] * (len(required_parameters(twin)) - 1)
    tokens = twin.weight.new_empty(2, twin.weight.shape[1])
    with contextlib.suppress(Exception), _Projecting(twin.weight, functional.linear) as watch:
        twin(tokens, *others)  # what follows the projection may need real arguments
    return watch.projected


class AdaptedRouter(AdaptedLinear):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        watch = _Projecting(self.module.weight, self.project)
        with watch:
            result = type(self.module).forward(self.module, *args, **kwargs)
        if not watch.projected:
            raise RuntimeError(
                f"{type(self.module).__name__} did not project by its weight, so it cannot take "
                "adapters: leave it out of the pool's targets"
            )
        return result


class ExpertAdapters:
    """The source that a module of experts asks on each call."""

    def __init__(self, lora: Mapping[str, LowRank], scope: Scope) -> None:
        self.lora, self.scope = dict(lora), scope

    def __call__(self, tokens: int) -> Adapters:
        return Adapters(self.lora, self.scope.ids_for((tokens,)))
