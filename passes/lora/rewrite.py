"""Putting the operator in the place of a matched layer."""

import functools

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols

from moefuse.ir.linear import LinearBranch, LinearPlan, LinearSpec
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.builder import Builder, aten, erase_unused, size_arguments
from moefuse.passes.lora.matcher import LinearMatch
from moefuse.passes.lora.products import Constants, Product, is_number
from moefuse.passes.nodes import Refusal, count, is_tensor, shape_of, value_of
from moefuse.runtime.operator import LORA_LINEAR


class Arithmetic(Builder):
    """Computes coefficients in the graph, as fp32 vectors."""

    def __init__(self, anchor: Node, constants: Constants) -> None:
        super().__init__(anchor)
        self.constants = constants

    def filled(self, number: float) -> Node:
        device = value_of(self.anchor).device
        return self.call(aten.full.default, [1], number, dtype=torch.float32, device=device)

    def flat(self, node: Node) -> Node:
        return node if value_of(node).dim() == 1 else self.call(aten.reshape.default, node, [-1])

    def evaluate(self, expression: sympy.Expr) -> Node:
        if expression.is_number:
            return self.filled(float(expression))
        if expression.is_Pow:
            base, power = expression.args
            return self.call(aten.pow.Tensor_Scalar, self.evaluate(base), int(power))
        if not expression.is_Symbol:
            operator = aten.add.Tensor if expression.is_Add else aten.mul.Tensor
            parts = map(self.evaluate, expression.args)
            return functools.reduce(functools.partial(self.call, operator), parts)
        node = self.constants.nodes[expression]
        if is_tensor(node) and value_of(node).device == value_of(self.anchor).device:
            return self.flat(self.cast(node, torch.float32))
        # Python floats arrive as 0-d CPU tensors. A product moves those with no copy to wait for.
        return self.call(aten.mul.Tensor, self.filled(1.0), node)

    def vector(self, expression: sympy.Expr, size: int) -> Node:
        node = self.evaluate(expression)
        return node if shape_of(node) == (size,) else self.call(aten.expand.default, node, [size])

    def bias(self, expression: sympy.Expr, size: int) -> Node:
        """The layer's own is passed as it is."""
        node = self.constants.nodes.get(expression)
        if node and not is_number(node) and value_of(node).dtype in COMPUTE_DTYPES:
            return self.flat(node)
        return self.vector(expression, size)

    def weight(self, product: Product) -> Node:
        """As [outputs, inputs]."""
        return self.transposed(self.rows(product.matrix, width(product, -1)), True)


def width(product: Product, dim: int) -> int:
    """It becomes a guard."""
    size = value_of(product.matrix).shape[dim]
    if has_free_unbacked_symbols(size) or not guard_scalar(size):
        raise Refusal("a width of the layer is zero, or depends on data", product.node)
    return int(size)


def _parted(coefficient: sympy.Expr, constants: Constants) -> tuple[sympy.Expr, sympy.Expr]:
    """The factor that is one number, and the one that has a number for each output."""
    vectors = [symbol for symbol, node in constants.nodes.items() if not is_number(node)]
    if not coefficient.has(*vectors):
        return coefficient, sympy.S.One
    return coefficient.as_independent(*vectors, as_Add=False)


def spec_of(match: LinearMatch) -> LinearSpec:
    base, branches = match.base, []
    for pair, coefficient in match.branches.items():
        scale, gain = _parted(coefficient, match.constants)
        b_dtype = pair.expand.dtype if gain == 1 else torch.float32
        constant = float(scale) if scale.is_number else None
        branches.append(LinearBranch(width(pair.shrink, -1), pair.shrink.dtype, b_dtype, constant))
    return LinearSpec(
        *(width(base, -2), width(base, -1), base.dtype, base.dtype, value_of(match.root).dtype),
        branches=tuple(branches),
        has_bias=match.bias != 0,
        has_gain=match.gain != 1,
    )


def tokens_of(match: LinearMatch) -> sympy.Expr:
    return count(shape_of(match.base.rows)[:-1])


def replace_linear(match: LinearMatch, plan: LinearPlan) -> Node:
    """Gives the operator's node."""
    root, spec = match.root, plan.spec
    sizes, builder = size_arguments(root), Arithmetic(root, match.constants)
    operands = [builder.rows(match.base.rows, spec.inputs), builder.weight(match.base)]
    if spec.has_bias:
        operands.append(builder.bias(match.bias, spec.outputs))
    if spec.has_gain:
        operands.append(builder.vector(match.gain, spec.outputs))
    for pair, coefficient in match.branches.items():
        scale, gain = _parted(coefficient, match.constants)
        a, b = builder.weight(pair.shrink), builder.weight(pair.expand)
        if gain != 1:
            b = builder.call(aten.mul.Tensor, b, builder.rows(builder.evaluate(gain), 1))
        operands += [a, b, *([] if scale.is_number else [builder.evaluate(scale)])]
    call = builder.call(LORA_LINEAR, operands, plan.to_json())
    is_shaped = shape_of(call) == shape_of(root)
    root.replace_all_uses_with(
        call if is_shaped else builder.call(aten.reshape.default, call, sizes)
    )
    erase_unused(root)
    return call
