"""Recognise a quantised format in what a stack of weights is made of."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from moefuse.ir.codes import INT4_OFFSET, Code, scale_values
from moefuse.ir.formats import WHOLE, Format
from moefuse.passes.matching.gemms import ExpertGemm
from moefuse.passes.matching.grids import Axis, Grid, axes_of, irregular
from moefuse.passes.matching.packing import is_given
from moefuse.passes.matching.positions import fixed, flattened, join, whole
from moefuse.passes.matching.unpacking import (
    Byte,
    Difference,
    StackReader,
    Value,
    every_byte,
    factors_in,
)
from moefuse.passes.nodes import Refusal, label, value_of
from moefuse.passes.terms import EXPERT, Element, Symbol, Term
from moefuse.torch_internals import outside_any_trace

ROW, RUN = Symbol("a row of the weights"), Symbol("a run of lanes along a row")
LANES = 8  # the codes in an int32. Each is read apart, so that its shift is a known number.
FORM = "only `(code - zero) * scale * global_scale` is read in place"


class Recipe(NamedTuple):
    """An operand: `times * product(multipliers) / product(divisors) + plus`."""

    multipliers: tuple[Grid, ...] = ()
    divisors: tuple[Grid, ...] = ()
    times: float = 1.0
    plus: float = 0.0

    @property
    def grids(self) -> tuple[Grid, ...]:
        return self.multipliers + self.divisors


class Packed(NamedTuple):
    format: Format
    codes: Grid
    recipes: dict[str, Recipe]  # by the names of `Format.weight_operands`
    transposed: bool  # the codes of a row lie apart in memory


class _Weight(NamedTuple):
    """`(code - zero) * scale`."""

    code: Code
    codes: Grid
    zero: Recipe | None
    scale: Recipe


def _stray(node: Node) -> Refusal:
    return Refusal(f"they go through {label(node)} in {value_of(node).dtype}: {FORM}", node)


def _offset(table: Tensor, numbers: Tensor) -> float | None:
    """What the table adds to these numbers, if it adds the same to all that are valid."""
    gaps = (table.double() - numbers)[~numbers.isnan()].unique()
    return float(gaps) if len(gaps) == 1 else None


def _decoding(byte: Byte, lane: int) -> tuple[Code, float]:
    """The code that this lane of a row holds, and what is added to it."""
    for half in (lane, lane + 1):
        for code in Code:
            numbers = code.unpack(every_byte(code.dtype)[:, None])[:, half % code.per_byte]
            offset = _offset(byte.table, numbers)
            if offset == 0 or (offset is not None and code.is_integer):
                if half != lane:
                    raise _misordered(byte.node)
                return code, offset
    raise Refusal(
        "their codes are not decoded as int8, E4M3, E2M1 or unsigned nibbles are, but for an "
        "offset: give any other factor to the scale",
        byte.node,
    )


def _misordered(node: Node) -> Refusal:
    advice = "pack each row's codes next to each other, the earlier one in the lower bits"
    return Refusal(f"their codes lie in another order: {advice}", node)


class _Stack:
    """Some rows of one projection's weights."""

    def __init__(self, gemm: ExpertGemm, transposed: bool, rows: range) -> None:
        self.order = slice(None, None, -1 if transposed else 1)
        self.experts, *self.matrix = map(int, gemm.sizes)
        self.rows, self.depth = rows, self.matrix[self.order][1]
        self.dtype, self.lanes = value_of(gemm.node).dtype, math.gcd(self.depth, LANES)
        self.extents: dict[Term, int] = {EXPERT: self.experts, ROW: len(rows)}
        self.extents[RUN] = self.depth // self.lanes
        self.reader = StackReader(gemm, self.extents)

    def weight(self) -> _Weight:
        first, *others = map(self._lane, range(self.lanes))
        if any(other.codes != first.codes for other in others):
            raise _misordered(first.codes.node)
        if any(other != first for other in others):
            raise Refusal(f"neighbours in a row are dequantised differently: {FORM}")
        return first

    def _lane(self, lane: int) -> _Weight:
        row = join(whole(ROW, len(self.rows)), self.rows.step, fixed(self.rows.start))
        column = join(whole(RUN, self.extents[RUN]), self.lanes, fixed(lane))
        weight = self.reader.weight(flattened([row, column][self.order], self.matrix))
        multipliers, divisors = map(list, factors_in(weight))
        coded = multipliers.pop(self._place_of_code(multipliers))
        byte, zero = coded if isinstance(coded, Difference) else (coded, None)
        if not isinstance(byte, Byte) or not is_given(byte.node):
            raise _stray(getattr(byte, "node", self.reader.gemm.stack))
        code, offset = _decoding(byte, lane)
        scale = self._scale(multipliers, divisors)
        return _Weight(code, self._codes(byte, code, lane), self._zero(zero, code, offset), scale)

    def _place_of_code(self, multipliers: list[Value]) -> int:
        """It is the factor that takes the most values."""

        def variety(value: Value) -> tuple[int, bool]:
            stored = value.code if isinstance(value, Difference) else value
            if not isinstance(stored, Byte | Element):
                return 0, False
            extents = (digit.extent for digit, _ in stored.position.strides)
            return math.prod(extents), isinstance(stored, Byte)

        if not multipliers:
            raise _stray(self.reader.gemm.stack)
        return max(range(len(multipliers)), key=lambda place: variety(multipliers[place]))

    def _grid(self, stored: Byte | Element, dtype: torch.dtype) -> Grid:
        node, position = stored.node, stored.position
        experts, rows, runs = axes_of(node, position, self.extents)
        if experts.block > 1:
            raise irregular(node)
        depth = runs if runs == Axis() else runs._replace(block=runs.block * self.lanes)
        return Grid(node, dtype, int(position.offset), experts, rows, depth)

    def _codes(self, byte: Byte, code: Code, lane: int) -> Grid:
        """As the lane implies that its whole row lies."""
        grid = self._grid(byte, code.dtype)
        stride, left = divmod(grid.depth.stride * code.per_byte, self.lanes)
        if left or (grid.depth.block, grid.rows.entries) != (self.lanes, len(self.rows)):
            raise _misordered(byte.node)
        depth = Axis(code.per_byte, self.depth // code.per_byte, stride)
        return grid._replace(offset=grid.offset - lane // code.per_byte * stride, depth=depth)

    def _zero(self, zero: Byte | Element | None, code: Code, offset: float) -> Recipe | None:
        plus = INT4_OFFSET * (code is Code.INT4) - offset
        if zero is None:
            return Recipe(times=0.0, plus=plus) if offset else None
        if isinstance(zero, Element):
            return Recipe((self._grid(zero, value_of(zero.node).dtype),), plus=plus)
        for dtype in (torch.uint8, torch.int8):
            if (added := _offset(zero.table, every_byte(dtype))) is not None:
                return Recipe((self._grid(zero, dtype),), plus=plus + added)
        raise Refusal(f"their zero points are not stored as plain numbers: {FORM}", zero.node)

    def _scale(self, multipliers: list[Value], divisors: list[Value]) -> Recipe:
        def parted(values: list[Value]) -> tuple[tuple[Grid, ...], float]:
            numbers = [each for each in values if isinstance(each, Tensor | int | float)]
            others = [each for each in values if not isinstance(each, Tensor | int | float)]
            return tuple(map(self._factor, others)), math.prod(map(float, numbers))

        (above, times), (below, over) = parted(multipliers), parted(divisors)
        if not over:
            raise _stray(self.reader.gemm.stack)
        return Recipe(above, below, times / over)

    def _factor(self, factor: Value) -> Grid:
        if isinstance(factor, Element):
            return self._grid(factor, value_of(factor.node).dtype)
        if not isinstance(factor, Byte):
            raise _stray(self.reader.gemm.stack)
        for dtype in (Code.FP8.dtype, torch.uint8):
            numbers = scale_values(every_byte(dtype))
            for held in (numbers, numbers.to(self.dtype).float()):
                # One way to make a power of two gives 0 for the least, which is subnormal.
                if factor.table.float().isclose(held, 2**-23, 2**-127)[~held.isnan()].all():
                    return self._grid(factor, dtype)
        raise Refusal("a scale of one byte is neither E4M3 nor a power of two", factor.node)


def _split(scale: Recipe, rows: int, has_halves: bool) -> tuple[Recipe, Recipe]:
    """The factor with the smallest blocks, and the product of those that are global."""
    finest = max(scale.grids, key=lambda grid: grid.rows.entries * grid.depth.entries, default=None)
    if finest is None:
        return scale, Recipe()
    multipliers, divisors = list(scale.multipliers), list(scale.divisors)
    own = Recipe((finest,)) if finest in multipliers else Recipe((), (finest,))
    (multipliers if own.multipliers else divisors).remove(finest)
    rest = Recipe(tuple(multipliers), tuple(divisors), scale.times)
    for grid in (*rest.grids, *own.divisors):
        if grid.dtype is torch.uint8:
            raise Refusal("a power of two may only multiply, as the finest scale", grid.node)
    for grid in rest.grids:
        is_halved = has_halves and 2 * grid.rows.block == rows
        if grid.depth != Axis() or not (grid.rows == Axis() or is_halved):
            raise Refusal(f"two of their scales vary within a matrix: {FORM}", grid.node)
    return own, rest


def _block(axes: Sequence[Axis]) -> int:
    if len(blocks := {axis.block for axis in axes} - {WHOLE}) > 1:
        raise Refusal(f"their scales and zero points have blocks of two sizes, {sorted(blocks)}")
    return blocks.pop() if blocks else WHOLE


def read_packed(
    gemm: ExpertGemm, transposed: bool, rows: range, has_halves: bool, later: Grid | None
) -> Packed:
    """`later` is a scale that multiplies the product."""
    with outside_any_trace():
        code, codes, zero, scale = _Stack(gemm, transposed, rows).weight()
        if later:
            scale = scale._replace(multipliers=(*scale.multipliers, later))
        scale, rest = _split(scale, len(rows), has_halves)
        recipes = {"scale": scale} | ({"zero": zero} if zero else {})
        blocked = [grid for recipe in recipes.values() for grid in recipe.grids]
        for grid in (*blocked, *rest.grids):
            grid.in_place()  # it refuses one that no views make
        if (stored := codes.in_place()) is None:
            raise Refusal("reading their codes would take a copy: store them contiguously")
    if rest != Recipe():
        recipes["global_scale"] = rest
    try:
        format = Format(
            code,
            _block([grid.rows for grid in blocked]),
            _block([grid.depth for grid in blocked]),
            zeros=zero is not None,
            global_scales=max((g.rows.entries for g in rest.grids), default=int(rest != Recipe())),
        )
    except ValueError as unsupported:
        raise Refusal(str(unsupported)) from None
    return Packed(format, codes, recipes, stored.stride(2) != 1)
