"""Recognise an expert in one addend of a token's row, and a layer in the experts."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.ir.formula import Formula
from moefuse.ir.spec import Pairing, Weighing
from moefuse.loops.ledger import Apply, Product, Span, Window, is_zero
from moefuse.passes.lifting import lift
from moefuse.passes.nodes import Refusal

ALIKE = "give every expert the same shapes and arithmetic, and weights of its own"


class Input(NamedTuple):
    """Stands for a projection in an activation."""

    name: str


class Expert(NamedTuple):
    windows: tuple[tuple[str, Window], ...]  # by the operand that each belongs to
    activation: Any
    weighing: Weighing | None
    scale: float

    @property
    def form(self) -> tuple[Any, ...]:
        """What all the experts of a layer share."""
        return [(name, each.shape, each.strides) for name, each in self.windows], *self[1:]


class Slot(NamedTuple):
    expert: Expert | None  # None passes the token on, weighted
    token: Span
    weight: int | None  # its label


def addends(expression: Any) -> list[Any]:
    if is_zero(expression):
        return []
    if _is(expression, "add") and not _affine(expression):
        return [each for part in expression.args for each in addends(part)]
    return [expression]


def _is(expression: Any, name: str) -> bool:
    return isinstance(expression, Apply) and expression.name == name and not expression.keywords


def _affine(expression: Any) -> tuple[Product, Window | None] | None:
    match expression.args if _is(expression, "add") else (expression,):
        case (Product() as product,):
            return product, None
        case (Product() as product, Window() as bias) | (Window() as bias, Product() as product):
            return product, bias
    return None


def _factors(expression: Any) -> list[Any]:
    if _is(expression, "mul"):
        return [each for part in expression.args for each in _factors(part)]
    if (
        _is(expression, "div")
        and isinstance(divisor := expression.args[1], int | float)
        and divisor
    ):
        return [*_factors(expression.args[0]), 1 / divisor]
    return [expression]


def _is_weight(factor: Any) -> bool:
    return isinstance(factor, Span) and factor.step == 0


class _Weight(NamedTuple):
    label: int | None = None
    place: Weighing | None = None
    scale: float = 1.0


def _unweighted(expression: Any, place: Weighing) -> tuple[Any, list[_Weight]]:
    """Split off any routing weight, with the constants that multiply alongside it."""
    factors = _factors(expression)
    weights = [each for each in factors if _is_weight(each)]
    if len(weights) != 1:
        return expression, []
    numbers = [each for each in factors if isinstance(each, int | float)]
    rest = [each for each in factors if each not in (*weights, *numbers)] or [1.0]
    product = functools.reduce(lambda a, b: Apply("mul", torch.mul, (a, b)), rest)
    return product, [_Weight(weights[0].first, place, math.prod(numbers))]


def _projections(activation: Any) -> list[Any]:
    if _affine(activation):
        return [activation]
    if isinstance(activation, Span | Window):
        raise Refusal(
            "an expert's activation reads a tensor besides its projections: "
            "keep to gate, up, their biases and Python numbers"
        )
    parts = activation.args if isinstance(activation, Apply) else ()
    return list(dict.fromkeys(each for part in parts for each in _projections(part)))


def _substituted(expression: Any, inputs: Mapping[Any, Input]) -> Any:
    if _affine(expression):
        return inputs[expression]
    if not isinstance(expression, Apply):
        return expression
    return expression._replace(args=tuple(_substituted(part, inputs) for part in expression.args))


def read_slot(addend: Any) -> Slot:
    output, at_output = _unweighted(addend, Weighing.OUTPUT)
    if isinstance(output, Span) and at_output and at_output[0].scale == 1:
        return Slot(None, output, at_output[0].label)
    if not (down := _affine(output)):
        step = f"goes through `{output.name}`" if isinstance(output, Apply) else "is no projection"
        raise Refusal(
            f"an expert's output {step}: it may only be given the expert's bias, then multiplied "
            "by the slot's own weight"
        )
    activation, at_activation = _unweighted(down[0].vector, Weighing.ACTIVATION)
    found = _projections(activation)
    if len(found) not in (1, 2):
        raise Refusal(f"an expert has {len(found)} projections ahead of its last: use one or two")
    affines = {each: affine for each in found if (affine := _affine(each))}
    found.sort(key=lambda each: affines[each][0].matrix.offset)
    names = dict(zip(found, ("gate", "up")[-len(found) :], strict=True))
    token, at_input = _unweighted(affines[found[0]][0].vector, Weighing.INPUT)
    if not isinstance(token, Span) or len({each.vector for each, _ in affines.values()}) > 1:
        raise Refusal("an expert changes its input ahead of gate and up: do so ahead of the loop")

    weight, *others = [*at_input, *at_activation, *at_output] or [_Weight()]
    if others:
        raise Refusal("an expert is weighted twice: multiply by the slot's weight once")
    projections = {names[each]: affines[each] for each in found} | {"down": down}
    windows = [(name, product.matrix) for name, (product, _) in projections.items()]
    windows += [(f"{name}_bias", bias) for name, (_, bias) in projections.items() if bias]
    activation = _substituted(activation, {each: Input(name) for each, name in names.items()})
    return Slot(Expert(tuple(windows), activation, weight.place, weight.scale), token, weight.label)


class Operand(NamedTuple):
    """A stack of the experts' windows: reshaped, then transposed, then cut to experts and rows."""

    paths: tuple[str, ...]  # of one tensor that holds all the experts, or of one for each
    shape: tuple[int, ...]
    transposed: bool
    rows: range

    @property
    def all_rows(self) -> range:
        return range(self.shape[2 if self.transposed else 1])


def _operand(windows: Sequence[Window], tensors: Mapping[str, Tensor]) -> Operand:
    first, paths = windows[0], tuple(dict.fromkeys(each.path for each in windows))
    stored = tensors[first.path]
    apart = len(paths) == len(windows)
    size = stored.numel() if apart else windows[1].offset - first.offset
    offsets = [first.offset + (0 if apart else index * size) for index in range(len(windows))]
    if (
        len({(tensors[path].shape, tensors[path].dtype) for path in paths}) > 1
        or not (apart or len(paths) == 1)
        or offsets != [each.offset for each in windows]
        or not first.offset < size
        or stored.numel() % size
    ):
        raise Refusal(f"the experts' `{first.path}` do not line up as one stack: {ALIKE}")
    inner = (size,) if len(first.shape) == 1 else (size // stored.shape[-1], stored.shape[-1])
    shape = (stored.numel() * len(paths) // size, *inner)
    for transposed in (False, True)[: len(inner)]:
        whole = torch.empty(inner, device="meta")
        whole = whole.mT if transposed else whole
        start, step = first.offset // whole.stride(0), max(first.strides[0] // whole.stride(0), 1)
        rows = range(len(whole))[start : start + step * first.shape[0] : step]
        part = whole[rows.start : rows.stop : step]
        if (
            whole.numel() == size
            and (part.storage_offset(), part.shape, part.stride()) == first[1:]
        ):
            return Operand(paths, shape, transposed, rows)
    raise Refusal(f"an expert reads an uneven part of `{first.path}`: store its matrix whole")


def _paired(operands: dict[str, Operand]) -> tuple[Pairing, dict[str, Operand]]:
    """Where gate and up are the two parts of one tensor, the operator takes that tensor."""
    if "gate" not in operands:
        return Pairing.NONE, operands
    rows = range(2 * len(operands["up"].rows))
    whole = {name: each._replace(rows=rows) for name, each in operands.items() if "up" in name}
    down = {name: each for name, each in operands.items() if "down" in name}

    def cut(role: str, part: range) -> dict[str, Operand]:
        return {name.replace("up", role): each._replace(rows=part) for name, each in whole.items()}

    for pairing, gate, up in (
        (Pairing.HALVES, rows[: len(rows) // 2], rows[len(rows) // 2 :]),
        (Pairing.INTERLEAVED, rows[::2], rows[1::2]),
    ):
        if operands == cut("gate", gate) | cut("up", up) | down:
            return pairing, whole | down
    return Pairing.SEPARATE, operands


def _formula(activation: Any, names: tuple[str, ...]) -> Formula:
    def function(*projections: Tensor) -> Tensor:
        @functools.cache
        def evaluate(part: Input | Apply) -> Tensor:
            if isinstance(part, Input):
                return projections[names.index(part.name)]
            # A function may work in place, so each gets copies.
            args = [evaluate(a).clone() if isinstance(a, Input | Apply) else a for a in part.args]
            split = len(args) - len(part.keywords)
            return part.function(
                *args[:split], **dict(zip(part.keywords, args[split:], strict=True))
            )

        return evaluate(activation)

    try:
        return lift(function, names, 0)
    except (ValueError, RuntimeError, IndexError) as error:
        raise Refusal(f"an expert's {error}") from None


@dataclass(frozen=True)
class Layer:
    ids: Mapping[Expert, int]
    operands: Mapping[str, Operand]
    pairing: Pairing
    activation: Formula
    example: Expert

    @staticmethod
    def of(experts: set[Expert], tensors: Mapping[str, Tensor]) -> "Layer":
        """Experts are numbered as their weights are stored. The routing has to bear that out."""
        order = {path: position for position, path in enumerate(tensors)}
        ordered = sorted(experts, key=lambda e: [(order[w.path], w.offset) for _, w in e.windows])
        if len(ordered) < 2:
            raise Refusal(
                "the loop is not seen to apply experts to tokens that it picks: give each expert, "
                "of two or three projections, only its own tokens' rows"
            )
        first = ordered[0]
        for other in ordered:
            if other.form != first.form:
                which = other.windows[0][1].path
                raise Refusal(f"the experts differ from one another, at `{which}`: {ALIKE}")
        names = [name for name, _ in first.windows]
        stacks = {n: _operand([dict(e.windows)[n] for e in ordered], tensors) for n in names}
        pairing, operands = _paired(stacks)
        activation = _formula(first.activation, ("gate", "up")[-pairing.projections :])
        ids = {expert: index for index, expert in enumerate(ordered)}
        return Layer(ids, operands, pairing, activation, first)
