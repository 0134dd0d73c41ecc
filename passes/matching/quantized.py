"""Give a matched layer its weights as they are stored, in place of what the graph dequantises."""

from collections.abc import Mapping

import torch
from torch.fx import Node

from moefuse.ir.formats import OPERAND_DTYPES
from moefuse.ir.spec import MoeSpec, Pairing
from moefuse.passes.builder import Builder, aten
from moefuse.passes.matching.formats import Packed, Recipe, read_packed
from moefuse.passes.matching.gemms import ExpertGemm
from moefuse.passes.matching.grids import Axis, Grid
from moefuse.passes.matching.packing import path_to_codes
from moefuse.passes.matching.regions import Region
from moefuse.passes.matching.views import View
from moefuse.passes.nodes import Refusal, shape_of, value_of


def packed_stacks(
    region: Region, views: Mapping[str, View | None], pairing: Pairing
) -> tuple[dict[str, Packed], list[str]]:
    """Those that have a format, and a note on each projection whose format is refused."""
    gemms = {gemm.stack: gemm for gemm in (*region.ups, region.down)}
    packed: dict[str, Packed] = {}
    notes = []
    for side, names in (("up", ("gate", "up")), ("down", ("down",))):
        stacks = {name: view for name in names if (view := views.get(name))}
        if not any(path_to_codes(view.node) or gemms[view.node].table for view in stacks.values()):
            continue
        has_halves = side == "up" and pairing is Pairing.HALVES
        try:
            found = {
                name: _read(gemms[view.node], view, views[f"{name}_scale"], has_halves)
                for name, view in stacks.items()
            }
            if len(formats := dict.fromkeys(each.format for each in found.values())) > 1:
                raise Refusal(f"gate and up have two formats, {' and '.join(map(str, formats))}")
            packed |= found
        except Refusal as refusal:
            # Then the graph holds no stack of the weights on which the layer could run.
            if any(gemms[view.node].table or views[f"{n}_scale"] for n, view in stacks.items()):
                raise Refusal(f"the {side} weights have no format: {refusal}") from None
            notes.append(f"the {side} weights are dequantised on each call: {refusal}")
    return packed, notes


def _read(gemm: ExpertGemm, stack: View, scale: View | None, has_halves: bool) -> Packed:
    assert stack.part
    later = None
    if scale:
        assert scale.shape and scale.part
        experts = Axis(1, int(gemm.sizes[0]), scale.shape[1])
        rows = Axis(1, len(scale.part), scale.part.step)
        later = Grid(
            scale.node, value_of(scale.node).dtype, scale.part.start, experts, rows, Axis()
        )
    return read_packed(gemm, stack.transposed, stack.part, has_halves, later)


def build_packed(build: Builder, stack: str, packed: Packed, spec: MoeSpec) -> dict[str, Node]:
    """The stack's codes and its format's operands, by their names in the layer."""
    shapes, operands = spec.operand_shapes(0), {stack: packed.codes.build(build)}
    for part, recipe in packed.recipes.items():
        node = _build_recipe(build, recipe, OPERAND_DTYPES[part])
        is_global = part == "global_scale"
        operands[f"{stack}_{part}"] = build.call(aten.squeeze.dim, node, 2) if is_global else node
    return {
        name: node
        if shape_of(node) == shapes[name]
        else build.call(aten.expand.default, node, list(shapes[name]))
        for name, node in operands.items()
    }


def _build_recipe(build: Builder, recipe: Recipe, dtypes: tuple[torch.dtype, ...]) -> Node:
    device = value_of(build.anchor).device

    def built(grid: Grid) -> Node:
        if value_of(grid.node).device == device:
            return grid.build(build)
        return build.call(aten.reshape.default, build.gather_scalars([grid.node]), [1, 1, 1])

    if (
        recipe == Recipe(recipe.multipliers[:1])
        and recipe.grids
        and recipe.grids[0].dtype in dtypes
    ):
        return built(recipe.grids[0])
    where = {"dtype": torch.float32, "device": device}
    node = build.call(aten.full.default, [1, 1, 1], recipe.times, **where)
    for operator, grids in (
        (aten.mul.Tensor, recipe.multipliers),
        (aten.div.Tensor, recipe.divisors),
    ):
        for grid in grids:
            node = build.call(operator, node, build.cast(built(grid), torch.float32))
    return build.call(aten.add.Tensor, node, recipe.plus) if recipe.plus else node
