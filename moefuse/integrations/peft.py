"""A forward for PEFT's `ParamWrapper` that Dynamo can trace, and that builds no merged stack."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moefuse.integrations.adapters import (
    Adapters,
    late_adapters_error,
    projections_of,
    takes_adapters,
)
from moefuse.integrations.peft_layers import (
    Layer,
    adapted_matrix,
    applied_adapters,
    is_flipped,
    is_linear,
    keeps_layout,
    layers_by_parameter,
    parameter_path,
    scale_tensor,
    stacked_branch,
    unmerge_if_disabled,
    wraps_parameter,
    wraps_stack,
)
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.ops.planning import CannotFuse, warn_unfused
from moefuse.passes.fusion import Finding
from moefuse.quantization.stack import QuantizedStack
from moefuse.runtime.operator import GRADIENTS_NEEDED, needs_gradients, warn_of_gradients
from moefuse.torch_internals import call_before_each_run

_NAME = "PEFT's LoRA"
_NOT_PREPARED = "call moefuse.prepare(model) after adding the adapters"
_REBUILDS = "PEFT builds a merged copy of `{}` on every call, which breaks the graph: {}"


class WrapperForward(ABC):
    """Takes the place of the layer's forward, which still runs for a call that cannot be fused."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.reason: str | None = None  # why PEFT's forward ran, since the last refresh

    @staticmethod
    def of(module: nn.Module) -> "WrapperForward | None":
        owner = getattr(vars(module).get("forward"), "__self__", None)
        return owner if isinstance(owner, WrapperForward) else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Dynamo guards a method by its code, so layers that are alike can share a graph."""
        layer = self.layer
        if "adapter_names" in kwargs:  # which PEFT refuses, in its own words
            return type(layer).forward(layer, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or self.is_stale():
            call_before_each_run(self, "refresh", None)
        if not (names := applied_adapters(layer)):
            return layer.base_layer(*args, **kwargs)
        try:
            return self.adapted(names, args, kwargs)
        except CannotFuse as refusal:
            if "moefuse_lent" in kwargs:  # the wrapper that lent them falls back
                raise
            reason = refusal.args[0]
        return _as_peft_does(self, reason, args, kwargs)

    def is_stale(self) -> bool:
        return self.reason is not None or self.layer.merged

    def refresh(self, _: None) -> None:
        """The changes that a call makes, which Dynamo is not to trace."""
        self.reason = None
        unmerge_if_disabled(self.layer)

    @abstractmethod
    def adapted(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The base's result with these adapters."""


@torch.compiler.disable(reason="this call needs PEFT's own forward: moefuse.explain says why")
def _as_peft_does(forward: WrapperForward, reason: str, args: Any, kwargs: Any) -> Any:
    """That makes a new class for the base on every call, so Dynamo would recompile without end."""
    forward.reason = reason
    if reason == GRADIENTS_NEEDED:
        warn_of_gradients()
    else:
        warn_unfused(_NAME, reason)
    return type(forward.layer).forward(forward.layer, *args, **kwargs)


class ExpertsForward(WrapperForward):
    """Lends the factors to the fused experts, with those of the wrappers around this one."""

    def __init__(self, layer: Layer, role: str, experts: int, flipped: bool) -> None:
        super().__init__(layer)
        self.role, self.experts, self.flipped = role, experts, flipped
        self.base = layer.get_base_layer()
        self.scales: dict[str, Tensor] = {}
        self._scales_of: tuple[dict[str, float], torch.device] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be loaded onto another device, so it makes its scales anew."""
        return vars(self) | {"scales": {}, "_scales_of": None}

    def _scaling(self) -> tuple[dict[str, float], torch.device]:
        return self.layer.scaling, getattr(self.base, self.layer.parameter_name).device

    def is_stale(self) -> bool:
        return super().is_stale() or self._scaling() != self._scales_of

    def refresh(self, _: None) -> None:
        super().refresh(None)
        scaling, device = self._scaling()
        if (scaling, device) != self._scales_of:
            self.scales = {name: scale_tensor(device, each) for name, each in scaling.items()}
            self._scales_of = dict(scaling), device

    def adapted(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer, outer = self.layer, kwargs.get("moefuse_lent")
        if outer is None:
            self._check_call([*args, *kwargs.values()])
        branches = [
            stacked_branch(layer, name, self.experts, self.flipped, self.scales[name])
            for name in names
        ]
        lora = {self.role: branches} if outer is None else {self.role: branches, **outer.lora}
        return layer.base_layer(*args, **{**kwargs, "moefuse_lent": Adapters(lora)})

    def _check_call(self, inputs: list[Any]) -> None:
        # Quantised experts have no other forward, and give gradients through their definition.
        if torch.is_grad_enabled() and not isinstance(self.layer.get_param(), QuantizedStack):
            tensors = [each for each in inputs if isinstance(each, Tensor)]
            if needs_gradients(*tensors, *self.layer.parameters()):
                raise CannotFuse(GRADIENTS_NEEDED)
        if not takes_adapters(self.base):
            raise CannotFuse("its experts have been switched to another implementation")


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
    if "forward" in vars(layer) and not WrapperForward.of(layer):
        return "its forward is wrapped, as by a device map"
    if (
        type(parameter) not in (nn.Parameter, QuantizedStack)
        or parameter.dtype not in COMPUTE_DTYPES
    ):
        return "it needs a plain parameter in bfloat16, float16 or float32"
    for role, projection in projections_of(base).items():
        fits = layer.num_experts in (1, projection.experts)
        if projection.paths == (layer.parameter_name,) and fits and _passes_keywords_on(base):
            return ExpertsForward(layer, role, projection.experts, is_flipped(layer, projection))
    if len(parameter.shape) != 2 or hasattr(base.forward, "projections"):
        return f"{_NOT_PREPARED}; if you have, it cannot fuse these experts"
    return LinearForward(layer) if is_linear(base) else MatrixForward(layer)


def _store_by_columns(layer: Layer) -> None:
    """As PEFT stores b, the numbers of one expert lie as far apart as there are experts."""
    for b in (linear.weight for linear in layer.lora_B.values()):
        if not keeps_layout(b):
            with torch.inference_mode(b.is_inference()):
                b.data = b.data.mT.contiguous().mT


def _wrappers(model: nn.Module) -> dict[str, Layer]:
    return {path: module for path, module in model.named_modules() if wraps_parameter(module)}


def _within_fused_loops(model: nn.Module) -> set[nn.Module]:
    """A program computes these itself, and calls none of them."""
    blocks = (each for each in model.modules() if hasattr(vars(each).get("forward"), "projections"))
    return {layer for block in blocks for layer in _wrappers(block).values()}


def _check_no_target_is_missed(model: nn.Module) -> None:
    """PEFT looks for parameters, so it passes over quantised stacks."""
    configs = [c for part in model.modules() for c in vars(part).get("peft_config", {}).values()]
    targets = tuple(f".{t}" for c in configs for t in getattr(c, "target_parameters", None) or ())
    adapted = layers_by_parameter(model)
    for path, module in model.named_modules() if adapted else ():  # a config may outlive its layers
        is_target = f".{path}".replace(".base_layer", "").endswith(targets)
        if isinstance(module, QuantizedStack) and is_target and path not in adapted:
            raise late_adapters_error(path)


def prepare_wrappers(model: nn.Module) -> None:
    """After the experts themselves have been prepared."""
    _check_no_target_is_missed(model)
    within = _within_fused_loops(model)
    for layer in _wrappers(model).values():
        forward = _forward_for(layer)
        if isinstance(forward, WrapperForward):
            layer.forward = forward.forward
        elif layer not in within:
            warn_unfused(_NAME, _REBUILDS.format(layer.parameter_name, forward))
        if wraps_stack(layer) and (isinstance(forward, ExpertsForward) or layer in within):
            _store_by_columns(layer)


def wrappers_left_alone(model: nn.Module) -> list[Finding]:
    """Those for which a call that has just been made ran PEFT's own forward, with the reasons."""
    found, within = [], _within_fused_loops(model)
    for path, layer in _wrappers(model).items():
        if ours := WrapperForward.of(layer):
            reason = ours.reason
        else:
            forward = _forward_for(layer)
            advice = forward if isinstance(forward, str) else _NOT_PREPARED
            reason = None if layer in within else _REBUILDS.format(layer.parameter_name, advice)
        if reason and applied_adapters(layer):
            found.append(Finding("lora", path, "", reason=reason))
    return found
