"""Routing weights: take the factors out of a layer's term, and multiply them ahead of it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Node

from moefuse.ir.formula import Operand
from moefuse.passes.arithmetic import ROUNDINGS, formula_of, inputs_of, unrounded
from moefuse.passes.builder import Builder, aten
from moefuse.passes.matching.frame import Frame, Per
from moefuse.passes.matching.positions import sizes_of
from moefuse.passes.nodes import CAST, input_of, value_of
from moefuse.passes.terms import ONE, Apply, Constant, Element, Term, apply
from moefuse.torch_internals import operator_name

_ROUNDED_TO = {name: dtype for dtype, name in ROUNDINGS.items()}
_OVERLOADS = {
    "where": aten.where.self,
    "pow": aten.pow.Tensor_Tensor,
    **{name: getattr(aten, f"logical_{name}").default for name in ("and", "or", "not")},
}


class Weights(NamedTuple):
    """A slot's routing weight, as arithmetic on the elements of other tensors."""

    term: Term
    reads: dict[Element, Per]


def weights_in(term: Term, frame: Frame) -> Weights | None:
    """The term as a routing weight, if it is the same in every column."""
    reads = {}
    for each in inputs_of(term, lambda _: False):
        if not isinstance(each, Element) or not (kind := frame.factor_kind(each)):
            return None
        reads[each] = kind
    return Weights(term, reads)


def factored(
    term: Term, dtype: torch.dtype, is_factor: Callable[[Term], bool]
) -> tuple[Term, Term]:
    """The term without its factors, and their product."""

    @functools.cache
    def split(part: Term) -> tuple[Term, Term]:
        if is_factor(part):
            return ONE, part
        match unrounded(part, dtype):
            case Apply("mul" | "div" as operator, operands):
                rests, factors = zip(*map(split, operands), strict=True)
                if factors != (ONE, ONE):
                    return apply(operator, *rests), apply(operator, *factors)
        return part, ONE

    rest, factor = split(term)
    return unrounded(rest, dtype), factor


def beneath_wide_casts(scalar: Node) -> Node:
    """Kernels take scalars in fp32, so these casts, which would run on the CPU, can go."""
    wide = (torch.float32, torch.float64)
    while operator_name(scalar) == CAST and value_of(scalar).dtype in wide:
        scalar = input_of(scalar)
    return scalar


def build_weights(build: Builder, weights: Weights, ids: Node, experts: int) -> Node:
    """A matrix of the shape of `ids`, which is tokens by top_k."""
    tokens, top_k = sizes_of(ids)

    def spread(node: Node, kind: Per) -> Node:
        """As a tensor that broadcasts to the slots."""
        if kind is Per.SLOT:
            return build.rows(node, top_k)
        if kind is Per.LAYER and not value_of(node).dim():  # perhaps a Python float, on the CPU
            return build.gather_scalars([beneath_wide_casts(node)])
        if kind in (Per.LAYER, Per.TOKEN):
            return build.rows(node, 1)
        if kind is Per.EXPERT:
            return build.call(
                aten.index.Tensor, build.call(aten.reshape.default, node, [-1]), [ids]
            )
        return build.call(aten.gather.default, build.rows(node, experts), 1, ids)

    inputs = [spread(element.node, kind) for element, kind in weights.reads.items()]
    result = _evaluate(build, weights, inputs, value_of(ids).device)
    if not value_of(result).is_floating_point():
        result = build.cast(result, torch.float32)
    if sizes_of(result) == sizes_of(ids):
        return result
    rows = tokens if isinstance(tokens, int) else build.call(aten.sym_size.int, ids, 0)
    return build.call(aten.expand.default, result, [rows, top_k])


def _evaluate(build: Builder, weights: Weights, inputs: list[Node], device: torch.device) -> Node:
    """In fp32, as the kernels compute."""

    def constant(value: float) -> Node:
        return build.call(aten.full.default, [], value, dtype=torch.float32, device=device)

    if isinstance(weights.term, Constant):
        return constant(weights.term.value)
    formula = formula_of(weights.term, {}, list(weights.reads))
    nodes = {f"scalar{index}": node for index, node in enumerate(inputs)}
    predicates: set[str] = set()

    def operand(name: Operand) -> Node:
        if not isinstance(name, str):
            return constant(name)
        return nodes[name] if name in predicates else build.cast(nodes[name], torch.float32)

    for step in formula.steps:
        operands = [*map(operand, step.operands)]
        if dtype := _ROUNDED_TO.get(step.operator):
            nodes[step.name] = build.cast(operands[0], dtype)
        else:
            nodes[step.name] = build.call(_overload(step.operator), *operands)
        if value_of(nodes[step.name]).dtype is torch.bool:
            predicates.add(step.name)
    return nodes[formula.result]


def _overload(name: str) -> Callable[..., torch.Tensor]:
    if name in _OVERLOADS:
        return _OVERLOADS[name]
    packet = getattr(aten, name)
    return packet.Tensor if "Tensor" in packet.overloads() else packet.default
