"""A model's layers of experts, be they transformers' stacks or loops."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.integrations.adapters import Projection, adaptable
from moefuse.loops import loops_left_alone
from moefuse.loops import quantized as quantized_loops
from moefuse.loops.forward import fused_forward
from moefuse.ops.quantized import Quantized
from moefuse.preparation import prepare
from moefuse.quantization.stack import QuantizedStack

Stacks = Mapping[str, Quantized]  # by role: "gate_up", or "up" with or without "gate"; and "down"


def _named(path: str, module: nn.Module) -> str:
    return f"`{path}` ({type(module).__name__})" if path else type(module).__name__


@dataclass(frozen=True)
class Layer:
    path: str
    module: nn.Module
    projections: Mapping[str, Projection]

    def __str__(self) -> str:
        return _named(self.path, self.module)

    def shape(self, role: str) -> tuple[int, int, int]:
        """A parameter may have room for identity experts, which no projection reads."""
        experts = min(each.experts for each in self.projections.values())
        return experts, self.projections[role].outputs, self.projections[role].inputs

    def weights(self, role: str) -> list[Any]:
        return [attrgetter(path)(self.module) for path in self.projections[role].paths]

    def weight_names(self) -> list[str]:
        """Within the model."""
        paths = (path for each in self.projections.values() for path in each.paths)
        return [f"{self.path}.{path}".removeprefix(".") for path in paths]

    def matrices(self, role: str) -> Sequence[Tensor]:
        """A view of each expert's, as [rows, depth]."""
        experts, rows, depth = self.shape(role)
        transposed = self.projections[role].transposed
        stored = (-1, depth, rows) if transposed else (-1, rows, depth)
        found = [matrix for each in self.weights(role) for matrix in each.reshape(stored)]
        return [matrix.mT if transposed else matrix for matrix in found[:experts]]

    def held(self) -> dict[str, QuantizedStack]:
        """Empty while it is dense."""
        if fused_forward(self.module):
            return dict(getattr(self.module, quantized_loops.STACKS, {}))
        found = {role: self.weights(role)[0] for role in self.projections}
        return {role: each for role, each in found.items() if isinstance(each, QuantizedStack)}

    def check(self, stacks: Stacks) -> None:
        """Raises unless they can take the place of its weights."""
        try:
            given = {role: stack.shape for role, stack in stacks.items()}
            if given != (wanted := {role: self.shape(role) for role in self.projections}):
                raise ValueError(f"it needs weights of {wanted}, got {given}")
            if forward := fused_forward(self.module):
                quantized_loops.check_stacks(self.module, forward.plan, stacks)
            else:
                from moefuse.integrations.experts import check_quantized

                check_quantized(self.module, *map(stacks.__getitem__, self.projections))
        except (TypeError, ValueError) as refusal:
            raise ValueError(f"{self} cannot take this format: {refusal}") from None

    def install(self, stacks: Stacks, dtype: torch.dtype) -> None:
        """`dtype` is that of the dense weights that they stand for."""
        if forward := fused_forward(self.module):
            quantized_loops.hold(self.module, self.projections, stacks, dtype)
            forward.renew(forward.proofs)
        else:
            from moefuse.integrations import experts

            experts.install_quantized(self.module, *map(stacks.__getitem__, self.projections))
            for held in self.held().values():
                held.dtype = dtype


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and with loops fused. Each module then gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def layers_in(model: nn.Module) -> list[Layer]:
    """Those that are fused."""
    found = adaptable(model).items()
    return [Layer(path, model.get_submodule(path), projections) for path, projections in found]


def _out_of_reach(model: nn.Module, layers: Sequence[Layer]) -> dict[str, str]:
    """By path, the experts that cannot be quantised, with the reasons."""
    found = {finding.module: str(finding.reason) for finding in loops_left_alone(model)}
    for layer in layers:
        if (forward := fused_forward(layer.module)) and not layer.held():
            if reason := quantized_loops.obstacle(layer.module, forward.plan):
                found.setdefault(layer.path, reason)
    known = {part for path in found for part in model.get_submodule(path).modules()}
    known.update(part for layer in layers for part in layer.module.modules())
    for path, module in model.named_modules():
        stacks = sum(each.dim() == 3 for each in module.parameters(recurse=False))
        if stacks > 1 and module not in known and "expert" in type(module).__name__.lower():
            found[path] = "moefuse.prepare does not put the fused operator in its place"
    return found


def quantizable_layers(model: nn.Module) -> list[Layer]:
    """Prepares the model. Experts that must stay dense get a warning, or an error if all must."""
    with evaluating(model):
        layers = layers_in(prepare(model))
        refused = _out_of_reach(model, layers)
    layers = [layer for layer in layers if layer.path not in refused]
    reasons = [
        f"{_named(path, model.get_submodule(path))} cannot be quantised: {reason}"
        for path, reason in refused.items()
    ]
    if not layers:
        none = f"model must have layers of experts, got a {type(model).__name__} with none"
        raise ValueError(reasons[0] if reasons else none)
    if reasons:
        warnings.warn(f"{len(reasons)} layers of experts stay dense. {reasons[0]}", stacklevel=3)
    return layers
