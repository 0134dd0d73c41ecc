"""Gather the weights that a checkpoint stores, often one by one, into the stacks of a model."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moefuse.integrations.checkpoints.files import StoredWeight
from moefuse.integrations.checkpoints.scheme import Method, Scheme
from moefuse.integrations.experts import stack_names
from moefuse.ir.formats import OF_WEIGHTS
from moefuse.ops.quantized import Quantized

STACKS_EXPERTS, JOINS_ROWS = "MergeModulelist", "Concatenate"  # conversions of transformers


def experts_in(model: Any) -> Iterator[tuple[str, Any]]:
    return ((name, each) for name, each in model.named_modules() if hasattr(each, "has_gate"))


def stack_shape(module: Any, name: str) -> tuple[int, int, int]:
    """[E, rows, depth], however the module holds it."""
    experts, rows, depth = getattr(module, name).shape
    return (experts, depth, rows) if module.is_transposed else (experts, rows, depth)


@dataclass
class StoredStack:
    """The weights of one parameter: for each part of its rows, those of each expert."""

    name: str
    module: Any
    parts: list[dict[int, StoredWeight]] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, int, int]:
        return stack_shape(self.module, self.name.rpartition(".")[2])

    def add(self, weight: StoredWeight, part: int, parts: int, is_stacked: bool) -> None:
        self.parts = self.parts or [{} for _ in range(parts)]
        if not is_stacked:
            self.parts[part][int(weight.layer.split(".")[-2])] = weight
        elif self.module.is_transposed and not weight.codes.endswith("_blocks"):
            raise ValueError(f"{weight.codes} must be [E, rows, depth], got a transposed stack")
        else:
            experts = range(len(weight.tensors[weight.codes]))
            self.parts[part] = {each: replace(weight, expert=each) for each in experts}

    def _scheme(self, method: Method) -> Scheme:
        experts = set(range(self.shape[0]))
        for number, part in enumerate(self.parts or [{}]):
            if set(part) != experts:
                role = ("gate", "up")[number] + " " if len(self.parts) == 2 else ""
                raise ValueError(
                    f"{self.name} must have quantised {role}weights for {len(experts)} experts, "
                    f"got {len(part)}: see expert {min(experts ^ set(part))}"
                )
        layers = {each.layer for part in self.parts for each in part.values()}
        schemes = {method.scheme(layer): layer for layer in sorted(layers)}
        if len(schemes) > 1:
            found = " and ".join(f"{scheme} for {layer}" for scheme, layer in schemes.items())
            raise ValueError(f"{self.name} must have one scheme, got {found}")
        return next(iter(schemes))

    def outline(self, method: Method) -> Quantized:
        """On the meta device. One weight is read, so most faults show before the rest loads."""
        scheme = self._scheme(method)
        first = method.read(self.parts[0][0], scheme)
        return scheme.outline(self.shape, len(self.parts), first.scale.dtype)

    def fill(self, stack: Quantized, method: Method) -> None:
        """Reads one weight at a time, and repacks it on the stack's device."""
        scheme, (experts, rows, depth) = self._scheme(method), self.shape
        input_scales: list[Tensor] = []
        for expert in range(experts):
            for number, part in enumerate(self.parts):
                weight = replace(part[expert], device=stack.codes.device)
                read = method.read(weight, scheme)
                wanted = f"{[rows // len(self.parts), depth]} with scales of {stack.scale.dtype}"
                if (found := f"{list(read.shape[1:])} with scales of {read.scale.dtype}") != wanted:
                    raise ValueError(f"{weight.codes} must stand for weights {wanted}, got {found}")
                for name in ("codes", *OF_WEIGHTS):
                    if (tensor := getattr(read, name)) is not None:
                        getattr(stack, name)[expert].chunk(len(self.parts))[number].copy_(tensor[0])
                input_scales += [] if read.input_scale is None else [read.input_scale]
        if stack.input_scale is not None:
            stack.input_scale.copy_(_shared(torch.cat(input_scales).view(experts, -1)))


def _shared(input_scales: Tensor) -> Tensor:
    """From [E, parts]. Gate and up read one rounded input, and the larger scale clips no more."""
    if (input_scales != input_scales[:, :1]).any():
        warnings.warn(
            "gate and up have different input scales in this checkpoint: both use the larger",
            stacklevel=2,
        )
    return input_scales.amax(1)


def find_stacks(model: Any, weights: Iterable[StoredWeight]) -> list[list[StoredStack]]:
    """The two of each module whose experts are quantised. transformers' renamings say where."""
    stacks = {
        f"{path}.{name}": StoredStack(f"{path}.{name}", module)
        for path, module in experts_in(model)
        for name in stack_names(module)
    }
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    for weight in weights:
        target, pattern = rename_source_key(
            weight.name, renamings, converters, model.base_model_prefix, stacks
        )
        if target not in stacks:
            continue
        if pattern is None:
            stacks[target].add(weight, 0, 1, is_stacked=True)
            continue
        patterns = by_pattern[pattern].source_patterns
        steps = [type(each).__name__ for each in by_pattern[pattern].operations]
        if other := [each for each in steps if each not in (STACKS_EXPERTS, JOINS_ROWS)]:
            raise ValueError(
                f"{weight.codes} cannot stay packed: transformers converts it with {other[0]}"
            )
        is_stacked = STACKS_EXPERTS not in steps
        stacks[target].add(weight, patterns.index(pattern), len(patterns), is_stacked)
    pairs = defaultdict(list)
    for stack in stacks.values():
        pairs[stack.module].append(stack)
    return [pair for pair in pairs.values() if any(stack.parts for stack in pair)]
