"""Check the `lora` of `ops.moe`, and part it into operands and what a plan must know."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.ir.options import check_choice
from moefuse.ops.arguments import Shape, check_tensor
from moefuse.ops.lowrank import (
    LowRank,
    Sizes,
    as_branches,
    check_branch,
    planned_fields,
    vectors_of,
)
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
        for _, branch in self.each:
            factors = [branch.a[None], branch.b[None]] if ids is None else [branch.a, branch.b]
            operands += [*factors, *vectors_of(branch)]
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
        found += [(name, branch) for branch in as_branches(f"lora[{name!r}]", given)]
    return Branches(tuple(found), adapter_ids if found else None)


def check_branches(
    branches: Branches, x: Tensor, up: Shape, down: Shape, pairing: str, inputs: tuple[str, ...]
) -> tuple[tuple[tuple[str, int, float | None, bool], ...], int | None]:
    """The fields of each `Branch`, and the number of adapters. `inputs` are in the rows' order."""
    (experts, out_features, width), hidden = down, x.shape[-1]
    sizes = {"up": (width, hidden), "down": (out_features, width)}
    if pairing != "none":
        sizes["gate"] = (width, hidden)
    if pairing != "separate":
        sizes["gate_up"] = (up[1], hidden)
    renamed = {"gate_up": "up"} if pairing == "none" else {inputs[0]: "gate", inputs[1]: "up"}
    adapters: Sizes = []
    if branches.adapter_ids is not None:
        check_tensor("adapter_ids", branches.adapter_ids, x, ID_DTYPES, x.shape[:-1])
        adapters = ["adapters"]

    fields = []
    for projection, branch in branches.each:
        name = f"lora[{projection!r}]"
        if projection not in sizes:
            raise ValueError(f"{name} has no projection here: this layer has {', '.join(sizes)}")
        adapters = check_branch(name, branch, x, adapters, [experts, *sizes[projection]])
        fields.append((renamed.get(projection, projection), *planned_fields(branch)))
    count = int(guard_scalar(branches.each[0][1].a.shape[0])) if adapters else None
    return tuple(fields), count
