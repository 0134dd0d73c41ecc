"""ATen's elementwise operators as terms, and terms as formulas."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from moefuse.ir.formula import OPERATORS, PREDICATES, Formula, Operand, Step
from moefuse.ir.serial import dtype_name
from moefuse.passes.nodes import CAST, Refusal, input_of, label, value_of
from moefuse.passes.terms import Apply, Constant, Term, apply
from moefuse.torch_internals import operator_name, size_expression

ROUNDINGS = {dtype: f"round_{dtype_name(dtype)}" for dtype in (torch.bfloat16, torch.float16)}


@dataclass(frozen=True, eq=False)
class Along(Apply):
    """One of a router's operators on whole rows."""

    sizes: tuple[int, ...]


def _power(base: Term, exponent: Term) -> Term:
    match exponent:
        case Constant(2.0 | 3.0 | 4.0 as times):
            return functools.reduce(functools.partial(apply, "mul"), [base] * int(times))
        case Constant(0.5):
            return apply("sqrt", base)
    return apply("pow", base, exponent)


_SYNONYMS = {
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    **{f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in ("and", "or", "not")},
}
_RULES: Mapping[str, Callable[..., Term]] = {
    **{f"aten::{name}": functools.partial(apply, name) for name in OPERATORS},
    **{f"aten::{name}": functools.partial(apply, ours) for name, ours in _SYNONYMS.items()},
    "aten::add": lambda a, b, alpha=1: apply("add", a, apply("mul", b, alpha)),
    "aten::sub": lambda a, b, alpha=1: apply("sub", a, apply("mul", b, alpha)),
    "aten::pow": _power,
    "aten::reciprocal": lambda a: apply("div", 1, a),
    "aten::relu": lambda a: apply("maximum", a, 0),
    "aten::sign": lambda a: apply("sub", apply("gt", a, 0), apply("lt", a, 0)),
    "prims::fma": lambda a, b, c: apply("add", apply("mul", a, b), c),
}
_FILL_VALUE_POSITION = {"aten::full": 1, "aten::scalar_tensor": 0}


def number(argument: Any) -> Constant:
    """A Python number, or a size that is known to have one value."""
    value = argument.meta.get("val") if isinstance(argument, Node) else argument
    if isinstance(value, torch.SymInt) and size_expression(value).is_number:
        value = int(size_expression(value))
    if not isinstance(value, int | float):
        raise Refusal(f"the number {value} varies from call to call: pass it as a 0-d tensor")
    return Constant(float(value))


def constant_in(node: Node) -> Constant | None:
    """The value that fills the node, if one does."""
    position = _FILL_VALUE_POSITION.get(operator_name(node))
    return None if position is None else number(node.args[position])


def is_elementwise(node: Node) -> bool:
    name = operator_name(node)
    return name == CAST or (name in _RULES and node.kwargs.get("rounding_mode") is None)


def elementwise(node: Node, read: Callable[[Any], Term]) -> Term:
    """The node's term, given the means to read its arguments."""
    name, dtype = operator_name(node), value_of(node).dtype
    if not is_elementwise(node):
        raise Refusal(f"{label(node)} is not among the elementwise operators that fuse", node)
    if dtype is torch.float64 or not (dtype.is_floating_point or dtype is torch.bool):
        raise Refusal(f"{label(node)} computes in {dtype}: keep to 16-bit or 32-bit floats", node)
    if name == CAST:
        return _cast(node, read(node.args[0]))
    return arithmetic(node, read)


def arithmetic(node: Node, read: Callable[[Any], Term]) -> Term:
    """The term of an elementwise node other than a cast, whatever its dtype."""
    name, dtype = operator_name(node), value_of(node).dtype
    keywords = {key: read(value) for key, value in node.kwargs.items() if value is not None}
    term = _RULES[name](*map(read, node.args), **keywords)
    # Sums and products of masks saturate.
    saturates = dtype is torch.bool and isinstance(term, Apply) and term.operator not in PREDICATES
    return apply("ne", term, 0) if saturates else term


def _cast(node: Node, value: Term) -> Term:
    before, after = value_of(input_of(node)).dtype, value_of(node).dtype
    if after is torch.bool:
        return apply("ne", value, 0)
    if after is torch.float32 or before in (after, torch.bool):
        return value
    if after not in ROUNDINGS:
        raise Refusal(f"a cast to {after} does not fuse: keep to 16-bit or 32-bit floats", node)
    return value if value is Constant(0.0) else apply(ROUNDINGS[after], value)


def unrounded(term: Term, dtype: torch.dtype) -> Term:
    """Strip casts to the layer's own dtype, at which every step of the source rounds anyway."""
    while isinstance(term, Apply) and term.operator == ROUNDINGS.get(dtype):
        term = term.operands[0]
    return term


def inputs_of(term: Term, is_input: Callable[[Term], bool]) -> list[Term]:
    """The distinct terms that the arithmetic starts from, constants aside."""
    found: list[Term] = []

    @functools.cache
    def visit(part: Term) -> None:
        if isinstance(part, Apply) and not is_input(part):
            for operand in part.operands:
                visit(operand)
        elif not isinstance(part, Constant):
            found.append(part)

    visit(term)
    return found


def steps_of(
    terms: Sequence[Term], names: Mapping[Term, str]
) -> tuple[tuple[Step, ...], list[str]]:
    """The code that computes the terms from those that have names, and the names of its results."""
    steps: list[Step] = []

    def step(operator: str, *operands: Operand, sizes: tuple[int, ...] = ()) -> str:
        steps.append(Step(f"v{len(steps)}", operator, operands, sizes))
        return steps[-1].name

    def is_predicate(part: Term) -> bool:
        return isinstance(part, Apply) and part.operator in PREDICATES

    @functools.cache
    def emit(part: Term, as_predicate: bool) -> Operand:
        if as_predicate != is_predicate(part):
            other = emit(part, not as_predicate)
            return step("ne", other, 0.0) if as_predicate else step("where", other, 1.0, 0.0)
        if part in names:
            return names[part]
        if isinstance(part, Constant):
            return part.value
        assert isinstance(part, Apply)
        conditions = {"where": 1, "not": 1, "and": 2, "or": 2}.get(part.operator, 0)
        operands = [emit(each, index < conditions) for index, each in enumerate(part.operands)]
        return step(part.operator, *operands, sizes=part.sizes if isinstance(part, Along) else ())

    results = [emit(term, False) for term in terms]
    named = [each if isinstance(each, str) else step("add", each, 0.0) for each in results]
    return tuple(steps), named


def formula_of(term: Term, inputs: Mapping[Term, str], scalars: Sequence[Term]) -> Formula:
    names = {**inputs, **{scalar: f"scalar{index}" for index, scalar in enumerate(scalars)}}
    steps, (result,) = steps_of([term], names)
    return Formula(steps, result, len(scalars))
