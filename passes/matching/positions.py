"""Arithmetic on positions in a tensor's row-major order, with sizes that may be symbolic.

A position is a sum of digits, such as `slot // top_k * hidden + column`. Dividing one splits a
digit in two, and adding joins such halves again, so equal positions are one term. Nothing here adds
a guard.
"""

import functools
from collections.abc import Iterable, Sequence

import sympy
from torch.fx import Node

from moefuse.passes.nodes import shape_of
from moefuse.passes.terms import Digit, Position, Quotient, Size, Term, quotient

type Sizes = tuple[Size, ...]

ORIGIN = Position(frozenset(), 0)


class Uneven(Exception):
    """A position has no quotient and remainder that are sums of digits."""


@functools.lru_cache(4096)
def simplified(size: Size) -> Size:
    """Numbers become ints, on which arithmetic is much faster."""
    expanded = sympy.expand(size)
    return int(expanded) if expanded.is_number else expanded


def sizes_of(node: Node) -> Sizes:
    return tuple(map(simplified, shape_of(node)))


def product(*sizes: Size) -> Size:
    return functools.reduce(lambda left, right: simplified(left * right), sizes, 1)


def elements_of(node: Node) -> Size:
    return product(*sizes_of(node))


@functools.lru_cache(4096)
def ratio(size: Size, divisor: Size) -> Size | None:
    """The quotient, if it is always exact."""
    if divisor == 0:
        return None
    result = sympy.cancel(sympy.S(size) / divisor)
    return simplified(result) if result.is_integer else None


@functools.lru_cache(4096)
def is_less(size: Size, bound: Size) -> bool:
    """Whether it always is. Counting sizes from 1 lets sympy see the sign of a polynomial."""
    gap = sympy.S(bound - size - 1)
    from_one = {s: sympy.Dummy(nonnegative=True) + 1 for s in gap.free_symbols if s.is_positive}
    return bool(sympy.expand(gap.xreplace(from_one)).is_nonnegative)


def _joined(strides: Iterable[tuple[Digit, Size]], offset: Size) -> Position:
    digits: dict[Digit, Size] = {}
    for digit, stride in strides:
        if digit.extent != 1:
            digits[digit] = simplified(digits.get(digit, 0) + stride)
    for low, stride in digits.items():
        for high in digits:
            if digits[high] == product(stride, low.extent) and high.value is quotient(*low):
                others = [each for each in digits.items() if each[0] not in (low, high)]
                both = Digit(low.value, product(low.extent, high.extent))
                return _joined([*others, (both, stride)], offset)
    return Position(frozenset(digits.items()), simplified(offset))


def whole(value: Term, extent: Size) -> Position:
    """The value, as a position among `extent`."""
    return value if isinstance(value, Position) else _joined([(Digit(value, extent), 1)], 0)


def bare(position: Position, extent: Size) -> Term:
    """The inverse of `whole`."""
    values = (digit.value for digit, _ in position.strides)
    return next((value for value in values if whole(value, extent) is position), position)


def variables_of(position: Position) -> set[Term]:
    values = (digit.value for digit, _ in position.strides)
    return {value.dividend if isinstance(value, Quotient) else value for value in values}


def fixed(offset: Size) -> Position:
    return Position(frozenset(), offset)


def join(high: Position, scale: Size, low: Position) -> Position:
    """`high * scale + low`."""
    scaled = [(digit, product(stride, scale)) for digit, stride in high.strides]
    return _joined([*scaled, *low.strides], high.offset * scale + low.offset)


def divide(position: Position, divisor: Size) -> tuple[Position, Position]:
    """The quotient and the remainder."""
    high, low = [], []
    for digit, stride in position.strides:
        part = ratio(divisor, stride)
        if steps := ratio(stride, divisor):
            high.append((digit, steps))
        elif part and (parts := ratio(digit.extent, part)):
            high.append((Digit(quotient(digit.value, part), parts), 1))
            low.append((Digit(digit.value, part), stride))
        else:
            low.append((digit, stride))
    if isinstance(position.offset, int) and isinstance(divisor, int):
        carried = position.offset // divisor
    else:
        carried = ratio(position.offset, divisor) or 0
    rest = position.offset - carried * divisor
    if not is_less(rest + sum((digit.extent - 1) * stride for digit, stride in low), divisor):
        raise Uneven
    return _joined(high, carried), _joined(low, rest)


def coordinates(position: Position, sizes: Sequence[Size]) -> list[Position]:
    later: list[Position] = []
    for size in reversed(sizes[1:]):
        position, coordinate = divide(position, size)
        later.insert(0, coordinate)
    return [position, *later] if sizes else []


def flattened(point: Sequence[Position], sizes: Sequence[Size]) -> Position:
    """The inverse of `coordinates`."""
    position = ORIGIN
    for coordinate, size in zip(point, sizes, strict=True):
        position = join(position, size, coordinate)
    return position


def span(position: Position, column: Term) -> range | None:
    """The values that the position takes as `column` runs, if they are evenly spaced."""
    match [*position.strides], position.offset:
        case [], int(start):
            return range(start, start + 1)
        case [(Digit(value, int(extent)), int(step))], int(start) if value is column:
            return range(start, start + (extent - 1) * step + 1, step)
    return None
