"""The weights of a model that can take an adapter for each request, and why the others cannot."""

from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from torch import nn

from moefuse.integrations.adapters import adaptable
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.loops.discovery import has_loop, seems_to_route
from moefuse.pool.layers import is_conv1d, projects_by_weight


class Site(NamedTuple):
    kind: Literal["linear", "router", "experts"]
    path: str  # of its module
    parameters: tuple[str, ...]  # one, or one for each expert
    shape: tuple[int, ...]  # [outputs, inputs], after the number of experts if it has some
    role: str = ""  # of experts: their projection, as `ops.moe` calls it
    transposed: bool = False

    @property
    def name(self) -> str:
        return f"{self.path}.{self.role}".strip(".")

    def weight_in(self, model: nn.Module) -> Any:
        """Its first parameter, or the quantised stack in the place of that."""
        return attrgetter(self.parameters[0])(model)

    def is_named_by(self, target: str) -> bool:
        """By its kind, or by whole words in the name of its parameter."""
        return target == self.kind or f".{target}." in f".{self.parameters[0]}."


def _is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def bodies_of(model: Any) -> list[nn.Module]:
    """The parts that are given the batch's tokens. A vision tower's rows are not requests."""
    if not hasattr(model, "get_decoder"):
        return [model]
    return [
        model.get_decoder(),
        *([model.get_encoder()] if model.config.is_encoder_decoder else []),
    ]


def head_of(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_decoder") else None


def _expert_lists(model: nn.Module) -> Iterator[str]:
    """An expert in a list sees tokens that were gathered from all the requests."""
    for path, module in model.named_modules():
        for name, child in module.named_children():
            if isinstance(child, nn.ModuleList | nn.ModuleDict) and (
                "expert" in name or (has_loop(module) and seems_to_route(module))
            ):
                yield f"{path}.{name}".strip(".")


def _matrix_site(path: str, module: nn.Module, beside_experts: bool) -> Site | None:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if type(weight) is not nn.Parameter or weight.dim() != 2 or "forward" in vars(module):
        return None
    parameters = (f"{path}.weight".strip("."),)
    if is_conv1d(module):
        return Site("linear", path, parameters, tuple(weight.mT.shape), transposed=True)
    if type(module).forward is nn.Linear.forward:
        return Site("linear", path, parameters, tuple(weight.shape))
    if beside_experts and projects_by_weight(module):
        return Site("router", path, parameters, tuple(weight.shape))
    return None


class Sites:
    """Of a prepared model. `chosen` are those that `targets` name."""

    def __init__(self, model: nn.Module, targets: Collection[str] | None) -> None:
        self._fused = adaptable(model)
        self._gathering = [*self._fused, *_expert_lists(model)]
        modules = dict(model.named_modules())
        parts = [*bodies_of(model), head_of(model)]
        self._parts = [path for path, module in modules.items() if module in parts]
        self._possible = [
            site
            for site in (*self._matrices(modules), *self._experts())
            if self._sees_requests(site.path) and site.weight_in(model).dtype in COMPUTE_DTYPES
        ]
        self.chosen = self._possible if targets is None else self._named_by(targets)
        if not self.chosen:
            raise ValueError(
                "the pool would adapt nothing: it needs linear layers or experts in bfloat16, "
                "float16 or float32"
            )

    def _sees_requests(self, path: str) -> bool:
        return any(_is_within(path, part) for part in self._parts)

    def _is_gathered(self, path: str) -> bool:
        return any(_is_within(path, outer) for outer in self._gathering)

    def _matrices(self, modules: dict[str, nn.Module]) -> Iterator[Site]:
        blocks = {path.rpartition(".")[0] for path in self._fused}
        for path, module in modules.items():
            site = _matrix_site(path, module, path.rpartition(".")[0] in blocks)
            if site and not self._is_gathered(path):
                yield site

    def _experts(self) -> Iterator[Site]:
        for path, projections in self._fused.items():
            for role, each in projections.items():
                parameters = tuple(f"{path}.{name}".strip(".") for name in each.paths)
                shape = (each.experts, each.outputs, each.inputs)
                yield Site("experts", path, parameters, shape, role, each.transposed)

    def _named_by(self, targets: Collection[str]) -> list[Site]:
        for target in targets:
            if not any(site.is_named_by(target) for site in self._possible):
                words: set[str] = {site.kind for site in self._possible}
                words |= {
                    s.parameters[0].removesuffix(".weight").split(".")[-1] for s in self._possible
                }
                raise ValueError(
                    f"target {target!r} names nothing that the pool can adapt: expected words "
                    f"such as {', '.join(sorted(words))}"
                )
        return [site for site in self._possible if any(map(site.is_named_by, targets))]

    def why_not(self, parameter: str) -> str:
        """For a parameter of no chosen site."""
        if any(parameter in site.parameters for site in self._possible):
            return "which is not among the pool's targets"
        if not self._sees_requests(parameter):
            return "which is outside the language model, where a row need not be a request"
        if self._is_gathered(parameter):
            return "which is in a layer of experts, and is no projection of fused ones"
        return "which is no plain weight of a linear layer, a router or fused experts"
