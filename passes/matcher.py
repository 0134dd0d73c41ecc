"""Recognise a layer of experts in the term that a region computes."""

import math
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moefuse.ir.spec import IdRule, MoeSpec, Operands, Pairing
from moefuse.passes.arithmetic import ROUNDINGS, formula_of, inputs_of, unrounded
from moefuse.passes.nodes import CAST, Refusal, count, input_of, label, shape_of, value_of
from moefuse.passes.plumbing import expert_ids
from moefuse.passes.reader import IdCase, Lens, Reader
from moefuse.passes.regions import Region, summed_dim
from moefuse.passes.terms import (
    EXPERT,
    SLOT,
    UNDEFINED,
    Apply,
    Constant,
    Element,
    Product,
    Term,
    quotient,
)
from moefuse.torch_internals import operator_name


class View(NamedTuple):
    """An operand as part of a node: reshaped, then transposed, then cut in its second dimension."""

    node: Node
    shape: tuple[int, ...] | None = None
    transposed: bool = False
    part: range | None = None


class Match(NamedTuple):
    spec: MoeSpec
    operands: Operands[View]  # all but the scalars
    scalars: list[Node]
    result: Node

    @property
    def transposed(self) -> bool:
        """Whether the up projection's inputs lie apart in memory."""
        up = self.operands.up
        return not guard_or_false(value_of(up.node).stride(1 if up.transposed else 2) == 1)


class Affine(NamedTuple):
    """An expert projection, with its bias if it has one."""

    product: Product
    bias: Element | None

    @property
    def stack_view(self) -> View:
        return View(self.product.stack, None, self.product.transposed, self.product.columns)

    @property
    def bias_view(self) -> View | None:
        bias = self.bias
        return View(bias.node, (-1, bias.width), False, bias.columns) if bias else None


def _affine(term: Term, dtype: torch.dtype) -> Affine | None:
    match term:
        case Product():
            return Affine(term, None)
        case Apply("add", operands):
            match [unrounded(operand, dtype) for operand in operands]:
                case [Product() as product, Element() as bias] | [
                    Element() as bias,
                    Product() as product,
                ]:
                    if bias.row is EXPERT and len(bias.columns) == len(product.columns):
                        return Affine(product, bias)
    return None


def _misfit(term: Term, role: str, advice: str) -> Refusal:
    """Blame the first operand that the term reads, or the arithmetic that it ends in."""
    match term:
        case Apply(operator) if operator in ROUNDINGS.values():
            return Refusal(f"{role} is cast to a dtype other than the weights': {advice}")
        case Apply(operator):
            return Refusal(f"{role} goes through `{operator}`: {advice}")
        case Element(node):
            return Refusal(f"{role} reads {label(node)} at the wrong rows: {advice}", node)
    return Refusal(f"{role} is not what a layer of experts has there: {advice}")


def _weighted_projection(summand: Term, dtype: torch.dtype) -> tuple[Affine, Node | None]:
    summand = unrounded(summand, dtype)
    if down := _affine(summand, dtype):
        return down, None
    advice = "it may only be given the expert's bias, then multiplied by the slot's own weight"
    if isinstance(summand, Apply) and summand.operator == "mul":
        left, right = (unrounded(operand, dtype) for operand in summand.operands)
        for projection, weight in ((left, right), (right, left)):
            if down := _affine(projection, dtype):
                if isinstance(weight, Element) and (weight.row, weight.width) == (SLOT, 1):
                    return down, weight.node
                raise _misfit(weight, "the factor of an expert's output", advice)
        summand = next((each for each in (left, right) if isinstance(each, Apply)), summand)
    raise _misfit(summand, "an expert's output", advice)


def _activation_inputs(
    activation: Term, dtype: torch.dtype
) -> tuple[dict[Term, Affine], list[Element]]:
    """The projections that it reads, those with lower rows first, and its run-time scalars."""
    projections, scalars = {}, []
    for term in inputs_of(activation, lambda part: _affine(part, dtype) is not None):
        if affine := _affine(term, dtype):
            projections[term] = affine
        elif isinstance(term, Element) and count(shape_of(term.node)) == 1:
            scalars.append(term)
        else:
            advice = "it may read only gate, up, their own expert's biases, and single numbers"
            raise _misfit(term, "the activation", advice)
    if len(projections) not in (1, 2):
        raise Refusal(
            f"the activation reads {len(projections)} projections: it may read one or two"
        )
    return dict(
        sorted(projections.items(), key=lambda item: item[1].product.columns.start)
    ), scalars


def _pairing(projections: list[Affine], width: int) -> tuple[Pairing, dict[str, View | None]]:
    """How gate and up lie, and the operands that hold them."""
    *gate, up = projections
    views = {"up": up.stack_view, "up_bias": up.bias_view}
    if not gate:
        return Pairing.NONE, views
    gate_views = {"up": gate[0].stack_view, "up_bias": gate[0].bias_view}

    def cut(part: range) -> dict[str, View | None]:
        return {name: view and view._replace(part=part) for name, view in views.items()}

    rows = range(2 * width)
    for pairing, gate_rows, up_rows in (
        (Pairing.HALVES, rows[:width], rows[width:]),
        (Pairing.INTERLEAVED, rows[::2], rows[1::2]),
    ):
        if (gate_views, views) == (cut(gate_rows), cut(up_rows)):
            return pairing, cut(rows)
    return Pairing.SEPARATE, views | {"gate": gate_views["up"], "gate_bias": gate_views["up_bias"]}


def _token_rows(projections: list[Affine], top_k: int, dtype: torch.dtype) -> Element:
    advice = "each expert must be given its own token's row, unchanged"
    first = projections[0].product
    x, *others = (unrounded(each.product.vector, dtype) for each in projections)
    if not isinstance(x, Element) or x.row is not quotient(SLOT, top_k):
        raise _misfit(x, "the input of an expert", advice)
    if len(x.columns) != shape_of(first.stack)[1 if first.transposed else 2]:
        raise Refusal(f"the input of an expert is broadcast: {advice}", x.node)
    if any(other is not x for other in others):
        raise Refusal(f"gate and up have different inputs: {advice}")
    return x


def _adds_nothing(term: Term) -> bool:
    match term:
        case Apply(operator, operands) if operator == "mul" or operator in ROUNDINGS.values():
            return any(map(_adds_nothing, operands))
    return term is UNDEFINED or term is Constant(0.0)


def _id_rule(summand: Term, in_range: Term, at_the_edge: Term) -> IdRule:
    """The rule that the source follows, given its summand for an id out of range."""
    if _adds_nothing(summand):
        return IdRule.DROP
    if summand is at_the_edge:
        return IdRule.CLAMP
    if summand is in_range:
        return IdRule.WRAP
    raise Refusal("ids out of range are not dropped, clamped or wrapped alike at every use")


def _has_rows(node: Node, rows: int, width: int) -> bool:
    """This guards that two counts are equal, which leaves the token count itself free."""
    value = value_of(node)
    if value.dim() > 1:
        guard_or_false(value.shape[-1] == width)  # if so, the symbol becomes that number
    return guard_or_false(value.numel() == rows * width)


def _beneath_wide_casts(scalar: Node) -> Node:
    """Kernels take scalars in fp32, so these casts, which would run on the CPU, can go."""
    while operator_name(scalar) == CAST and value_of(scalar).dtype in (
        torch.float32,
        torch.float64,
    ):
        scalar = input_of(scalar)
    return scalar


def _final_cast(total: Node) -> Node:
    """The sum, or the cast that is its only use: the kernels can round as they store."""
    match list(total.users):
        case [user] if operator_name(user) == CAST and value_of(user).dtype in ROUNDINGS:
            return user
    return total


def match_region(region: Region) -> Match:
    summands, dim = input_of(region.total), summed_dim(region.total)
    assert dim is not None
    # Reading needs every width as a number.
    *_, (experts, out_features, width) = (gemm.sizes for gemm in (*region.ups, region.down))
    ids, dtype = expert_ids(region.down), value_of(region.down.stack).dtype
    shape = value_of(summands).shape
    top_k, tokens = int(shape[dim]), math.prod(shape[:dim])
    if count(shape_of(summands)[dim + 1 :]) != out_features or not _has_rows(ids, tokens, top_k):
        raise Refusal("the sum after the experts is not one over each token's slots", region.total)

    def summand(case: IdCase) -> Term:
        lens = Lens(SLOT, out_features, range(out_features))
        return Reader(region, ids, top_k, case).read(summands, lens)

    def summand_of(expert: float) -> Term:
        return summand(IdCase(expert, expert, Constant(float(expert))))

    in_range = summand(IdCase(0, experts - 1))
    down, weights = _weighted_projection(in_range, dtype)
    activation = unrounded(down.product.vector, dtype)
    inputs, scalars = _activation_inputs(activation, dtype)
    projections = list(inputs.values())
    for product in (each.product for each in (down, *projections)):
        if product.expert is not EXPERT or value_of(product.stack).dtype != dtype:
            raise Refusal("the projections differ in their expert ids or in their dtype")
    widths = [len(each.product.columns) for each in (down, *projections)]
    if widths != [out_features] + [width] * len(projections):
        raise Refusal("one column of a projection is broadcast: each must be used at full width")
    x = _token_rows(projections, top_k, dtype)
    if not _has_rows(x.node, tokens, x.width):
        raise Refusal("the input has not one row for each token", x.node)
    if weights and not _has_rows(weights, tokens, top_k):
        raise Refusal("there is not one routing weight for each slot", weights)

    pairing, views = _pairing(projections, width)
    views |= {"down": down.stack_view, "down_bias": down.bias_view}
    views |= {"x": View(x.node, (-1, x.width), False, x.columns), "ids": View(ids, (-1, top_k))}
    views["weights"] = View(weights, (-1, top_k)) if weights else None
    operands: Operands[View] = Operands(**views)  # type: ignore[arg-type]
    names = dict(zip(inputs, ("gate", "up")[-len(inputs) :], strict=True))
    result = _final_cast(region.total)
    spec = MoeSpec(
        experts=experts,
        top_k=top_k,
        hidden=len(x.columns),
        width=width,
        out_features=out_features,
        dtype=dtype,
        out_dtype=value_of(result).dtype,
        pairing=pairing,
        activation=formula_of(activation, names, scalars),
        weighted=weights is not None,
        biases=tuple(name for name in operands.present() if name.endswith("_bias")),
        ids_below=_id_rule(summand(IdCase(-math.inf, -1)), in_range, summand_of(0)),
        ids_above=_id_rule(summand(IdCase(experts, math.inf)), in_range, summand_of(experts - 1)),
    )
    numbers = [_beneath_wide_casts(scalar.node) for scalar in scalars]
    return Match(spec, operands, numbers, result)
