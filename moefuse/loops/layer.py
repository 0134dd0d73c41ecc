"""The call that a program makes in the place of its loop, with any formats and LoRA added."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moefuse.integrations.adapters import Adapters
from moefuse.ir.branch import Adapted, Branch
from moefuse.ir.spec import MoeSpec, Operands
from moefuse.ops.branches import NO_BRANCHES, Branches, check_branches, listed
from moefuse.ops.lowrank import LowRank
from moefuse.ops.planning import CannotFuse
from moefuse.ops.quantized import Packing, packing_of, read_format, stored
from moefuse.passes.planner import make_plan
from moefuse.runtime.executor import REMEMBERED_CALLS
from moefuse.runtime.operator import call_moe, read_plan


def _formats(packing: Packing) -> tuple[Any, Any]:
    return packing.fields("up"), packing.fields("down")


def _with_formats(spec: MoeSpec, formats: tuple[Any, Any]) -> MoeSpec:
    up, down = (each and read_format(each) for each in formats)
    return dataclasses.replace(spec, up_format=up, down_format=down)


def check_formats(given: Operands[Any], plan: str) -> None:
    """Raises unless the layer can take these quantised stacks."""
    packing = packing_of(given, False, None)
    wanted = _with_formats(read_plan(plan).spec, _formats(packing)).format_shapes(0)
    if (shapes := {name: tuple(t.shape) for name, t in packing.operands().items()}) != wanted:
        raise ValueError(f"its scales must have the shapes {wanted}, got {shapes}")


@functools.lru_cache(maxsize=REMEMBERED_CALLS)
def _cached_plan(
    plain: str,
    transposed: bool,
    formats: tuple[Any, Any],
    fields: tuple[Any, ...],
    adapters: int | None,
) -> tuple[str, str]:
    """The plan, or else the reason for none."""
    plan = read_plan(plain)
    try:
        branches = tuple(Branch(Adapted(name), *rest) for name, *rest in fields)
        spec = _with_formats(plan.spec, formats)
        spec = dataclasses.replace(spec, branches=branches, adapters=adapters)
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
    """`plan` is that of the dense layer without adapters."""
    given = Operands(*operands)
    packing = packing_of(given, False, None)
    if adapters is None and not packing.stacks:
        return call_moe(given, plan)
    branches = NO_BRANCHES if adapters is None else listed(adapters.lora, adapters.ids)
    experts = given.up.shape[0]
    branches = Branches(
        tuple([(name, _cut(each, experts)) for name, each in branches.each]), branches.adapter_ids
    )
    shapes = given.up.shape, given.down.shape
    described = check_branches(branches, given.x, *shapes, pairing, ("gate", "up"))
    given = given._replace(gate=stored(given.gate), up=stored(given.up), down=stored(given.down))
    transposed = guard_scalar(given.up.stride(2) != 1)
    plan, refusal = _plan(plan, transposed, _formats(packing), *described)
    if refusal:
        raise CannotFuse(refusal)
    return call_moe(given, plan, [*packing.operands().values(), *branches.operands()])
