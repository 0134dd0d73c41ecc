"""Recognise a layer of experts in the term that a region computes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from moefuse.ir.spec import IdRule, MoeSpec, Operands, Pairing, Weighing
from moefuse.passes.arithmetic import ROUNDINGS, formula_of, inputs_of, unrounded
from moefuse.passes.matching.dense import dense_summand
from moefuse.passes.matching.formats import Packed
from moefuse.passes.matching.frame import Frame, Per, Row, frame_of, row_in
from moefuse.passes.matching.gemms import Dispatch
from moefuse.passes.matching.packing import path_to_codes
from moefuse.passes.matching.plumbing import distinct_choices, filling_of
from moefuse.passes.matching.positions import elements_of, sizes_of
from moefuse.passes.matching.quantized import packed_stacks
from moefuse.passes.matching.reader import IdCase
from moefuse.passes.matching.regions import Ending, Region
from moefuse.passes.matching.summand import LayerReader
from moefuse.passes.matching.sums import accumulation
from moefuse.passes.matching.views import View
from moefuse.passes.matching.weighing import Weights, beneath_wide_casts, factored, weights_in
from moefuse.passes.matching.zeros import vanishes
from moefuse.passes.nodes import CAST, Refusal, first_accepted, label, value_of
from moefuse.passes.terms import (
    COLUMN,
    INPUT,
    ONE,
    OUTPUT,
    UNDEFINED,
    ZERO,
    Apply,
    Constant,
    Element,
    Product,
    Term,
    apply,
)
from moefuse.torch_internals import operator_name


class Match(NamedTuple):
    spec: MoeSpec
    operands: Operands[View]  # all but the routing weights and the scalars
    weights: Weights | None
    scalars: list[Node]
    result: Node
    addend: Node | None  # the tensor onto which the source scatters, unless that is zeros
    packed: dict[str, Packed]  # the stacks that are read as they are stored
    notes: list[str]

    @property
    def transposed(self) -> bool:
        """Whether the up projection's inputs lie apart in memory."""
        if packed := self.packed.get("up"):
            return packed.transposed
        up = self.operands.up
        return not guard_or_false(value_of(up.node).stride(1 if up.transposed else 2) == 1)


class Affine(NamedTuple):
    """An expert projection, with its bias if it has one, and the scale of its codes' product."""

    product: Product
    bias_view: View | None = None
    scale_view: View | None = None

    def views(self, name: str) -> dict[str, View | None]:
        stack = View(self.product.stack, None, self.product.transposed, self.product.columns)
        return {name: stack, f"{name}_bias": self.bias_view, f"{name}_scale": self.scale_view}


def _row_view(element: Element, row: Row) -> View:
    return View(element.node, (-1, row.width), False, row.columns)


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


class _Layer:
    """The parts of a summand. Each method refuses a part that no layer of experts has."""

    def __init__(self, summand: Term, frame: Frame, dtype: torch.dtype) -> None:
        self.frame, self.dtype = frame, dtype
        self.factors: dict[Weighing, Term] = {}
        self.down = self._down(self._unweighed(summand, Weighing.OUTPUT))
        self.activation = self._unweighed(self.down.product.vector, Weighing.ACTIVATION)
        self.projections, self.scalars = self._activation_inputs()
        ups = [each.product for each in self.projections.values()]
        for product in (self.down.product, *ups):
            if product.expert is not frame.expert or value_of(product.stack).dtype != dtype:
                raise Refusal("the projections differ in their expert ids or in their dtype")
        widths = [len(each.columns) for each in (self.down.product, *ups)]
        if widths != [frame.out_features] + [frame.width] * len(ups):
            raise Refusal(
                "one column of a projection is broadcast: each must be used at full width"
            )
        self.x = self._token_rows(ups)

    def _unweighed(self, term: Term, place: Weighing) -> Term:
        def is_factor(part: Term) -> bool:
            weights = weights_in(part, self.frame)
            if weights and place is Weighing.ACTIVATION:  # its formula keeps single numbers
                return any(kind is not Per.LAYER for kind in weights.reads.values())
            return weights is not None

        rest, factor = factored(term, self.dtype, is_factor)
        if factor is not ONE:
            self.factors[place] = factor
        return rest

    def _affine(self, term: Term, column: Term) -> Affine | None:
        if isinstance(term, Product):
            return Affine(term)
        if isinstance(term, Apply) and term.operator in ("add", "mul"):
            operands = [unrounded(operand, self.dtype) for operand in term.operands]
            for inner, other in (operands, operands[::-1]):
                if isinstance(other, Element) and (found := self._affine(inner, column)):
                    view = self._own_row(other, found.product, column)
                    if view and term.operator == "add" and not found.bias_view:
                        return found._replace(bias_view=view)
                    if view and term.operator == "mul" and isinstance(inner, Product):
                        if path_to_codes(inner.stack):
                            return found._replace(scale_view=view)
        return None

    def _own_row(self, element: Element, product: Product, column: Term) -> View | None:
        """The element as one of a matrix that has a number for each expert and each output."""
        row = row_in(element, self.frame.expert, column)
        if row and len(row.columns) == len(product.columns):
            if value_of(element.node).numel() == self.frame.experts * row.width:
                return _row_view(element, row)
        return None

    def _down(self, term: Term) -> Affine:
        if down := self._affine(term, OUTPUT):
            return down
        advice = "it may only be given the expert's bias, then multiplied by the slot's own weight"
        if isinstance(term, Apply) and term.operator == "mul":
            operands = [unrounded(operand, self.dtype) for operand in term.operands]
            for projection, weight in (operands, operands[::-1]):
                if self._affine(projection, OUTPUT):
                    raise _misfit(weight, "the factor of an expert's output", advice)
        raise _misfit(term, "an expert's output", advice)

    def _activation_inputs(self) -> tuple[dict[Term, Affine], list[Element]]:
        """The projections that it reads, those with lower rows first, and its run-time scalars."""
        projections, scalars = {}, []
        for term in inputs_of(self.activation, lambda part: bool(self._affine(part, COLUMN))):
            if affine := self._affine(term, COLUMN):
                projections[term] = affine
            elif isinstance(term, Element) and elements_of(term.node) == 1:
                scalars.append(term)
            else:
                advice = "it may read only gate, up, their own expert's biases, and single numbers"
                raise _misfit(term, "the activation", advice)
        if len(projections) not in (1, 2):
            raise Refusal(
                f"the activation reads {len(projections)} projections: it may read one or two"
            )
        by_row = sorted(projections.items(), key=lambda item: item[1].product.columns.start)
        return dict(by_row), scalars

    def _token_rows(self, ups: list[Product]) -> View:
        advice = "each expert must be given its own token's row, at most times the slot's weight"
        x, *others = (unrounded(each.vector, self.dtype) for each in ups)
        if any(other is not x for other in others):
            raise Refusal(f"gate and up have different inputs: {advice}")
        if not isinstance(x, Element):
            x = self._unweighed(x, Weighing.INPUT)
        row = row_in(x, self.frame.token, INPUT) if isinstance(x, Element) else None
        if not isinstance(x, Element) or not row:
            raise _misfit(x, "the input of an expert", advice)
        if any(len(row.columns) != sizes_of(up.stack)[-2 if up.transposed else -1] for up in ups):
            raise Refusal(f"the input of an expert is broadcast: {advice}", x.node)
        return _row_view(x, row)

    def weighing(self) -> tuple[Weighing, Weights | None]:
        """Where the routing weights apply, and what they are."""
        factors = dict(self.factors)
        # Without a bias, the down projection is linear.
        if factors.keys() == {Weighing.ACTIVATION, Weighing.OUTPUT} and not self.down.bias_view:
            factors = {Weighing.OUTPUT: apply("mul", *factors.values())}
        if len(factors) > 1:
            raise Refusal(
                f"an expert is weighed at its {' and at its '.join(reversed(factors))}: "
                "apply every factor at one place"
            )
        for place, factor in factors.items():
            plain = unrounded(factor, self.dtype)
            return place, weights_in(plain if isinstance(plain, Element) else factor, self.frame)
        return Weighing.OUTPUT, None


def _pairing(projections: list[Affine]) -> tuple[Pairing, dict[str, View | None]]:
    """How gate and up lie, and the operands that hold them."""
    *gate, up = projections
    views = up.views("up")
    if not gate:
        return Pairing.NONE, views
    gate_views = gate[0].views("up")

    def cut(part: range) -> dict[str, View | None]:
        return {name: view and view._replace(part=part) for name, view in views.items()}

    gate_rows, up_rows = gate[0].product.columns, up.product.columns
    if pairing := Pairing.of_rows(gate_rows, up_rows):
        if (gate_views, views) == (cut(gate_rows), cut(up_rows)):
            return pairing, cut(range(2 * len(up_rows)))
    return Pairing.SEPARATE, views | gate[0].views("gate")


def _id_rule(summand: Callable[[IdCase], Term], experts: int, beyond: list[IdCase]) -> IdRule:
    """The rule that the source follows for the ids on one side of the valid ones."""
    defined = {summand(case) for case in beyond} - {UNDEFINED}
    if all(map(vanishes, defined)):
        return IdRule.DROP
    edge = 0.0 if beyond[0].high < 0 else experts - 1.0
    if defined == {summand(IdCase(edge, edge, Constant(edge)))}:
        return IdRule.CLAMP
    if beyond[0].high < 0 and defined == {summand(IdCase(0, experts - 1))}:
        return IdRule.WRAP
    raise Refusal("ids out of range are not dropped, clamped or wrapped alike at every use")


def _specialised_top_k(frame: Frame, ids: Node) -> int:
    if isinstance(frame.top_k, int):
        return frame.top_k
    if sizes_of(ids)[-1] != frame.top_k:
        raise Refusal("the number of experts for each token varies: make it a constant", ids)
    return int(value_of(ids).shape[-1])


def _has_rows(node: Node, width: int, ids: Node, top_k: int) -> bool:
    """This guards that two counts are equal, which leaves the token count itself free."""
    value = value_of(node)
    if value.dim() > 1 and width > 1:
        guard_or_false(value.shape[-1] == width)  # if so, the symbol becomes that number
    return guard_or_false(value.numel() * top_k == value_of(ids).numel() * width)


def _check_factors(weights: Weights, ids: Node, top_k: int, experts: int) -> None:
    widths = {Per.SLOT: top_k, Per.TOKEN: 1, Per.TOKEN_AND_EXPERT: experts}
    for element, kind in weights.reads.items():
        if kind in widths and not _has_rows(element.node, widths[kind], ids, top_k):
            raise Refusal("there is not one routing weight for each slot", element.node)
        if kind in (Per.EXPERT, Per.TOKEN_AND_EXPERT) and not distinct_choices(ids, experts):
            raise Refusal(
                "a routing weight is looked up by ids that may be out of range: "
                "look it up before they are sorted",
                element.node,
            )


def _final_cast(total: Node) -> Node:
    """The sum, or the cast that is its only use: the kernels can round as they store."""
    match list(total.users):
        case [user] if operator_name(user) == CAST and value_of(user).dtype in ROUNDINGS:
            return user
    return total


def match_region(region: Region) -> Match:
    return first_accepted(functools.partial(_match_ending, region), region.endings)


def _match_ending(region: Region, ending: Ending) -> Match:
    frame, ids, dtype = frame_of(region, ending), region.ids, value_of(region.down.stack).dtype
    experts = frame.experts

    @functools.cache
    def summand(case: IdCase) -> Term:
        if region.down.dispatch is Dispatch.DENSE:
            return dense_summand(region, ending, frame)
        return LayerReader(region, ending, frame, case).summand(frame.choice)

    layer = _Layer(summand(IdCase(0, experts - 1)), frame, dtype)
    (weighing, weights), x, down = layer.weighing(), layer.x, layer.down
    below = above = IdRule.DROP
    if not distinct_choices(ids, experts):
        below = _id_rule(summand, experts, [IdCase(-math.inf, -1)])
        # A histogram's last bin may hold the first id past the end.
        past = [IdCase(experts, experts), IdCase(experts + 1, math.inf)]
        above = _id_rule(summand, experts, past)
    top_k = _specialised_top_k(frame, ids)
    assert x.shape and x.part
    if not _has_rows(x.node, x.shape[1], ids, top_k):
        raise Refusal("the input has not one row for each token", x.node)
    if weights:
        _check_factors(weights, ids, top_k, experts)

    pairing, views = _pairing(list(layer.projections.values()))
    views |= down.views("down")
    views |= {"x": x, "ids": View(ids, (-1, top_k))}
    operands: Operands[View] = Operands(*map(views.get, Operands._fields))  # type: ignore[arg-type]
    packed, notes = packed_stacks(region, views, pairing)
    names = dict(zip(layer.projections, ("gate", "up")[-len(layer.projections) :], strict=True))
    write = accumulation(ending.result)
    addend = write.base if write and filling_of(write.base) is not ZERO else None
    result = ending.result if addend else _final_cast(ending.result)
    spec = MoeSpec(
        experts=experts,
        top_k=top_k,
        hidden=len(x.part),
        width=frame.width,
        out_features=frame.out_features,
        dtype=dtype,
        out_dtype=value_of(result).dtype,
        pairing=pairing,
        activation=formula_of(layer.activation, names, layer.scalars),
        weighted=weights is not None,
        biases=tuple(name for name in operands.present() if name.endswith("_bias")),
        ids_below=below,
        ids_above=above,
        weighing=weighing,
        **{f"{name}_format": packed[name].format for name in packed.keys() - {"gate"}},  # type: ignore[arg-type]
    )
    scalars = [beneath_wide_casts(scalar.node) for scalar in layer.scalars]
    return Match(spec, operands, weights, scalars, result, addend, packed, notes)
