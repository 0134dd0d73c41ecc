"""A forward for PEFT's `ParamWrapper` that Dynamo can trace, and that builds no merged stack."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moefuse.integrations.adapters import Adapters, projections_of, takes_adapters
from moefuse.integrations.peft_layers import (
    Layer,
    adapted_matrix,
    applied_adapters,
    is_flipped,
    is_linear,
    parameter_path,
    scale_tensor,
    stacked_branch,
    unmerge_if_disabled,
    wraps_parameter,
)
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.ops.planning import CannotFuse, warn_of_gradients_as_traced, warn_unfused
from moefuse.passes.fusion import Finding
from moefuse.runtime.operator import needs_gradients
from moefuse.torch_internals import call_before_each_run

_NOT_PREPARED = "call moefuse.prepare(model) after adding the adapters"
_REBUILDS = "PEFT builds a merged copy of `{}` on every call, which breaks the graph: {}"


class WrapperForward:
    """A subclass has a quicker way, and gives None for a call that must go PEFT's own."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        if "adapter_names" not in kwargs:
            call_before_each_run(self, "refresh", None)
            if not (names := applied_adapters(layer)):
                return layer.base_layer(*args, **kwargs)
            if (result := self.adapted(names, args, kwargs)) is not None:
                return result
        return _as_peft_does(layer, args, kwargs)

    def refresh(self, _: None) -> None:
        """The changes that a call makes, which Dynamo is not to trace."""
        unmerge_if_disabled(self.layer)

    def adapted(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@torch.compiler.disable(reason="PEFT makes a new class for the base layer on every call")
def _as_peft_does(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


class ExpertsForward(WrapperForward):
    """Lends the factors to the fused experts, with those of the wrappers around this one."""

    def __init__(self, layer: Layer, role: str, experts: int, flipped: bool) -> None:
        super().__init__(layer)
        self.role, self.experts, self.flipped = role, experts, flipped
        self.base = layer.get_base_layer()
        self.scales: dict[str, Tensor] = {}
        self._made_from: tuple[dict[str, float], torch.device] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy may be loaded onto another device, so it makes its scales anew."""
        return object.__new__, (ExpertsForward,), vars(self) | {"scales": {}, "_made_from": None}

    def refresh(self, _: None) -> None:
        super().refresh(None)
        scaling, device = self.layer.scaling, getattr(self.base, self.layer.parameter_name).device
        if (scaling, device) != self._made_from:
            self.scales = {name: scale_tensor(each, device) for name, each in scaling.items()}
            self._made_from = dict(scaling), device

    def adapted(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer, outer = self.layer, kwargs.get("moefuse_lent")
        if outer is None and not self._may_lend([*args, *kwargs.values()]):
            return None
        branches = [
            stacked_branch(layer, name, self.experts, self.flipped, self.scales[name])
            for name in names
        ]
        lora = {self.role: branches} if outer is None else {self.role: branches, **outer.lora}
        try:
            return layer.base_layer(*args, **{**kwargs, "moefuse_lent": Adapters(lora)})
        except CannotFuse as refusal:
            if outer is not None:
                raise
            warn_unfused("PEFT's LoRA", refusal.args[0])
        return None

    def _may_lend(self, inputs: list[Any]) -> bool:
        if torch.is_grad_enabled():
            tensors = [each for each in inputs if isinstance(each, Tensor)]
            if needs_gradients(*tensors, *self.layer.parameters()):
                warn_of_gradients_as_traced()
                return False
        return takes_adapters(self.base)


class LinearForward(WrapperForward):
    """The branches of a `lora.Linear`, which the backend matches."""

    def adapted(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer, [x] = self.layer, [*args, *kwargs.values()]
        result = base = layer.base_layer(x)
        for name in names:
            a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
            shrunk = functional.linear(x.to(a.dtype), a)
            result = result + functional.linear(shrunk, b) * layer.scaling[name]
        return result.to(base.dtype)


class MatrixForward(WrapperForward):
    """Calls the base with an adapted copy of the matrix, since it may use that in any way."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.path = parameter_path(layer).removeprefix("base_layer.")

    def adapted(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = self.layer
        swapped = {self.path: adapted_matrix(layer, layer.get_param())}
        return torch.func.functional_call(
            layer.base_layer, swapped, args, kwargs, tie_weights=False
        )


def _passes_keywords_on(experts: Any) -> bool:
    """A subclass of transformers' experts may have a forward of its own."""
    if hasattr(experts.forward, "projections"):
        return True
    owner = getattr(getattr(experts, "moefuse_origin", None), "owner", None)
    return owner is not None and type(experts).forward is owner.forward


def _forward_for(layer: Layer) -> WrapperForward | str:
    """A string is the reason for none."""
    base, parameter = layer.get_base_layer(), layer.get_param()
    if "forward" in vars(layer) and not isinstance(layer.forward, WrapperForward):
        return "its forward is wrapped, as by a device map"
    if type(parameter) is not nn.Parameter or parameter.dtype not in COMPUTE_DTYPES:
        return "it needs a plain parameter in bfloat16, float16 or float32"
    for role, projection in projections_of(base).items():
        if projection.paths == (layer.parameter_name,) and _passes_keywords_on(base):
            if layer.num_experts in (1, projection.experts):
                return ExpertsForward(
                    layer, role, projection.experts, is_flipped(layer, projection)
                )
    if parameter.dim() != 2 or hasattr(base.forward, "projections"):
        return f"its experts are not fused; if you have not, {_NOT_PREPARED}"
    return LinearForward(layer) if is_linear(base) else MatrixForward(layer)


def _store_by_columns(layer: Layer) -> None:
    """As PEFT stores b, the numbers of one expert lie as far apart as there are experts."""
    for linear in layer.lora_B.values():
        with torch.inference_mode(linear.weight.is_inference()):
            linear.weight.data = linear.weight.data.mT.contiguous().mT


def _wrappers(model: nn.Module) -> dict[str, Layer]:
    return {path: module for path, module in model.named_modules() if wraps_parameter(module)}


def _within_fused_loops(model: nn.Module) -> set[nn.Module]:
    """A program computes these itself, and calls none of them."""
    blocks = (each for each in model.modules() if hasattr(each.forward, "projections"))
    return {layer for block in blocks for layer in _wrappers(block).values()}


def prepare_wrappers(model: nn.Module) -> None:
    """After the experts themselves have been prepared."""
    within = _within_fused_loops(model)
    for layer in _wrappers(model).values():
        forward = _forward_for(layer)
        if isinstance(forward, WrapperForward):
            layer.forward = forward
        elif layer not in within:
            warn_unfused("PEFT's LoRA", _REBUILDS.format(layer.parameter_name, forward))
        if layer.num_experts > 1 and (isinstance(forward, ExpertsForward) or layer in within):
            _store_by_columns(layer)


def wrappers_left_alone(model: nn.Module) -> list[Finding]:
    """Those that would run PEFT's own forward, each with the reason."""
    found, within = [], _within_fused_loops(model)
    for path, layer in _wrappers(model).items():
        forward = _forward_for(layer)
        prepared = isinstance(layer.forward, WrapperForward) and not isinstance(forward, str)
        if applied_adapters(layer) and not prepared and layer not in within:
            reason = forward if isinstance(forward, str) else _NOT_PREPARED
            found.append(
                Finding("lora", path, "", reason=_REBUILDS.format(layer.parameter_name, reason))
            )
    return found
