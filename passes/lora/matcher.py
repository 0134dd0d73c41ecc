"""From two products in a row to the linear layer that they are a branch of."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import sympy
from torch.fx import Graph, Node

from moefuse.passes.lora.products import (
    Constants,
    Pair,
    Product,
    keeps_values,
    pair_ending_in,
    product_of,
    scalings,
    sources,
)
from moefuse.passes.lora.sums import SIGNS, Sum, SumReader, Term
from moefuse.passes.nodes import CAST, Refusal, consumers_of, label, reach, value_of
from moefuse.torch_internals import operator_name

NO_BASE = (
    "these two low-rank products are not added to a plain linear layer of the same input. "
    "A quantised layer is not fused, and dropout must be off"
)


class LinearMatch(NamedTuple):
    """root = gain * base + the sum of each branch times its coefficient + bias."""

    root: Node
    base: Product
    gain: sympy.Expr
    branches: dict[Pair, sympy.Expr]
    bias: sympy.Expr
    constants: Constants


def _products_of(x: Node) -> list[Product]:
    views = {x, *filter(keeps_values, reach([x], consumers_of, lambda n: not keeps_values(n)))}
    products = (product_of(user) for view in views for user in view.users)
    return [product for product in products if product and product.rows in views]


def _base_input(pair: Pair, constants: Constants) -> Node | None:
    """What the pair shares with a product of the same sizes."""
    sizes = pair.shrink.inputs, pair.expand.outputs
    for source in sources(pair.shrink.rows, constants):
        others = (each for each in _products_of(source.origin) if each != pair.shrink)
        if any((each.inputs, each.outputs) == sizes for each in others):
            return source.origin
    return None


def _is_sum(node: Node) -> bool:
    return operator_name(node) in (*SIGNS, "aten::addmm")


def _onward(node: Node) -> Iterator[Node]:
    """The node, and then each only user that is linear in it."""
    while True:
        yield node
        if len(users := consumers_of(node)) != 1:
            return
        product = product_of(user := users[0])
        adds = product.addend is node if product else _is_sum(user)
        if not (adds or keeps_values(user) or any(scalings(user))):
            return
        node = user


def candidate(node: Node) -> Pair | None:
    """The pair that ends here, if it looks enough like a branch to be reported."""
    product, constants = product_of(node), Constants()
    if not (pair := product and pair_ending_in(product, constants)):
        return None
    if _base_input(pair, constants):
        return pair
    inputs, rank, outputs = sizes = pair.shrink.inputs, pair.expand.inputs, pair.expand.outputs
    is_narrow = all(size.is_number for size in sizes) and 2 * rank <= min(inputs, outputs)
    is_added = any(operator_name(each) in SIGNS for each in _onward(node))
    return pair if is_narrow and is_added else None


def candidates(graph: Graph) -> list[Pair]:
    return list(filter(None, map(candidate, graph.nodes)))


def _check_branch(pair: Pair, branch: Term, base: Term) -> None:
    node, own, shared = pair.shrink.node, branch.source.roundings, base.source.roundings
    if pair.shrink.inputs != base.product.inputs:
        raise Refusal("the layer and its branch cut their input into rows of two widths", node)
    if not shared <= own <= {*shared, pair.shrink.dtype}:
        raise Refusal("the layer and its branch round their input to different dtypes", node)


def _match_at(root: Node, reader: SumReader) -> LinearMatch:
    terms: Sum = reader.read(root)
    bases = [term for term in terms if term and not term.pair]
    branches = {term.pair: term for term in terms if term and term.pair}
    if len(bases) != 1 or not branches:
        raise Refusal(NO_BASE, root)
    for pair, term in branches.items():
        _check_branch(pair, term, bases[0])
    if any(sympy.S(each).has(sympy.nan, sympy.zoo) for each in terms.values()):
        raise Refusal("a scale or a bias is not finite", root)
    for node in sorted(reader.region - {root}):
        if user := next((each for each in consumers_of(node) if each not in reader.region), None):
            raise Refusal(
                f"{label(user)} also uses the result of {label(node)}, which fusing would remove",
                user,
            )
    coefficients = {pair: terms[term] for pair, term in branches.items()}
    bias = terms.get(None, sympy.S.Zero)
    return LinearMatch(
        root, bases[0].product, terms[bases[0]], coefficients, bias, reader.constants
    )


def match_linear(pair: Pair) -> LinearMatch:
    """The earliest sum that holds the most branches, and a cast that narrows it."""
    constants, chain = Constants(), list(_onward(pair.expand.node))
    if (x := _base_input(pair, constants)) is None:
        raise Refusal(NO_BASE, pair.expand.node)
    matches, refusals = [], []
    for root in filter(_is_sum, chain):
        try:
            matches.append(_match_at(root, SumReader(x, pair.expand.outputs, constants)))
        except Refusal as refusal:
            refusals.append(refusal)
    if not matches:
        raise _most_telling(refusals, chain[-1])
    match = max(matches, key=lambda each: len(each.branches))
    after = itertools.takewhile(keeps_values, chain[chain.index(match.root) + 1 :])
    cast = next((node for node in after if operator_name(node) == CAST), None)
    is_rounded = cast and value_of(cast).dtype.itemsize < value_of(match.root).dtype.itemsize
    return match._replace(root=cast) if cast and is_rounded else match


def _most_telling(refusals: list[Refusal], last: Node) -> Refusal:
    """A sum that lacks the base may only be that of the branch's own bias."""
    if telling := [each for each in refusals if not str(each).startswith(NO_BASE)]:
        return telling[0]
    users = " and ".join(map(label, consumers_of(last)))
    return Refusal(f"the branch goes to {users}, and not just to a sum with its layer", last)
