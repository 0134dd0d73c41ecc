"""Give each pair of saved factors to the weight that it adapts, and check that it fits there."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from moefuse.pool.folder import Pair, SavedAdapter
from moefuse.pool.names import Names, Place
from moefuse.pool.sites import Site, Sites
from moefuse.pool.stacks import Branch

_ANOTHER_MODEL = "it was made for another model"
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # of a layer or an expert, in a dotted name


class Target(NamedTuple):
    """What the adapter's config calls a weight: a parameter's name, or its module's."""

    name: str
    is_parameter: bool

    def numbered(self, numbers: list[str]) -> "Target":
        """The like of it in another layer, or another expert."""
        rest = iter(numbers)
        return self._replace(name=_NUMBER.sub(lambda old: next(rest, old[0]), self.name))


def _check_shapes(name: str, pair: Pair, a: list[int], b: list[int], hint: str = "") -> None:
    if [list(pair.a.shape), list(pair.b.shape)] != [a, b]:
        raise ValueError(
            f"`{name}` needs factors of {a} and {b} at the config's rank, got "
            f"{list(pair.a.shape)} and {list(pair.b.shape)}: {_ANOTHER_MODEL}{hint}"
        )


class _Matcher:
    def __init__(self, saved: SavedAdapter, model: Module, sites: Sites) -> None:
        self.config, self.names, self.sites = saved.config, Names(model), sites
        self.owners = {
            parameter: (site, expert if len(site.parameters) > 1 else None)
            for site in sites.chosen
            for expert, parameter in enumerate(site.parameters)
        }
        self.branches: dict[Site, list[Branch]] = defaultdict(list)
        self.found: dict[Site, dict[Place, Target]] = defaultdict(dict)

    def _target_of(self, pair: Pair) -> Target:
        own = [f"{pair.module}.{name}" for name in self.names.own_parameters(pair.module)]
        outermost_first = [name for name in reversed(own) if self.config.targets_parameter(name)]
        if pair.depth < len(outermost_first):
            return Target(outermost_first[pair.depth], True)
        if pair.depth == 0 and self.config.targets_module(pair.module):
            return Target(pair.module, False)
        layer = pair.module + ".base_layer" * pair.depth
        raise ValueError(
            f"it has factors for `{layer}`, where its config targets no weight of this model"
        )

    def add(self, pair: Pair) -> None:
        target = self._target_of(pair)
        place = self.names.place(target.name if target.is_parameter else f"{target.name}.weight")
        if place is None:
            raise ValueError(f"the model has no `{target.name}`: {_ANOTHER_MODEL}")
        if place.parameter not in self.owners:
            raise ValueError(
                f"it adapts `{place.parameter}`, {self.sites.why_not(place.parameter)}"
            )
        site, expert = self.owners[place.parameter]
        place = place if expert is None else place._replace(expert=expert)
        if self.found[site].setdefault(place, target) is not target:
            raise ValueError(f"it has two pairs of factors for `{target.name}`")
        self.branches[site].append(self._branch(pair, target, place, site))

    def _branch(self, pair: Pair, target: Target, place: Place, site: Site) -> Branch:
        name = target.name
        rank, scale = self.config.rank_and_scale(name)
        *experts, outputs, inputs = site.shape
        if experts and place.expert is None:
            return Branch(*self._unstacked(pair, name, rank, site), scale)
        if place.expert is not None and place.expert >= experts[0]:
            raise ValueError(f"the model has no `{name}`: {_ANOTHER_MODEL}")
        rows = outputs // place.parts
        if target.is_parameter and site.transposed:  # PEFT adapts it as it is stored
            _check_shapes(name, pair, [rank, rows], [inputs, rank])
            return Branch(pair.b.mT, pair.a.mT, scale, place.expert)
        _check_shapes(name, pair, [rank, inputs], [rows, rank])
        return Branch(pair.a, pair.b, scale, place.expert, place.part * rows)

    def _unstacked(self, pair: Pair, name: str, rank: int, site: Site) -> tuple[Tensor, Tensor]:
        """A holds an expert's ranks together, and B a rank's experts."""
        (experts, outputs, inputs), config = site.shape, self.config
        shape = self.names.parameters[site.parameters[0]].shape
        if len(shape) - shape.count(0) != 3:  # a quantised loop puts a 0 ahead of it
            raise ValueError(
                f"`{name}` holds all its experts in one matrix, which is not supported"
            )
        if config.predates_fixed_orientation and self.names.is_converted(name):
            raise ValueError(
                f"transformers 4 and 5 store `{name}` differently, and a folder of PEFT "
                f"{config.release} does not tell which it adapts"
            )
        owner = self.names.modules[site.parameters[0].rpartition(".")[0]]
        said_transposed = getattr(owner, "is_transposed", False)
        backwards = config.takes_outputs_first(said_transposed) == site.transposed
        first, second = (outputs, inputs) if backwards else (inputs, outputs)
        hint = f", or not by PEFT {config.release}, as its peft_version implies"
        _check_shapes(name, pair, [experts * rank, first], [second, experts * rank], hint)
        a = pair.a.unflatten(0, (experts, rank))
        b = pair.b.unflatten(1, (rank, experts)).permute(2, 0, 1)
        return (b.mT, a.mT) if backwards else (a, b)

    def _lacking(self) -> Iterator[Target]:
        """The like of what has factors, in the layers and experts that have none."""
        examples = {
            _NUMBER.sub("#", site.name): next(iter(targets.values()))
            for site, targets in self.found.items()
        }
        for site in self.sites.chosen:
            numbers, found = _NUMBER.findall(site.name), self.found.get(site, {})
            if not found and (example := examples.get(_NUMBER.sub("#", site.name))):
                yield example.numbered(numbers)
            have = {(at.part, at.expert) for at in found}
            parts = {at.part: target for at, target in found.items() if at.expert is not None}
            for part, example in parts.items():
                for expert in range(site.shape[0]):
                    if (part, expert) not in have:
                        yield example.numbered([*numbers, str(expert)])

    def check_complete(self) -> None:
        for name, is_parameter in self._lacking():
            if (self.config.targets_parameter if is_parameter else self.config.targets_module)(
                name
            ):
                raise ValueError(
                    f"its config targets `{name}`, but it has no factors for that: "
                    f"{_ANOTHER_MODEL}, or its file is incomplete"
                )

    def check_unchanged(self, key: str, saved: Tensor) -> None:
        """PEFT saves the base weight of an adapted lm_head too."""
        if ".lora_embedding_" in key:
            raise ValueError(f"`{key}` adapts an embedding, which is not supported")
        place = self.names.place(key.replace(".base_layer.", "."))
        if place is None or place.expert is not None:
            raise ValueError(f"`{key}` is neither a LoRA factor nor a weight of this model")
        own = self.names.parameters[place.parameter]
        saved = saved.to(own.device)
        if not (torch.equal(saved.to(own.dtype), own) or torch.equal(own.to(saved.dtype), saved)):
            raise ValueError(f"`{key}` differs from the model's, which all the adapters share")


def match(saved: SavedAdapter, model: Module, sites: Sites) -> dict[Site, list[Branch]]:
    matcher = _Matcher(saved, model, sites)
    for pair in saved.pairs:
        matcher.add(pair)
    matcher.check_complete()
    for key, tensor in saved.others.items():
        matcher.check_unchanged(key, tensor)
    if not matcher.branches:
        raise ValueError("it holds no LoRA factors")
    return matcher.branches
