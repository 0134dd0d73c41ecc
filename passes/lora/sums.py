"""Reading a node as a sum of products of one input, each with a coefficient."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.lora.products import (
    Constants,
    Pair,
    Product,
    Source,
    is_number,
    keeps_values,
    pair_ending_in,
    product_of,
    scalings,
    sources,
)
from moefuse.passes.nodes import Refusal, count, input_of, is_tensor, label, shape_of, value_of
from moefuse.torch_internals import operator_name

SIGNS = {"aten::add": 1, "aten::sub": -1}


class Term(NamedTuple):
    """The input times a weight, or times the two factors of `pair`."""

    product: Product
    source: Source
    pair: Pair | None = None


# A coefficient is the same for every token. That of None is the bias.
Sum = dict[Term | None, sympy.Expr]


def _scaled(terms: Sum, factor: sympy.Expr) -> Sum:
    return {term: coefficient * factor for term, coefficient in terms.items()}


def _added(left: Sum, right: Sum) -> Sum:
    return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}


class SumReader:
    """A node that holds no product of `x` reads as an empty sum."""

    def __init__(self, x: Node, outputs: sympy.Expr, constants: Constants) -> None:
        self.x, self.outputs, self.constants = x, outputs, constants
        self.region: set[Node] = set()  # the nodes that the sums stand for
        self.read: Callable[[Any], Sum] = functools.cache(self._read)

    def _read(self, node: Any) -> Sum:
        if not is_tensor(node) or node <= self.x or value_of(node).dtype not in COMPUTE_DTYPES:
            return {}
        if terms := self._by_rule(node):
            self.region.add(node)
        return terms

    def _by_rule(self, node: Node) -> Sum:
        if product := product_of(node):
            return self._product(product)
        if keeps_values(node):
            return self.read(input_of(node))
        if (sign := SIGNS.get(operator_name(node))) and any(map(self.read, node.args[:2])):
            left, right = (self._addend(each, node) for each in node.args[:2])
            alpha = node.args[2] if len(node.args) > 2 else node.kwargs.get("alpha", 1)
            return _added(left, _scaled(right, sign * self.constants(alpha)))
        for tensor, other, power in scalings(node):
            if terms := self.read(tensor):
                return _scaled(terms, self._constant(other, node) ** power)
        return {}

    def _product(self, product: Product) -> Sum:
        node, terms = product.node, self._term(product)
        if product.addend is None or not (terms or self.read(product.addend)):
            return terms
        if not terms:
            raise Refusal("a product of another input is added to the layer's", node)
        alpha, beta = (self.constants(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
        addend = {} if beta == 0 else self._addend(product.addend, node)  # 0 ignores even a NaN
        return _added(_scaled(terms, alpha), _scaled(addend, beta))

    def _term(self, product: Product) -> Sum:
        if product.outputs != self.outputs:
            return {}
        if (source := next(sources(product.rows, self.constants))).origin is self.x:
            return {Term(product, source): sympy.S.One}
        if pair := pair_ending_in(product, self.constants):
            for source in sources(pair.shrink.rows, self.constants):
                if source.origin is self.x:
                    self.region |= {pair.shrink.node, *pair.link.path}
                    return {Term(product, source, pair): source.factor * pair.link.factor}
        return {}

    def _addend(self, argument: Any, user: Node) -> Sum:
        if not (terms := self.read(argument)):
            return {None: self._constant(argument, user)}
        if count(shape_of(argument)) != count(shape_of(user)):
            raise Refusal(f"{label(user)} broadcasts a product over more tokens", user)
        return terms

    def _constant(self, argument: Any, user: Node) -> sympy.Expr:
        """A number, or one for each output."""
        if not self.read(argument):
            if is_number(argument):
                return self.constants(argument)
            shape = shape_of(argument)
            if count(shape) == shape[-1] == self.outputs:
                return self.constants(argument)
        raise Refusal(
            f"{label(user)} takes {label(argument)}, which differs from token to token, ahead of "
            "the sum of the layer and its branch: add those two first",
            user,
        )
