"""The call that a program makes in the place of its loop, with any LoRA branches added."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.integrations.adapters import Adapters
from moefuse.ir.branch import Adapted, Branch
from moefuse.ir.spec import Operands
from moefuse.ops.branches import Branches, check_branches, listed
from moefuse.ops.lowrank import LowRank
from moefuse.ops.planning import CannotFuse
from moefuse.passes.planner import make_plan
from moefuse.runtime.executor import REMEMBERED_CALLS
from moefuse.runtime.operator import call_moe, read_plan


@functools.lru_cache(maxsize=REMEMBERED_CALLS)
def _cached_plan(
    plain: str, transposed: bool, fields: tuple[Any, ...], adapters: int | None
) -> tuple[str, str]:
    """The plan, or else the reason for none."""
    plan = read_plan(plain)
    try:
        branches = tuple(Branch(Adapted(name), *rest) for name, *rest in fields)
        spec = dataclasses.replace(plan.spec, branches=branches, adapters=adapters)
    except ValueError as past_a_limit:
        return "", str(past_a_limit)
    return make_plan(spec, plan.device, plan.options, transposed).to_json(), ""


@torch.compiler.assume_constant_result
def _plan(*description: Any) -> tuple[str, str]:
    return _cached_plan(*description)


def _cut(branch: LowRank, experts: int) -> LowRank:
    """A parameter may have room for identity experts too, which no projection reads."""
    a, b, scale, ranks = branch
    if a.shape[-3] <= experts:
        return branch
    return LowRank(a.narrow(-3, 0, experts), b.narrow(-3, 0, experts), scale, ranks)


def fused_layer(
    operands: Sequence[Any], plan: str, pairing: str, adapters: Adapters | None
) -> Tensor:
    """`plan` is that of the layer without adapters."""
    given = Operands(*operands)
    if adapters is None:
        return call_moe(given, plan)
    branches, experts = listed(adapters.lora, adapters.ids), given.up.shape[0]
    branches = Branches(
        tuple([(name, _cut(each, experts)) for name, each in branches.each]), branches.adapter_ids
    )
    shapes = given.up.shape, given.down.shape
    described = check_branches(branches, given.x, *shapes, pairing, ("gate", "up"))
    plan, refusal = _plan(plan, guard_scalar(given.up.stride(2) != 1), *described)
    if refusal:
        raise CannotFuse(refusal)
    return call_moe(given, plan, branches.operands())
