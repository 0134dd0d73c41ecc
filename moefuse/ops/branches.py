"""Check the `lora` of `ops.moe`, and part it into operands and what a plan must know."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.ir.options import check_choice
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.ops.arguments import check_tensor
from moefuse.ops.lowrank import LowRank
from moefuse.runtime.operands import ID_DTYPES

Lora = Mapping[str, LowRank | Sequence[LowRank]]
PROJECTIONS = ("gate_up", "gate", "up", "down")


class Branches(NamedTuple):
    """Each branch with the name of its projection."""

    each: tuple[tuple[str, LowRank], ...] = ()
    adapter_ids: Tensor | None = None

    def key(self) -> list[object]:
        """All that the checks and the plan depend on."""
        parts = [part for name, branch in self.each for part in (name, *branch)]
        return [
            (part.shape, part.dtype, part.device) if isinstance(part, Tensor) else repr(part)
            for part in (*parts, self.adapter_ids)
        ]

    def operands(self) -> list[Tensor]:
        """In the order of `MoeSpec.lora_shapes`."""
        ids = self.adapter_ids
        operands = [] if ids is None else [ids.reshape(-1)]
        for _, (a, b, scale, ranks) in self.each:
            operands += [a[None], b[None]] if ids is None else [a, b]
            operands += [part.reshape(-1) for part in (scale, ranks) if isinstance(part, Tensor)]
        return operands


NO_BRANCHES = Branches()


def listed(lora: Lora | None, adapter_ids: Tensor | None) -> Branches:
    if lora is None:
        return NO_BRANCHES
    if not isinstance(lora, Mapping):
        raise TypeError(f"lora must map projections to LowRank, got {type(lora).__name__}")
    found = []
    for name, given in lora.items():
        check_choice("a key of lora", name, PROJECTIONS)
        is_list = isinstance(given, list | tuple) and not isinstance(given, LowRank)
        for branch in given if is_list else [given]:
            if not isinstance(branch, LowRank):
                kind = type(branch).__name__
                raise TypeError(f"lora[{name!r}] must be a LowRank or a list of them, got {kind}")
            found.append((name, branch))
    return Branches(tuple(found), adapter_ids if found else None)


def check_branches(
    branches: Branches, x: Tensor, up: Tensor, down: Tensor, pairing: str, inputs: tuple[str, ...]
) -> tuple[tuple[tuple[str, int, float | None, bool], ...], int | None]:
    """The fields of each `Branch`, and the number of adapters. `inputs` are in the rows' order."""
    (experts, out_features, width), hidden = down.shape, x.shape[-1]
    sizes = {"up": (width, hidden), "down": (out_features, width)}
    if pairing != "none":
        sizes["gate"] = (width, hidden)
    if pairing != "separate":
        sizes["gate_up"] = (up.shape[1], hidden)
    renamed = {"gate_up": "up"} if pairing == "none" else {inputs[0]: "gate", inputs[1]: "up"}
    adapters: list[int | str] = []
    if branches.adapter_ids is not None:
        check_tensor("adapter_ids", branches.adapter_ids, x, ID_DTYPES, x.shape[:-1])
        adapters = ["adapters"]

    fields = []
    for projection, (a, b, scale, ranks) in branches.each:
        name = f"lora[{projection!r}]"
        if projection not in sizes:
            raise ValueError(f"{name} has no projection here: this layer has {', '.join(sizes)}")
        outputs, depth = sizes[projection]
        hint = f", with{'' if adapters else 'out'} adapter_ids"
        check_tensor(f"{name}.a", a, x, COMPUTE_DTYPES, [*adapters, experts, "rank", depth], hint)
        rank, adapters = int(guard_scalar(a.shape[-2])), list(a.shape[:-3])
        check_tensor(f"{name}.b", b, x, COMPUTE_DTYPES, [*adapters, experts, outputs, rank], hint)
        if ranks is not None:
            check_tensor(f"{name}.ranks", ranks, x, (torch.int32,), adapters or _single(ranks))
        if isinstance(scale, Tensor):
            check_tensor(f"{name}.scale", scale, x, (torch.float32,), adapters or _single(scale))
        elif not isinstance(scale, int | float | torch.SymFloat | torch.SymInt):
            raise TypeError(f"{name}.scale must be a number or a tensor, got {scale!r}")
        constant = None if isinstance(scale, Tensor) else float(guard_scalar(scale))
        fields.append((renamed.get(projection, projection), rank, constant, ranks is not None))
    return tuple(fields), int(guard_scalar(adapters[0])) if adapters else None  # type: ignore[arg-type]


def _single(value: object) -> list[int]:
    """The shape of one number, with its dimension or without."""
    return [] if isinstance(value, Tensor) and value.dim() == 0 else [1]
