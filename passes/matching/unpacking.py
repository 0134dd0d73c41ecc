"""Read a stack of weights backwards, to find how one arbitrary weight is made of what is stored.

Arithmetic on one byte is run on all 256 of them. That shows what it computes however it is
spelled, overflow and rounding included. A node with no rule becomes an `Element`.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from moefuse.passes.matching.constants import Constants, acts_on_each_element, evaluated
from moefuse.passes.matching.gemms import ExpertGemm
from moefuse.passes.matching.moves import Mover, around
from moefuse.passes.matching.packing import RIGHT_SHIFTS, holds_bytes, is_given
from moefuse.passes.matching.plumbing import INDEX_DTYPES, is_arange
from moefuse.passes.matching.positions import (
    Uneven,
    coordinates,
    divide,
    elements_of,
    fixed,
    flattened,
    is_less,
    join,
    sizes_of,
    whole,
)
from moefuse.passes.matching.views import broadcast, size_in
from moefuse.passes.nodes import CAST, Refusal, input_of, is_tensor, value_of
from moefuse.passes.terms import EXPERT, SLOT, Element, Position, Size, Term
from moefuse.torch_internals import operator_name


class Byte(NamedTuple):
    """`table[byte]`, for the byte at this position among the node's bytes."""

    node: Node
    position: Position
    table: Tensor


class Shifted(NamedTuple):
    """The lowest byte is that of `word >> bits`."""

    word: Element
    bits: int


class Difference(NamedTuple):
    code: Byte
    zero: Byte | Element


class Factors(NamedTuple):
    multipliers: "tuple[Value, ...]"
    divisors: "tuple[Value, ...]" = ()


# A tensor is one known number, and a position an index that is made of the weight's own.
type Value = Tensor | Position | Element | Byte | Shifted | Difference | Factors


def every_byte(dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype)


def factors_in(value: Value) -> Factors:
    return value if isinstance(value, Factors) else Factors((value,))


class StackReader:
    def __init__(self, gemm: ExpertGemm, extents: dict[Term, int]) -> None:
        self.gemm, self.mover, self.constants = gemm, Mover(extents), Constants()
        self.read = functools.cache(self._read)

    def weight(self, within: Position) -> Value:
        """At this position in the matrix of an arbitrary expert."""
        experts, first, second = self.gemm.sizes
        matrix = self._slot if self.gemm.table else whole(EXPERT, experts)
        return self.read(self.gemm.stack, join(matrix, first * second, within))

    @property
    def _slot(self) -> Position:
        assert self.gemm.selector
        return whole(SLOT, elements_of(self.gemm.selector))

    def _read(self, node: Node, position: Position) -> Value:
        if not position.strides and (constant := self.constants[node]) is not None:
            return constant.flatten()[position.offset]
        try:
            if place := self.mover.origin(node, position):
                return self.read(*place)
            if (value := self._by_rule(node, position)) is not None:
                return value
        except Uneven:
            pass
        if holds_bytes(node):
            return Byte(node, position, every_byte(value_of(node).dtype))
        return Element(node, position)

    def _by_rule(self, node: Node, position: Position) -> Value | None:
        name = operator_name(node)
        if is_arange(node):
            return position
        if name in ("aten::index", "aten::embedding"):
            return self._looked_up(node, position)

        def argument(each: Node) -> Value:
            return self.read(each, broadcast(position, sizes_of(node), each))

        if name == "aten::copy":
            return self._cast(node, input_of(node, 1), argument(input_of(node, 1)))
        if not acts_on_each_element(node):
            return None
        values = {each: argument(each) for each in node.all_input_nodes if is_tensor(each)}
        if name == CAST:
            return self._cast(node, input_of(node), values[input_of(node)])
        if (tabulated := _tabulated(node, values)) is not None:
            return tabulated
        operands = [
            values.get(each, each) if isinstance(each, Node) else each for each in node.args
        ]
        if not value_of(node).is_floating_point():
            return self._on_integers(node, *operands)
        return _on_floats(name, *operands) if self._is_fine(node) and not node.kwargs else None

    def _looked_up(self, node: Node, position: Position) -> Value | None:
        table, indices = input_of(node), node.args[1]
        *skipped, index = indices if isinstance(indices, list | tuple) else [indices]
        if any(skipped) or not isinstance(index, Node) or value_of(index).dtype not in INDEX_DTYPES:
            return None
        rows, size, within = sizes = around(table, len(skipped))
        outer, entry, inner = coordinates(position, (rows, elements_of(index), within))
        chosen = self.read(index, entry)
        if isinstance(chosen, Element) and size == self.gemm.sizes[0] and self.gemm.table:
            if chosen is self.read(self.gemm.selector, self._slot):
                chosen = whole(EXPERT, size)
        if isinstance(chosen, Position) and is_less(_highest(chosen), size):
            return self.read(table, flattened([outer, chosen, inner], sizes))
        if not isinstance(chosen, Byte) or outer.strides or inner.strides:
            return None
        if (entries := self.constants[table]) is None:
            if value_of(table).is_meta and not is_given(table):
                raise Refusal("their lookup table holds no values on the meta device", node)
            advice = "make it with `torch.tensor([...])` in the forward"
            raise Refusal(f"their lookup table may change between calls: {advice}", node)
        if not -size <= chosen.table.min() <= chosen.table.max() < size:
            return None
        return chosen._replace(
            table=entries.reshape(sizes)[outer.offset, :, inner.offset][chosen.table]
        )

    def _is_fine(self, node: Node) -> bool:
        """Whether it rounds no more than the layer's own dtype, as each step of the source does."""
        own = value_of(self.gemm.node).dtype
        return torch.finfo(value_of(node).dtype).eps <= torch.finfo(own).eps

    def _cast(self, node: Node, source: Node, value: Value) -> Value | None:
        before, after = value_of(source).dtype, value_of(node).dtype
        if isinstance(value, Tensor):
            return value.to(after)
        if isinstance(value, Byte):
            return value._replace(table=value.table.to(after))
        if after.is_floating_point:
            return value if self._is_fine(node) and not isinstance(value, Shifted) else None
        if before.is_floating_point or after is torch.bool:
            return None
        is_exact = after.is_signed and after.itemsize >= before.itemsize + (not before.is_signed)
        return value if is_exact or isinstance(value, Shifted) else None

    def _on_integers(
        self, node: Node, first: Any = None, second: Any = None, *_: Any
    ) -> Value | None:
        name, number = operator_name(node), _integer(second)
        match first:
            case Element(word) if (
                name in RIGHT_SHIFTS and _holds_words(word) and number is not None
            ):
                return Shifted(first, number) if 0 <= number < 8 * value_of(word).itemsize else None
            case Element(word) if _holds_words(word):
                return _masked(node, Shifted(first, 0), number)
            case Shifted():
                return _masked(node, first, number)
            case Position() if name == "aten::div" and number and number > 0:
                padded = (_highest(first) // number + 1) * number
                return divide(self.mover.refitted(first, padded) or first, number)[0]
            case Byte() if name == "aten::sub" and isinstance(second, Byte | Element):
                dtype = value_of(node).dtype
                if holds_bytes(node) or not dtype.is_signed:
                    advice = "subtract the zero points in int32, or in a float dtype"
                    raise Refusal(f"a difference in {dtype} may wrap around: {advice}", node)
                return Difference(first, second) if not node.kwargs else None
        return None


def _highest(position: Position) -> Size:
    return position.offset + sum((digit.extent - 1) * step for digit, step in position.strides)


def _integer(argument: Any) -> int | None:
    if isinstance(argument, Tensor):
        return None if argument.is_floating_point() else int(argument)
    size = size_in(argument)
    return size if isinstance(size, int) else None


def _holds_words(node: Node) -> bool:
    return value_of(node).dtype in (torch.int16, *INDEX_DTYPES) and is_given(node)


def _masked(node: Node, shifted: Shifted, mask: int | None) -> Byte | None:
    """A field that lies within one byte of a word. The lowest byte comes first in memory."""
    word, (byte, bits) = shifted.word, divmod(shifted.bits, 8)
    if operator_name(node) != "aten::bitwise_and" or not mask or mask not in range(256 >> bits):
        return None
    position = join(word.position, value_of(word.node).itemsize, fixed(byte))
    return Byte(word.node, position, (every_byte() >> bits & mask).to(value_of(node).dtype))


def _tabulated(node: Node, values: dict[Node, Value]) -> Byte | None:
    """Arithmetic on one byte and on known numbers."""
    read = {each: value for each, value in values.items() if isinstance(value, Byte)}
    # A tensor with no dimensions has less say in the dtype of the result.
    known = {
        each: value[None] if value_of(each).dim() else value
        for each, value in values.items()
        if isinstance(value, Tensor)
    }
    places = {(byte.node, byte.position) for byte in read.values()}
    if len(places) != 1 or len(read) + len(known) < len(values):
        return None
    table = evaluated(node, known | {each: byte.table for each, byte in read.items()})
    return None if table is None else Byte(*places.pop(), table)


def _on_floats(name: str, *operands: Any) -> Value | None:
    if not all(
        isinstance(each, Tensor | Element | Byte | Difference | Factors | int | float)
        for each in operands
    ):
        return None
    match name, operands:
        case "aten::sub", (Byte() as code, Byte() | Element() as zero):
            return Difference(code, zero)
        case "aten::ldexp", (first, Byte(table=exponents) as second):
            return _on_floats("aten::mul", first, second._replace(table=exponents.float().exp2()))
        case "aten::reciprocal", (first,):
            return Factors(*reversed(factors_in(first)))
        case "aten::div", (first, second):
            return _on_floats("aten::mul", first, _on_floats("aten::reciprocal", second))
        case "aten::mul", (first, second):
            left, right = factors_in(first), factors_in(second)
            return Factors(left.multipliers + right.multipliers, left.divisors + right.divisors)
    return None
