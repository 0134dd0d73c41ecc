"""Every change that a pool makes to its model, each with the step that undoes it."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from moefuse.integrations import adapters
from moefuse.ops.lowrank import LowRank
from moefuse.pool.assignment import Assignment
from moefuse.pool.generation import generation_methods
from moefuse.pool.layers import AdaptedLinear, AdaptedRouter, ExpertAdapters, Linear
from moefuse.pool.scope import HeadScope, Scope
from moefuse.pool.sites import Site, bodies_of, head_of
from moefuse.pool.stacks import Stack

_MARK = "moefuse_has_pool"


def check_attachable(model: nn.Module) -> None:
    if any(_MARK in vars(module) for module in model.modules()):
        raise ValueError("the model has a pool already: detach that first")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("the model has PEFT's layers: give the pool the base model")
    devices = sorted({str(each.device) for each in model.parameters()})
    if len(devices) != 1 or devices == ["meta"]:
        raise ValueError(f"the model's weights must be on one CPU or GPU, got {devices}")


class Attachment(ExitStack):
    def __init__(
        self, model: nn.Module, stacks: Mapping[Site, Stack], assignment: Assignment
    ) -> None:
        super().__init__()
        self.scopes: list[Scope] = []
        scope_of = self._open_scopes(model, assignment)
        experts: dict[str, dict[str, LowRank]] = defaultdict(dict)
        for site, stack in stacks.items():
            module = model.get_submodule(site.path)
            if site.kind == "experts":
                experts[site.path][site.role] = stack.factors
                continue
            if type(module) is nn.Linear:
                self.callback(setattr, module, "__class__", nn.Linear)
                module.__class__ = Linear
            layer = AdaptedRouter if site.kind == "router" else AdaptedLinear
            adapted = layer(module, stack.factors, scope_of[module], model)
            self._set(module, "forward", adapted.forward)
        for path, lora in experts.items():
            module = model.get_submodule(path)
            adapters.attach(module, ExpertAdapters(lora, scope_of[module]))
            self.callback(adapters.detach, module)
        for name, value in {_MARK: True, **generation_methods(model, assignment)}.items():
            self._set(model, name, value)

    def _set(self, module: nn.Module, name: str, value: Any) -> None:
        own = vars(module)
        if name in own:
            self.callback(setattr, module, name, own[name])
        else:
            self.callback(own.pop, name, None)
        setattr(module, name, value)

    def _open_scopes(self, model: nn.Module, assignment: Assignment) -> dict[nn.Module, Scope]:
        """Gives each module's."""
        scope_of: dict[nn.Module, Scope] = {}
        head = head_of(model)
        spans = [(Scope(assignment), body, body) for body in bodies_of(model)]
        spans += [(HeadScope(assignment), model, head)] if head else []
        for scope, called, part in spans:
            self.scopes.append(scope)
            for hook in scope.span(called):
                self.enter_context(hook)
            scope_of |= dict.fromkeys(part.modules(), scope)
        return scope_of
