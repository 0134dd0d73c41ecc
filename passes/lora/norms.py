"""DoRA's norm of each row of W + s B A, without that matrix.

|W + s B A|^2 = |W|^2 + the sum over ranks of B * (2 s W A^T + s^2 B A A^T)
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from moefuse.ir.linear import LinearPlan, LinearSpec
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.builder import aten, erase_unused
from moefuse.passes.lora.products import Constants, is_number, keeps_values, scalings
from moefuse.passes.lora.rewrite import Arithmetic
from moefuse.passes.nodes import (
    CAST,
    input_of,
    inputs,
    is_tensor,
    reach,
    shape_of,
    swaps_last_two,
    value_of,
)
from moefuse.runtime.operator import LORA_LINEAR
from moefuse.torch_internals import operator_name

Planner = Callable[[LinearSpec], LinearPlan]


class Chain(NamedTuple):
    """A number times a product of matrices, each with whether it is transposed."""

    scale: sympy.Expr
    matrices: tuple[tuple[Node, bool], ...]

    def transposed(self) -> "Chain":
        return Chain(self.scale, tuple((node, not flag) for node, flag in self.matrices[::-1]))


def _is_count(node: Node, size: sympy.Expr) -> bool:
    """0, 1, 2 and so on, in a dtype that holds them all."""
    if operator_name(node) != "prims::iota" or shape_of(node) != (size,):
        return False
    fits = size.is_number and size - 1 <= torch.iinfo(value_of(node).dtype).max
    return fits and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)


def _is_identity(node: Node) -> bool:
    """As `torch.eye` is decomposed."""
    if operator_name(node) != CAST or operator_name(equal := input_of(node)) != "aten::eq":
        return False
    size, (column, row) = shape_of(node)[0], equal.args
    return (
        isinstance(column, Node)
        and isinstance(row, Node)
        and operator_name(column) == "aten::unsqueeze"
        and shape_of(column) == (size, 1)
        and _is_count(input_of(column), size)
        and _is_count(row, size)
    )


def _chains(node: Node, constants: Constants) -> list[Chain]:
    """A matrix as a sum. A node with no rule is a matrix of its own."""
    name = operator_name(node)
    matrices = [each for each in node.args if isinstance(each, Node) and is_tensor(each)]
    alike = [each for each in matrices if shape_of(each) == shape_of(node)]
    if _is_identity(node):
        return [Chain(sympy.S.One, ())]
    if swaps_last_two(node):
        return [chain.transposed() for chain in _chains(input_of(node), constants)]
    if keeps_values(node) and alike:
        return _chains(input_of(node), constants)
    if name == "aten::add" and len(alike) == 2 and not node.kwargs:
        return [chain for each in alike for chain in _chains(each, constants)]
    if name == "aten::mm":
        left, right = (_chains(each, constants) for each in matrices)
        return [Chain(a.scale * b.scale, a.matrices + b.matrices) for a in left for b in right]
    for tensor, other, power in scalings(node):
        if is_number(other) and tensor in alike:
            factor = constants(other) ** power
            return [each._replace(scale=each.scale * factor) for each in _chains(tensor, constants)]
    return [Chain(sympy.S.One, ((node, False),))]


def _squared_rows(node: Node, constants: Constants) -> list[Chain]:
    """The matrix whose rows the node sums the squares of, shortest chain first."""
    if node.target is not aten.sum.dim_IntList or is_number(node):
        return []
    square, dims = input_of(node), node.args[1]
    is_square = square.target is aten.pow.Tensor_Scalar and square.args[1] == 2
    if not is_square or value_of(square).dim() != 2 or dims not in ([0], [1], [-1], [-2]):
        return []
    chains = sorted(_chains(input_of(square), constants), key=lambda chain: len(chain.matrices))
    return chains if dims in ([1], [-1]) else [chain.transposed() for chain in chains]


def _replace(node: Node, build: Arithmetic, chains: list[Chain], plan_for: Planner) -> Node:
    weight, b, a = (build.transposed(*each) for chain in chains for each in chain.matrices)
    outputs, width = map(int, value_of(weight).shape)
    dtypes = value_of(a).dtype, value_of(weight).dtype, torch.float32
    plan = plan_for(LinearSpec(width, outputs, *dtypes, branches=()))
    cross = build.call(LORA_LINEAR, [a, weight], plan.to_json())  # A W^T

    def times(left: Node, right: Any) -> Node:
        return build.call(aten.mul.Tensor, left, right)

    def total(matrix: Node, dim: int) -> Node:
        return build.call(aten.sum.dim_IntList, matrix, [dim])

    weight, a, b = (build.cast(each, torch.float32) for each in (weight, a, b))
    b = times(build.transposed(b, True), build.evaluate(chains[1].scale))
    gram = build.call(aten.mm.default, a, build.transposed(a, True))
    inner = build.call(aten.add.Tensor, times(cross, 2), build.call(aten.mm.default, gram, b))
    own, added = total(times(weight, weight), 1), total(times(b, inner), 0)
    squares = build.call(aten.relu.default, build.call(aten.add.Tensor, own, added))
    shaped = build.call(aten.reshape.default, squares, list(map(int, value_of(node).shape)))
    node.replace_all_uses_with(build.cast(shaped, value_of(node).dtype))
    erase_unused(node)
    return cross


def factor_norms(leaves: list[Node], plan_for: Planner) -> list[Node]:
    """Rewrite the norms that these vectors are made of. Gives the operators that this adds."""

    def is_matrix(node: Node) -> bool:
        return not is_tensor(node) or sum(size != 1 for size in shape_of(node)) > 1

    calls = []
    for node in sorted({*leaves, *reach(leaves, inputs, is_matrix)}):
        chains = _squared_rows(node, constants := Constants())
        if [len(chain.matrices) for chain in chains] != [1, 2] or chains[0].scale != 1:
            continue
        dtypes = {value_of(each).dtype for chain in chains for each, _ in chain.matrices}
        if dtypes <= {*COMPUTE_DTYPES} and not chains[1].scale.has(sympy.nan, sympy.zoo):
            calls.append(_replace(node, Arithmetic(node, constants), chains, plan_for))
    return calls
