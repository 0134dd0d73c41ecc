"""A checkpoint's tensors, and the groups of them that each stand for one quantised weight."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

# How the name of packed codes ends, and how that of the dense weight would.
PACKED_ENDINGS = {".qweight": ".weight", ".weight_packed": ".weight", "_proj_blocks": "_proj"}


def map_tensors(source: str, hub: Mapping[str, Any]) -> dict[str, Tensor]:
    """The shards are mapped into memory, so a tensor is read only when it is used."""
    shards = [SAFE_WEIGHTS_NAME]
    lenient = {**hub, "_raise_exceptions_for_missing_entries": False}
    if index := cached_file(source, SAFE_WEIGHTS_INDEX_NAME, **lenient):
        shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        try:
            tensors |= load_file(str(cached_file(source, shard, **hub)))
        except SafetensorError as failure:
            raise ValueError(f"{shard} of {source} is damaged: {failure}") from failure
    return tensors


@dataclass(frozen=True)
class StoredWeight:
    """Its tensors go by the names that they have in a linear layer, such as "weight_scale"."""

    name: str  # that the dense weight would have
    codes: str
    tensors: Mapping[str, Tensor]
    expert: int | None = None  # the one to read, if the tensors are stacks
    device: torch.device | None = None

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    def key(self, part: str) -> str:
        if self.name.endswith(".weight"):
            return f"{self.layer}.{part}"
        return self.name + f"_{part}".removeprefix("_weight")

    def has(self, part: str) -> bool:
        return self.key(part) in self.tensors

    def first(self, *parts: str) -> str:
        """Of several names for one thing."""
        return next(filter(self.has, parts), parts[0])

    def read(self, part: str, dtypes: Collection[torch.dtype], *shape: int | None) -> Tensor:
        """A size of None is free. One number may be stored in any shape."""
        key, lead = self.key(part), [] if self.expert is None else [len(self.tensors[self.codes])]
        wanted = [*lead, *shape]
        if key not in self.tensors:
            raise ValueError(
                f"the checkpoint must have {key} of shape {_shown(wanted)}, got only "
                f"{', '.join(self.tensors)}"
            )
        tensor = self.tensors[key]
        if tensor.dtype not in dtypes:
            raise ValueError(f"{key} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
        if set(shape) == {1} and tensor.numel() == (lead or [1])[0]:
            tensor = tensor.view(*lead, *[1] * len(shape))
        sizes = zip(wanted, tensor.shape, strict=False)
        if tensor.dim() != len(wanted) or any(size not in (None, got) for size, got in sizes):
            raise ValueError(f"{key} must have shape {_shown(wanted)}, got {list(tensor.shape)}")
        return (tensor if self.expert is None else tensor[self.expert]).to(self.device)


def _shown(shape: Sequence[int | None]) -> str:
    return str(list(shape)).replace("None", "any")


def _dense_name(key: str, tensor: Tensor) -> str | None:
    """Of the weight whose codes these are, if they are codes."""
    for packed, dense in PACKED_ENDINGS.items():
        if key.endswith(packed):
            return key.removesuffix(packed) + dense
    return key if tensor.itemsize == 1 and key.endswith((".weight", "_proj")) else None


def part_weights(
    tensors: Mapping[str, Tensor], parts: Collection[str]
) -> tuple[list[StoredWeight], dict[str, Tensor]]:
    """The quantised weights, and the tensors that are none of their `parts`."""
    weights, rest = [], dict(tensors)
    for key, tensor in tensors.items():
        if name := _dense_name(key, tensor):
            keys = [key, *map(StoredWeight(name, key, {}).key, parts)]
            weights.append(StoredWeight(name, key, {k: rest.pop(k) for k in keys if k in rest}))
    return weights, rest
